"""Effects happen once and in order. Each case gives a function of `x`, and the state that it changes."""

import collections
import contextlib
import copy
import dataclasses
import io
import itertools
import logging
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.jit.scenarios import Cases, compare, like_eager, outcome, revisiting

writes = Cases()
may_break = Cases()


@writes
def attributes_set_and_deleted():
    item = types.SimpleNamespace(spare=0)

    def f(x):
        del item.spare
        item.last, item.spare = x * 2, 0
        setattr(item, "la" + "st", item.last + 1)
        return item.last.sum()

    return f, vars(item)


@writes
def property_setter_and_class_attribute():
    class Item:
        calls = 0
        value = property(lambda self: self.hidden, lambda self, x: vars(self).update(hidden=x + 1))

    item = Item()

    def f(x):
        Item.calls += 1
        item.value = x
        return item.value * item.calls

    return f, vars(item)


@writes
def global_variable():
    scope = {"total": torch.zeros(4)}
    exec("def f(x):\n global total\n total = total + x\n return total * 2", scope)
    del scope["__builtins__"]
    return scope.pop("f"), scope


@writes
def growing_list():
    history = []
    return lambda x: history.append(x.exp()), history


@writes
def list_methods():
    items = [torch.zeros(4), torch.ones(4), torch.ones(4)]

    def f(x):
        items.insert(0, items.pop() + x)
        items.reverse()
        items[1:] = [items[2], items[1] * 2]
        return torch.stack(items)

    return f, items


@writes
def dict_methods():
    table = {"a": torch.zeros(4), "b": torch.ones(4)}

    def f(x):
        table["a"] = table.pop("a") + x
        table.setdefault("c", x * 3)
        table.update(b=table["b"] * 2)
        return list(table)

    return f, table


@writes
def collections_module():
    window, groups, names = collections.deque([torch.ones(4)] * 2, 2), collections.defaultdict(list), set()

    def f(x):
        window.append(x + window[0])
        groups["sums"].append(x.sum())
        names.add("seen")
        return sum(window)

    return f, [window, groups, names]


@writes
def one_list_by_two_paths():
    first = types.SimpleNamespace(items=[0])
    second = types.SimpleNamespace(items=first.items)

    def f(x):
        first.items[0] = x * 2
        return second.items[0] + 1

    return f, first.items


@writes
def context_managers_built_in_the_call():
    events, totals = [], {"opened": 0}

    class Span:
        def __enter__(self):
            totals["opened"] += 1

        def __exit__(self, *error):
            events.append("closed")

    @contextlib.contextmanager
    def named(label):
        events.append(label)
        yield 2
        events.append(label.upper())

    def f(x):
        with Span(), named("inner") as gain:
            return x.exp() * gain

    return f, [events, totals]


@writes
def exception_caught_inside():
    events = []

    def f(x):
        try:
            events.append("tried")
            return x.view(3)
        except RuntimeError:
            events.append("caught")
            return -x
        finally:
            events.append("left")

    return f, events


@writes
def copies_of_outside_objects():
    settings = {"gains": [1, 2]}

    def f(x):
        deep, shallow = copy.deepcopy(settings), copy.copy(settings)
        deep["gains"].append(3)
        shallow["gains"][0] = 5
        return x * sum(deep["gains"]), deep, shallow["gains"] is settings["gains"]

    return f, settings


@writes
def hook_that_keeps_activations():
    net, taps = nn.Sequential(nn.Tanh(), nn.Softmax(0)), {}
    net[0].register_forward_hook(lambda module, args, result: taps.update(tanh=result))
    return net, taps


@writes
def buffers_changed_and_rebound():
    net = nn.Module()
    net.register_buffer("table", torch.zeros(3, 4))
    net.register_buffer("mean", torch.zeros(4))

    def f(x):
        net.table[1].add_(x)
        net.table[:, 0] = x[:3]
        net.mean = net.mean.lerp(x, 0.25)
        return net.table * net.mean

    return f, net._buffers


