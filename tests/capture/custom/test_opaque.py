import collections
import dataclasses
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch._library import opaque_object
from torch._opaque_base import OpaqueBase

import drypoint
from drypoint.host import opaque
from tests.capture.custom.library import (
    Inner,
    Mode,
    Outer,
    Queue,
    Scale,
    bump,
    combine,
    measure,
    new_queue,
    pop,
    push,
    scale,
    swap,
    taken,
)
from tests.helpers import assert_same, run_python
from tests.jit.scenarios import compare, like_eager, revisiting

NAME = "tests.capture.custom.library.Queue"


def saved(program, targets=()):
    file = io.BytesIO()
    drypoint.save(program, file, targets=targets)
    return io.BytesIO(file.getvalue())


def test_queries_by_class_and_by_name():
    class Longer(Queue):
        pass

    for reference, value, neither in (
        (Queue, Scale, nn.Linear),
        (NAME, "tests.capture.custom.library.Scale", "no.Such"),
    ):
        assert [*map(drypoint.is_opaque_type, (reference, value, neither))] == [True, True, False]
        assert [*map(drypoint.is_opaque_reference_type, (reference, value, neither))] == [True, False, False]
        assert [*map(drypoint.is_opaque_value_type, (reference, value, neither))] == [False, True, False]
    assert drypoint.get_opaque_type_name(Queue) == drypoint.get_opaque_type_name(Longer) == NAME
    with pytest.raises(ValueError, match="Linear is not registered"):
        drypoint.get_opaque_type_name(nn.Linear)


def made(**methods):
    return type("Made", (), methods)


def _pytree_node():
    torch.utils._pytree.register_pytree_node(cls := made(), lambda x: ([], None), lambda *_: cls())
    return cls


