"""Python that does not run where the recording meets it still sees and changes what it does in eager."""

import contextlib
import functools
import logging
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from tests.exporting.support import assert_exports, rows
from tests.helpers import assert_same
from tests.jit.scenarios import compare, like_eager, revisiting

# Cached functions


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 8}, {"typed": True}])
@like_eager(recordings=1)
def test_a_cached_function_is_no_graph_break_and_runs_once_for_each_key(wrap, options):
    table = functools.lru_cache(**options)(lambda n=2, *, base=1.0: torch.rand(n) * base)
    fast = wrap(lambda x: x + table(4) + table(4, base=2.0) + table().sum() + table(n=4))
    for _ in range(3):
        yield fast(torch.ones(4)), table.cache_info().misses


@like_eager
def test_a_cache_is_filled_in_the_modes_of_its_caller(wrap):
    layer = nn.Linear(4, 4)
    doubled = functools.cache(lambda: layer.weight * 2)

    @wrap
    def step(x):
        with torch.no_grad():
            scale = doubled()
        with torch.inference_mode():
            made = ones()
        return layer(x) @ scale, made.is_inference()

    ones = functools.cache(lambda: torch.ones(1))
    for clear in (False, False, True, False):
        if clear:
            doubled.cache_clear()
        layer.zero_grad()
        y, inference = step(torch.randn(4))
        y.sum().backward()
        yield layer.weight.grad, inference


@pytest.mark.parametrize("change", ["attribute", "tensor", "draw", "counter"])
@like_eager
def test_a_cache_is_filled_in_its_turn(wrap, change):
    state = types.SimpleNamespace(base=1.0, offset=torch.zeros(4), count=0)

    def compute(n):
        return torch.rand(n) * state.base + state.offset

    def counting(n):
        state.count += 1
        return compute(n)

    table = functools.cache(counting if change == "counter" else compute)

    @wrap
    def step(x):
        if change == "attribute":
            state.base = 10.0
        elif change == "tensor":
            state.offset.add_(1)
        elif change == "draw":
            x = x + torch.rand(4)
        return x * state.count + table(4)

    for _ in range(4):
        yield step(torch.ones(4))


def test_export_refuses_to_fill_a_cache_from_what_the_call_has_set():
    config = types.SimpleNamespace(base=1.0)
    table = functools.cache(lambda: torch.ones(2) * config.base)

    def forward(x):
        config.base = 10.0
        return x + table()

    with pytest.raises(drypoint.CaptureError, match="filling the cache"):
        drypoint.export(forward, (torch.ones(2),))
    assert not table.cache_info().currsize


# Custom operators


@pytest.fixture(params=["custom_op", "Library.impl"])
def define(request):
    """Gives a function that makes an operator of a function of one tensor."""
    libraries = []

    def make(body):
        name = f"unrecorded_{request.node.originalname}_{request.param[0]}{len(libraries)}_{id(body)}"
        libraries.append(library := torch.library.Library(name, "FRAGMENT"))
        if request.param == "custom_op":
            libraries.append(
                torch.library.custom_op(f"{name}::op", body, mutates_args=(), schema="(Tensor x) -> Tensor")
            )
        else:
            library.define("op(Tensor x) -> Tensor")
            library.impl("op", body, "CPU")
        torch.library.register_fake(f"{name}::op", lambda x: torch.empty_like(x), lib=library)
        return getattr(torch.ops, name).op

    return make


@like_eager(recordings=1)
def test_an_operator_reads_what_the_call_has_set_around_it(wrap, define):
    context = types.SimpleNamespace(current=None, settings={"scale": 2.0})
    op = define(lambda x: x * context.current.factor * context.settings["scale"])

    @wrap
    def step(x):
        context.current = types.SimpleNamespace(factor=3.0)
        y = op(op(x))
        context.current = None
        return y * context.settings["scale"]

    for _ in range(3):
        yield step(torch.ones(2)), context.current


COUNT = 0