@writes
def torch_random_stream():
    def f(x):
        return F.dropout(x) + torch.randn(4) * torch.rand_like(x), torch.randint(9, (20,)), torch.randperm(5)

    return f, None


@writes
def generator_of_its_own():
    generator = torch.Generator().manual_seed(3)
    return lambda x: x + torch.randn(4, generator=generator), None


@writes
def python_random_stream():
    own = random.Random(3)
    return lambda x: x * random.random() + own.gauss(0, 1) + random.randint(1, 3), None


@writes
def seed_set_inside():
    def f(x):
        torch.manual_seed(5)
        return x + torch.rand(4)

    return f, None


@may_break
def numpy_random_stream():
    return lambda x: x * np.random.rand(), None


@may_break
def outside_iterators():
    counter, squares = itertools.count(), (n * n for n in range(99))
    return lambda x: x * next(counter) + next(squares), None


@may_break
def memory_shared_with_numpy():
    weights = np.arange(4, 0, -1, dtype=np.float32)

    def f(x):
        y = x * torch.from_numpy(weights)
        weights[0] += y.numpy()[1]
        weights.sort()
        y.numpy()[0] = weights[-1]
        return y, np.cumsum(weights)

    return f, weights


@may_break
def bytes_and_text_buffers():
    raw, text = bytearray(), io.StringIO()

    def f(x):
        raw.append(len(raw))
        text.write("ab")
        return x + text.tell(), bytes(raw)

    return f, None


def repeated(case):
    def scenario(wrap):
        function, state = case()
        fast = wrap(function)
        for _ in range(7):
            yield fast(torch.randn(4)), state, random.random()
        yield torch.get_rng_state()

    return scenario


@pytest.mark.parametrize("case", writes)
def test_effects_are_replayed(case):
    compare(repeated(case), recordings=4)


@pytest.mark.parametrize("case", may_break)
def test_effects_that_stay_in_python(case):
    compare(repeated(case), whole=False)


@like_eager
def test_a_buffer_made_on_first_use(wrap):
    class Centre(nn.Module):
        def forward(self, x):
            if self.origin is None:
                self.origin = x.mean(0)
            return x - self.origin

    net = Centre()
    fast = wrap(net)
    for _ in range(3):
        net.register_buffer("origin", None)
        for _ in range(3):
            yield fast(torch.randn(4, 3)), net.state_dict()


@like_eager
def test_objects_built_in_the_call_are_new_each_time(wrap):
    @dataclasses.dataclass
    class Batch:
        data: torch.Tensor
        mask: object = None
        tags: list = dataclasses.field(default_factory=list)

    @wrap
    def visit(batch):
        if batch.mask is not None:
            batch.data = batch.data * batch.mask
        batch.tags.append("visited")
        cycle = [Batch(batch.data.sum())]
        cycle.append(cycle)
        return dataclasses.replace(batch, data=batch.data.exp()), cycle

    for masked in revisiting(False, True):
        batch = Batch(torch.randn(4), torch.rand(4) > 0.5 if masked else None)
        derived, cycle = visit(batch)
        cycle[0].tags.append("mine")
        yield vars(batch), vars(derived), vars(cycle[0]), derived.tags is batch.tags, cycle[1] is cycle


@like_eager(whole=False)
def test_a_returned_generator_or_closure_runs_only_when_used(wrap):
    log = []

    @wrap
    def lazy(x):
        y = x + 1
        return ((log.append(i), y * i) for i in range(2)), lambda: y * len(log)

    for _ in range(4):
        pieces, later = lazy(torch.randn(3))
        yield len(log), next(pieces), later(), list(pieces), later()


@like_eager
def test_print_shows_values_as_they_were(wrap):
    @wrap
    def noisy(x, tag):
        print("enter", tag, x.tolist())
        x.mul_(2)
        print("doubled", x, end="!\n")
        print(f"total={(x + 1).sum()} mean={x.float().mean().item():.2f} size={tuple(x.shape)}")
        return x + 1

    for tag in revisiting("a", "b"):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            yield noisy(torch.randint(50, (3,)), tag)
        yield text.getvalue()