@pytest.mark.parametrize(
    ("cls", "typ", "message"),
    [
        (int, "value", "built-in type int"),
        (Tensor, "reference", "tensor type"),
        (collections.namedtuple("Point", "x"), "value", "pytree container"),
        (_pytree_node(), "reference", "pytree container"),
        (made(), "pointer", "typ must be"),
        (made(), "value", "__eq__"),
        (made(__eq__=lambda a, b: True), "value", "__hash__"),
        (made(__eq__=lambda a, b: True, __hash__=lambda a: 0), "value", "__fx_repr__"),
        (dataclasses.make_dataclass("Loose", ["x"], unsafe_hash=True), "value", "__fx_repr__"),
        (Queue(), "reference", "takes a class"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_registration_refuses(cls, typ, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drypoint.register_opaque_type(cls, typ=typ)
    assert not drypoint.is_opaque_type(cls)


def test_nothing_is_kept_alive():
    drypoint.register_opaque_type(cls := made(), typ="reference")
    name, queue = drypoint.get_opaque_type_name(cls), Queue()
    fast = drypoint.compile(lambda queue, x: push(queue, x), fullgraph=True)
    for _ in range(2):
        fast(queue, torch.ones(1))
    references = weakref.ref(cls), weakref.ref(queue)
    del cls, queue
    gc.collect()
    assert [reference() for reference in references] == [None, None] and not drypoint.is_opaque_type(name)


class Counter(OpaqueBase):
    count = 0


opaque_object.register_opaque_type(Counter, typ="reference")


@torch.library.custom_op("testing::count", mutates_args=())
def count(counter: Counter, x: Tensor) -> Tensor:
    counter.count += 1
    return x + counter.count


count.register_fake(lambda counter, x: torch.empty_like(x))


def test_types_registered_with_torch():
    assert drypoint.is_opaque_reference_type(drypoint.get_opaque_type_name(Counter))
    counter, x = Counter(), torch.zeros(1)
    fast = drypoint.compile(lambda counter, x: count(counter, x) * 2, fullgraph=True)
    module = drypoint.export(lambda counter, x: count(counter, x) * 2, (counter, x)).module()
    assert [run(counter, x).item() for run in (fast, fast, module)] == [2, 4, 6]


@pytest.mark.parametrize("use", [lambda queue: queue.items, lambda queue: setattr(queue, "items", [])])
def test_looking_into_a_reference_is_a_graph_break(use):
    def function(queue, x):
        use(queue)
        return x + len(vars(Queue))

    message = "the attribute items of the opaque reference object Queue"
    with pytest.raises(drypoint.CaptureError, match=message):
        drypoint.compile(function, fullgraph=True)(Queue(), torch.ones(1))
    with pytest.raises(drypoint.CaptureError, match=message):
        drypoint.export(function, (Queue(), torch.ones(1)))
    fast = drypoint.compile(function)
    assert_same(fast(Queue(), torch.ones(1)), function(Queue(), torch.ones(1)))
    assert message in drypoint.explain(fast).graph_breaks[0]


def test_a_graph_is_specialised_on_a_value():
    def scenario(wrap):
        fast, by = wrap(lambda x, by: scale(x, by) + by.factor + scale(x, None)), Scale(2.0)
        for factor in revisiting(2.0, 3.0):
            yield fast(torch.ones(2), Scale(factor))
        for by.factor in revisiting(2.0, 5.0, 7.0):
            yield fast(torch.ones(2), by)

    assert compare(scenario)[0].recordings == 4


@like_eager
def test_a_value_may_be_built_or_changed_in_the_call(wrap):
    @wrap
    def function(x, by):
        first = scale(x, by)
        by.factor = x.shape[0]
        return first, scale(x, by), combine(x, Outer(Inner(x.shape[0] / 2), Mode.ADD))

    for size in revisiting(2, 3):
        yield function(torch.ones(size), Scale(1.5))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Scale(1)", "a pair"),
        ((1, {}), "a string as its first"),
        (("Scale(1)", [Scale]), "a dict as its second"),
        (("Scale(1)", {"Scale": 1}), "from names to types"),
        (("Scale(1", {"Scale": Scale}), "the source of an expression"),
    ],
)
def test_a_malformed_fx_repr(given, message):
    class Odd(Scale):
        def __fx_repr__(self):
            return given

    for attempt in (drypoint.compile(scale), lambda *args: drypoint.export(scale, args)):
        with pytest.raises(TypeError, match=rf"Odd\.__fx_repr__ must return .*{message}"):
            attempt(torch.ones(1), Odd(1))


def test_values_as_text():
    value = Outer(Inner(-float("inf")), Mode.ADD, ("a'#:", b"\0", None, torch.int8, frozenset({1}), (Scale([{1: 2}]),)))
    assert opaque.value_of(opaque.text_of(value)) == value


@pytest.mark.parametrize("text", ["print('run')", "os.getpid()", NAME + "()", "[x for x in ()]", "().__class__", "1 +"])
def test_only_literals_and_value_types_are_rebuilt(text):
    with pytest.raises(ValueError, match=r"not registered|neither a literal|not an expression"):
        opaque.value_of(text)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue, self.settings = Queue(torch.ones(3)), Outer(inner=Inner(2))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, given, by):
        bump(self.total, x)
        old = swap(self.queue, combine(x, self.settings))
        push(given, old)
        y = pop(given)
        if old.sum() > 0:
            push(given, scale(x, by))
        return y * measure(given)[0] + 1, given, new_queue(self.total)


def observed(function, queue, convert=lambda x: x):
    torch.manual_seed(1)
    seen, given = [], Queue()
    for sign in (1, -1, -1, 1):
        y, same, fresh = function(convert(sign * torch.rand(3)), given, Scale(3))
        assert same is given
        seen.append([torch.as_tensor(x).clone() for x in (y, *fresh.items, *given.items, *queue.items)])
    return seen, taken()


def test_export_runs_no_operator_and_its_program_runs_each_once():
    model, given, by = Stateful(), Queue(), Scale(3)
    taken()
    program = drypoint.export(model, (torch.ones(3), given, by))
    assert not taken() and not given.items and len(model.queue.items) == 1
    assert program.graph_signature.lifted_custom_objs == ("queue",) and program.constants["queue"] is model.queue
    assert program.graph_signature.input_tokens and "Outer(inner=tests.capture.custom.library.Inner(amount=2)" in str(
        program
    )
    file, eager, queue = saved(program), Stateful(), Queue(torch.ones(3))
    expected = observed(eager, eager.queue)
    assert_same(observed(program.run_decompositions().module(), model.queue), expected)
    assert_same(observed(drypoint.load(file, objects={"queue": queue}).module(), queue), expected)
    by.factor = 4
    with pytest.raises(drypoint.InputError, match="by: expected"):
        program.module()(torch.ones(3), given, by)
    with pytest.raises(drypoint.InputError, match=f"given: expected a {NAME}"):
        program.module()(torch.ones(3), [], Scale(3))


def test_an_archive_calls_functions_on_arrays():
    program = drypoint.export(Stateful(), (torch.ones(3), Queue(), Scale(3)))
    ops = {
        "testing::bump": lambda x, by: np.add(x, by, out=x),
        "testing::swap": lambda queue, x: (queue.items.append(x), queue.items.pop(0))[1],
        "testing::combine": lambda x, settings: x * settings.inner.amount,
        "testing::push": lambda queue, x: queue.items.append(x),
        "testing::scale": lambda x, by: x * by.factor,
        "testing::pop": lambda queue: queue.items.pop(0),
        "testing::measure": lambda queue, weight=1.0: (len(queue.items), weight),
        "testing::new_queue": Queue,
    }
    eager, queue = Stateful(), Queue(np.ones(3, np.float32))
    model = drypoint.runtime.load(saved(program), ops=ops, objects={"queue": queue})
    assert_same(observed(model, queue, Tensor.numpy)[0], observed(eager, eager.queue)[0])


def test_value_types_must_be_given_to_a_runtime_without_torch(tmp_path):
    program = drypoint.export(combine, (torch.ones(2), Outer(Inner(2), Mode.ADD)))
    drypoint.save(program, tmp_path / "combine.dry", targets="portable")
    code = """
        import collections, enum, sys, drypoint
        Inner, Outer = collections.namedtuple("Inner", "amount"), collections.namedtuple("Outer", "inner mode tags")
        Mode = enum.Enum("Mode", "ADD MULTIPLY")
        ops = {"testing::combine": lambda x, settings: x + settings.inner.amount}
        try:
            drypoint.runtime.load(sys.argv[1], ops=ops)
        except drypoint.ArchiveError as error:
            print(error)
        model = drypoint.runtime.load(sys.argv[1], ops=ops, objects={"Inner": Inner, "Outer": Outer, "Mode": Mode})
        print(model([1, 2], Outer(Inner(2), Mode.ADD, ())), "torch" in sys.modules)
    """
    refused, result = run_python(code, tmp_path / "combine.dry").splitlines()
    assert "objects={'Outer': ...}" in refused and result == "[3. 4.] False"


def test_an_exported_operator_needs_a_fake_kernel_and_is_held_to_it():
    @drypoint.custom_op("testing::doubled")
    def doubled(x: Tensor) -> Tensor:
        return x.repeat(2)

    with pytest.raises(drypoint.CaptureError, match="testing::doubled, which needs register_fake"):
        drypoint.export(lambda x: doubled(x), (torch.ones(2),))
    doubled.register_fake(torch.empty_like)
    with pytest.raises(RuntimeError, match=r"testing::doubled gave torch.float32 of shape \[4\]"):
        drypoint.export(lambda x: doubled(x), (torch.ones(2),)).module()(torch.ones(2))


def test_a_saved_program_returns_value_objects():
    program = drypoint.export(lambda x, by: (scale(x, by), Scale(x.shape[0]), by), (torch.ones(2), Scale(3)))
    assert drypoint.load(saved(program)).module()(torch.ones(2), Scale(3))[1:] == (Scale(2), Scale(3))