def _sharing(kind):
    """The body of an operator, and what the call does before it and reads after it."""
    table, items, holder, buffer, cell = {"n": 0}, [], types.SimpleNamespace(n=0), torch.zeros(()), 0

    def count_globally(x):
        global COUNT
        COUNT += 1
        return x + 1

    def count_in_cell(x):
        nonlocal cell
        cell += 1
        return x + 1

    def count_in_attribute(x):
        holder.n += 1
        return x + 1

    def renew():
        holder.items = []

    def nothing(): ...

    return {
        "entry": (lambda x: table.update(n=table["n"] + 1) or x + 1, nothing, lambda: table["n"]),
        "list": (lambda x: items.append(1) or x + 1, nothing, lambda: len(items)),
        "global": (count_globally, nothing, lambda: COUNT),
        "cell": (count_in_cell, nothing, lambda: cell),
        "attribute": (lambda x: count_in_attribute(x), nothing, lambda: holder.n),
        "writes a tensor": (lambda x: x + buffer.add_(1), nothing, lambda: buffer),
        "reads a tensor": (lambda x: x + buffer, lambda: buffer.add_(1), lambda: 1),
        "random": (lambda x: x + random.random(), random.random, random.random),
        "new list": (lambda x: holder.items.append(1) or x + 1, renew, lambda: len(holder.items)),
    }[kind]


@pytest.mark.parametrize(
    ("define", "kind"),
    [("Library.impl", kind) for kind in ("entry", "list", "global", "cell", "attribute")]
    + [("custom_op", kind) for kind in ("writes a tensor", "reads a tensor", "random", "new list")],
    indirect=["define"],
)
def test_state_that_an_operator_shares_with_the_call_breaks_the_graph(define, kind):
    def scenario(wrap):
        global COUNT
        COUNT, (body, before, after) = 0, _sharing(kind)
        op = define(body)
        fast = wrap(lambda x: [before() is None, op(x) * after()])
        for _ in range(3):
            yield fast(torch.ones(2))

    (report,) = compare(scenario, whole=False)
    assert "the body of unrecorded" in str(report.graph_breaks)


def test_export_refuses_an_operator_that_reads_what_the_call_sets(define):
    context = types.SimpleNamespace(scale=0.0)
    op = define(lambda x: x * context.scale)

    def forward(x):
        context.scale = 3.0
        return op(x)

    with pytest.raises(drypoint.CaptureError, match="before the body of"):
        drypoint.export(forward, (torch.ones(2),))


@pytest.mark.parametrize("change", ["argument", "result", "afterwards"])
@like_eager(whole=False)
def test_a_tensor_that_an_operator_keeps_shows_later_changes(wrap, define, change):
    kept = []

    def body(x):
        y = x + 1
        kept.append(y if change == "result" else x)
        return y

    @wrap
    def step(x):
        z = op(y := x * 2)
        return y if change == "afterwards" else (y if change == "argument" else z).add_(1) * 2

    op = define(body)
    for _ in range(3):
        yield step(torch.ones(2)).add_(1), kept[-1]


@like_eager
def test_an_operator_that_only_counts_and_fills_keeps_no_tensor(wrap, define):
    sizes = []

    def body(x):
        sizes.append(len(x))
        out = torch.empty_like(x)
        out[:] = x + 1
        return out

    op = define(body)
    fast = wrap(lambda x: (y := x * 2, op(y).relu_(), y.add_(1)))
    for _ in range(2):
        yield fast(torch.ones(2)), sizes


@like_eager
def test_an_operator_runs_in_the_modes_around_it(wrap, define):
    op = define(lambda x: x + torch.is_inference_mode_enabled() + 2 * torch.is_grad_enabled())
    fast = wrap(lambda x: [mode()(lambda: op(x))() + 1 for mode in (torch.inference_mode, torch.enable_grad)])
    with torch.no_grad():
        yield [fast(torch.ones(2)) for _ in range(2)]


@pytest.mark.parametrize("kernel", ["Function", "register_autograd"])
@like_eager(recordings=2)
def test_a_python_kernel_for_autograd_is_guarded(wrap, kernel):
    state = {"k": 2.0}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                return torch.ops.unrecorded.shift(x * state["k"])

        backward = staticmethod(lambda ctx, grad: grad * state["k"])

    with torch.library._scoped_library("unrecorded", "DEF") as library:
        library.define("shift(Tensor x) -> Tensor")
        library.impl("shift", lambda x: x + 1, "CPU")
        torch.library.register_fake("unrecorded::shift", lambda x: torch.empty_like(x), lib=library)
        if kernel == "Function":
            library.impl("shift", Scaled.apply, "Autograd")
        else:
            torch.library.register_autograd("unrecorded::shift", Scaled.backward, lib=library)
        fast = wrap(lambda x: torch.ops.unrecorded.shift(x) * 2)
        for state["k"] in (2.0, 2.0, 5.0, 5.0):
            y = fast(x := torch.ones(2, requires_grad=True))
            yield y, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("bound", [False, True])