@like_eager
def test_logging_follows_the_level(wrap, caplog):
    logger = logging.getLogger("drypoint_tests")

    @wrap
    def logged(x):
        logger.info("sum %s of %d", x.sum(), len(x))
        x.add_(1)
        logger.warning("done")
        return x * 2

    for level in revisiting(logging.INFO, logging.WARNING):
        caplog.clear()
        with caplog.at_level(level, logger.name):
            yield logged(torch.randint(9, (3,)))
        yield [(record.getMessage(), record.funcName, record.lineno) for record in caplog.records]


@like_eager
def test_warnings_follow_the_filters(wrap):
    @wrap
    def warned(x):
        x.add_(1)
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return x.mul_(2)

    for action in revisiting("always", "ignore", "error"):
        x = torch.randn(3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action, DeprecationWarning)
            yield outcome(warned, x), x
        yield [(str(warning.message), warning.filename, warning.lineno) for warning in caught]


@pytest.mark.parametrize("order", [(0, 9), (9, 0)])
@pytest.mark.parametrize("how", ["index", "raise", "assert"])
def test_an_exception_leaves_exactly_the_effects_before_it(how, order):
    def scenario(wrap):
        log, total = [], torch.zeros(3)

        @wrap
        def risky(i):
            log.append("before")
            total.add_(torch.rand(3))
            if how == "raise" and i > 2:
                raise ValueError("too far")
            torch._assert(how != "assert" or i <= 2, "too far")
            picked = total[i[None]]
            log.append("after")
            total.mul_(2)
            return picked

        for i in revisiting(*order):
            yield outcome(risky, torch.tensor(i)), log, total, torch.rand(1)

    [report] = compare(scenario, whole=False)
    assert report.compiled_calls, str(report)


def test_a_native_write_is_seen_by_autograd():
    fast = drypoint.compile(lambda x: x.add_(1))
    for _ in range(3):
        x = torch.randn(3)
        y = (torch.randn(3, requires_grad=True) * x).sum()
        fast(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
    assert drypoint.explain(fast).compiled_calls


@pytest.mark.parametrize("level", [1, 2, 4])
@like_eager
def test_a_warning_from_a_module_names_eagers_line(wrap, level):
    class Old(torch.nn.Module):
        def forward(self, x):
            warnings.warn("old", stacklevel=level)
            return x + 1

    old = Old()
    fast = wrap(lambda x: old(x))
    for _ in range(3):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fast(torch.ones(2))
        yield [(each.filename, each.lineno) for each in caught]


@like_eager
def test_what_a_call_has_used_it_may_then_replace(wrap):
    scope = {"SCALE": 2}
    exec("def scaled(x): return x * SCALE", scope)

    class Box:
        def __init__(self, x):
            self.x = x

    def negating(self, x):
        self.x = -x

    net, plain = torch.nn.Tanh(), Box.__init__

    def function(x):
        results = [scope["scaled"](x), Box(x).x, net(x)]
        scope["SCALE"], Box.__init__, net._forward_hooks[0] = 3, negating, lambda module, args, y: y + 1
        results += [scope["scaled"](x), Box(x).x, net(x)]
        scope["SCALE"], Box.__init__ = 2, plain
        del net._forward_hooks[0]
        return results

    fast = wrap(function)
    for _ in range(3):
        yield fast(torch.randn(2))


@like_eager
def test_deep_copies_of_sets_and_other_containers(wrap):
    held = [{1, 2}, frozenset([3]), collections.deque([[4]], 2), collections.OrderedDict(a=[5])]
    held.append(collections.defaultdict(list, b=[6]))

    def run(x):
        numbers, frozen, recent, ordered, lists = copies = copy.deepcopy(held)
        numbers.add(7)
        recent.extend([[8], [9]])
        ordered["a"].append(len(lists["c"]))
        return x * (sum(numbers) + sum(frozen) + len(lists)), copies

    fast = wrap(run)
    for step in range(6):
        held[0].add(10 + step // 3)
        y, copies = fast(torch.ones(2))
        yield y, repr(copies), repr(held)