@like_eager(recordings=2)
def test_the_python_kernel_of_a_composite_operator_is_guarded(wrap, bound):
    state, calls = {"k": 2.0}, []

    def kernel(settings, parts, times=1.0):
        calls.append(len(parts))
        return sum(parts) * settings["k"] * times

    with torch.library._scoped_library("unrecorded", "DEF") as library:
        library.define("scale(Tensor[] parts, float times=1.0) -> Tensor")
        function = functools.partial(kernel, state) if bound else lambda *args: kernel(state, *args)
        library.impl("scale", function, "CompositeImplicitAutograd")
        fast = wrap(lambda x: torch.ops.unrecorded.scale((x, x + 1), 3) + 1)
        for state["k"] in revisiting(2.0, 5.0):
            yield fast(torch.ones(2)), calls


@pytest.mark.parametrize("room", [None, 8])
@like_eager
def test_a_cached_result_is_changed_after_its_size_has_come_to_vary(wrap, room):
    table = functools.lru_cache(room)(lambda size: torch.arange(size))
    fast = wrap(lambda x: x + table(len(x)))
    yield [fast(torch.ones(size)) for size in (2, 3, 4, 5)]
    table(4).zero_()
    yield [fast(torch.ones(size)) for size in (4, 4, 5)]


@functools.cache
def say_once(text):
    print(text)


def padded_with_a_word(x):
    say_once(f"padding {len(x)} rows")
    return torch.cat([x, x[:1]])


@like_eager(recordings=2)
def test_a_text_that_is_said_once_leaves_its_sizes_free(wrap, capsys):
    say_once.cache_clear()
    fast = wrap(padded_with_a_word)
    for size in (2, 3, 4, 3, 5, 4, 2, 6):
        yield fast(torch.ones(size)), capsys.readouterr().out


def test_a_text_that_is_said_once_does_not_fix_an_exported_size():
    assert_exports(padded_with_a_word, *rows(3, 5), dynamic_shapes=({0: drypoint.Dim("n")},))


@like_eager(whole=False)
def test_a_cached_function_of_a_text_may_do_more_than_say_it(wrap):
    seen = []
    note = functools.cache(lambda text: seen.append(text))
    fast = wrap(lambda x: (note(f"{len(x)} rows"), x + 1))
    for size in (2, 3, 3, 4, 3, 4):
        yield fast(torch.ones(size)), [*seen]


# Output


class Writer:
    def __init__(self):
        self.parts = []

    def write(self, text):
        self.parts.append(text)


@like_eager
def test_printing_to_a_writer_of_the_calls_own(wrap):
    @wrap
    def step(x):
        print("a", x.sum(), sep="-", file=(writer := Writer()))
        with contextlib.redirect_stdout(writer):
            print(3, end="")
        return x * len(writer.parts), "".join(writer.parts)

    for _ in range(3):
        yield step(torch.randn(2))


@pytest.mark.parametrize("way", ["file", "stdout", "log", "warning"])
@like_eager(whole=False)
def test_the_call_reads_its_own_output(wrap, way):
    writer, logger = Writer(), logging.Logger("unrecorded")
    logger.addHandler(logging.StreamHandler(writer))
    say = {
        "file": functools.partial(print, file=writer),
        "stdout": print,
        "log": logger.error,
        "warning": warnings.warn,
    }

    @wrap
    def step(x):
        say[way]("text")
        return x * (len(writer.parts) + len(caught))

    with contextlib.redirect_stdout(writer), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield [step(torch.ones(2)) for _ in range(4)]


@like_eager
def test_a_logger_answers_as_the_call_has_set_it(wrap):
    logger = logging.Logger("unrecorded", logging.INFO)

    @wrap
    def step(x):
        logger.disabled, logger.level = True, logging.ERROR
        answers = logger.isEnabledFor(logging.ERROR), logger.getEffectiveLevel()
        logger.disabled, logger.level = False, logging.INFO
        return x + 1, answers

    for _ in range(3):
        yield step(torch.ones(2))


# NumPy


@pytest.mark.parametrize("read", [torch.tensor, torch.from_numpy])
@like_eager(whole=False)
def test_a_numpy_view_shows_a_write_through_a_tensor(wrap, read):
    array = np.zeros(3, np.float32)

    @wrap
    def step(target):
        view = array[:2]
        target.add_(1)
        return read(view) * 2, target.zero_()

    for target in revisiting(torch.zeros(3), torch.from_numpy(array)):
        yield step(target)


@like_eager(whole=False)
def test_a_tensor_is_not_taken_for_a_generators_state_by_its_name(wrap):
    array = np.zeros(3, np.float32)
    fast = wrap(lambda rng_state: rng_state.add_(1) * array.sum())
    for target in revisiting(torch.zeros(3), torch.from_numpy(array)):
        yield fast(target).clone()


@like_eager
def test_an_array_may_be_read_after_a_write_elsewhere(wrap):
    weights = np.arange(3.0)
    fast = wrap(lambda x: x.add_(1) * weights.sum())
    for _ in range(3):
        yield fast(torch.ones(2))


def test_numpy_generators_that_share_their_state():
    def scenario(wrap):
        bits, fast = np.random.MT19937(0), wrap(lambda x, a, b: x * a.random() - b.random())
        first = np.random.RandomState(bits)
        for second in revisiting(np.random.default_rng(1), np.random.Generator(bits)):
            yield fast(torch.ones(2), first, second)

    (report,) = compare(scenario, whole=False)
    assert report.compiled_calls and "share their bit generator" in str(report.graph_breaks)


# Functions that a rule stands in for


@pytest.mark.parametrize("name", ["_call_impl", "__call__"])
@like_eager
def test_a_module_call_that_is_patched_later(wrap, name, monkeypatch):
    model, usual = nn.Sequential(nn.ReLU()), getattr(nn.Module, name)
    fast = wrap(lambda x: model(x))
    with monkeypatch.context() as patch:
        for number in range(5):
            if number == 3:
                patch.setattr(nn.Module, name, lambda module, *args: usual(module, *args) + 1)
            yield fast(torch.ones(2))


@like_eager
def test_another_way_to_draw_takes_the_place_of_one(wrap):
    fast = wrap(lambda x, draw: x * draw())
    for draw in revisiting(np.random.rand, np.random.randn):
        yield fast(torch.ones(2), draw)


# Addresses


@like_eager
def test_ids_of_new_objects_as_keys_within_the_call(wrap):
    @wrap
    def step(x):
        y, seen = x * 2, {}
        for tensor in (y, x + 1, y):
            seen.setdefault(id(tensor), tensor)
        return sum(seen.values()), id(y) == id(x)

    x = torch.empty(2)  # one object, since the id of an argument is guarded
    for _ in range(3):
        yield step(x.normal_())


@like_eager(recordings=1)
def test_each_call_files_its_result_under_its_own_id(wrap):
    registry = {}

    @wrap
    def step(x):
        y = x * 2
        registry[id(y)] = y
        return y

    results = [step(torch.randn(2)) for _ in range(4)]
    yield len(registry), [registry[id(y)] is y for y in results]


@pytest.mark.parametrize("address", [id, lambda y: id(y) + 1, lambda y: f"{id(y)}", lambda y: hash((y, 1)), repr, hash])
def test_the_address_of_a_new_object_is_no_constant(address):
    fast = drypoint.compile(lambda x: (x * 2, made := Writer(), address(made)))
    for _, made, found in [fast(torch.ones(2)) for _ in range(4)]:
        assert found == address(made)


@pytest.mark.parametrize("address", [repr, hash, object.__repr__, object.__hash__])
def test_the_address_of_an_argument_is_guarded(address):
    fast = drypoint.compile(lambda x, given: (x * 2, address(given)), fullgraph=True)
    for given in revisiting(Writer(), Writer()):
        assert_same(fast(torch.ones(2), given), (torch.full((2,), 2.0), address(given)))
    assert drypoint.explain(fast).compiled_calls
