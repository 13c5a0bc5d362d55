"""Custom operators and subclasses together with the rest of the product."""

import threading

import pytest
import torch
from torch import nn

import drypoint
from examples import int8_linear
from tests.capture.custom.library import Queue, Scale, bump, cube, pop, push, scale, swap, taken
from tests.capture.tensors.subclasses import Pair, Scaled, opened, pair
from tests.helpers import assert_compiles, assert_same
from tests.jit.scenarios import like_eager, revisiting

LIBRARY = torch.library.Library("by_schema", "DEF")
LIBRARY.define(f"take({drypoint.get_opaque_type_name(Queue)} queue) -> Tensor")
LIBRARY.impl("take", lambda queue: queue.items.pop(), "CompositeExplicitAutograd")
LIBRARY.define("halve_(Tensor(a!) x, Tensor(b!)[] others) -> Tensor(a!)")
LIBRARY.impl("halve_", lambda x, others: (others[0].div_(2), x.div_(2))[1], "CPU")
LIBRARY.impl("halve_", lambda x, others: x, "Meta")
LIBRARY.define("twice(Tensor x) -> Tensor")
LIBRARY.impl("twice", lambda x: cube(x) * 2, "CompositeImplicitAutograd")


@torch.library.register_fake("by_schema::take", lib=LIBRARY)
def _(queue):
    rows = torch.library.get_ctx().new_dynamic_size()
    torch._check(rows >= 1)
    return torch.empty(rows, 2)


def by_schema(queue, x, y):
    torch.ops.by_schema.halve_(x[:, 1], [y]).add_(1)
    return torch.ops.by_schema.twice(torch.ops.by_schema.take(queue) + y)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_operators_defined_by_schema(how):
    def run(function):
        queue, x, y = Queue(*(torch.ones(rows, 2) for rows in (3, 1, 4))), torch.ones(3, 2), torch.ones(2)
        return [function(queue, x, y) for _ in range(3)], x, y, taken()

    taken()
    if how == "export":
        function = drypoint.export(by_schema, (Queue(), torch.ones(3, 2), torch.ones(2))).module()
    else:
        function = drypoint.compile(by_schema, fullgraph=True)
    assert_same(run(function), run(by_schema))
    assert how == "export" or drypoint.explain(function).compiled_calls == 3


def looping(queue, x):
    def step(count, x):
        return count + 1, drypoint.cond(x.sum() > 0, lambda x: swap(queue, -x), lambda x: x + 1, (x,))

    _, x = drypoint.while_loop(lambda count, x: count < 3, step, (torch.tensor(0), x))
    return x * 2 if x.sum() > 0 else x


@like_eager
def test_operators_in_branches_and_loops(wrap):
    fast, queue = wrap(looping), Queue(torch.ones(2))
    taken()
    for sign in revisiting(1.0, -9.0):
        yield fast(queue, torch.full((2,), sign)), queue.items, taken()


def test_exported_operators_in_branches_and_loops():
    program = drypoint.export(looping, (Queue(), torch.ones(2)))
    seen = []
    for function in (program.module(), program.to_fx(), looping):
        queue = Queue(torch.ones(2))
        seen.append([function(queue, torch.ones(2)), queue.items])
    assert_same(seen[:2], [seen[2]] * 2)


@like_eager
def test_the_program_may_handle_what_an_operator_raises(wrap):
    @wrap
    def step(queue, x):
        push(other, x)
        try:
            return pop(queue) + x
        except IndexError:
            return -x

    queue, other = Queue(), Queue()
    taken()
    for filled in (True, True, False, True, False):
        queue.items += [torch.ones(2)] * filled
        yield step(queue, torch.randn(2)), other.items, taken()


@like_eager
def test_a_training_step_with_dropout_and_an_operator(wrap):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), Queue()

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = cube(model(x)).mean()
        loss.backward()
        optimizer.step()
        push(seen, loss.detach())

    for _ in range(4):
        step(torch.randn(4, 3))
        yield [*model.parameters()], seen.items


def test_threads_keep_their_own_journals():
    fast = drypoint.compile(lambda queue, x: x if swap(queue, x).sum() > 0 else -x, fullgraph=True)
    results = {}

    def work(number):
        queue = Queue(torch.ones(1))
        results[number] = [fast(queue, torch.tensor([(-1.0) ** step * number])).item() for step in range(1, 20)]

    threads = [threading.Thread(target=work, args=(number,)) for number in (1, 2, 3)]
    taken()
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert results == {number: [-number] * 19 for number in (1, 2, 3)} and len(taken()) == 57


def test_check_leaves_a_reference_as_it_was():
    queue = Queue()
    found = drypoint.check(lambda x: (push(queue, x), scale(pop(queue), Scale(2)), push(queue, x)), torch.ones(2))
    assert found and "No native code" not in str(found) and not queue.items


class Parent(nn.Module):
    class Child(nn.Module):
        def __init__(self):
            super().__init__()
            self.queue = Queue(torch.zeros(2))

        def forward(self, x):
            return swap(self.queue, x) + 1

    def __init__(self):
        super().__init__()
        self.inner = self.Child()

    def forward(self, x):
        return self.inner(x * 2)


def test_a_reference_in_a_preserved_module():
    program = drypoint.export(Parent(), (torch.ones(2),), preserve_module_call_signature=["inner"])
    assert program.graph_signature.lifted_custom_objs == ("inner.queue",)
    module, eager = drypoint.unflatten(program), Parent()
    for x in torch.randn(3, 2):
        assert_same(module(x), eager(x))


def test_tracing_without_data():
    with torch.device("meta"):
        model, x = int8_linear.new_model(), torch.empty(3, 64)
    program = drypoint.trace(lambda x, queue: swap(queue, model(x)), {"x": x}, {"queue": Queue()})
    assert program.graph.outputs[0].value.shape == (3, 10)


def test_frozen_subclass_weights_are_folded_and_others_are_read_in_place():
    model, x = int8_linear.new_model(), torch.randn(3, 64)
    frozen, fast = (assert_compiles(model, x, options={"freeze": freeze}) for freeze in (True, False))
    assert "frozen(i8[128, 64]" in str(drypoint.explain(frozen).variants[0].graph)
    model[0].weight.codes.data.neg_()
    with torch.no_grad():
        assert_same(fast(x), model(x))
    assert drypoint.explain(fast).recordings == 1


def test_a_compiled_model_with_subclass_weights_can_be_converted():
    model, x = nn.Linear(2, 2), torch.randn(2)
    model.weight = nn.Parameter(pair(2, 2))
    fast = drypoint.compile(model, fullgraph=True)
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
        assert_same(opened(fast.to(dtype)(x.to(dtype))), opened(model(x.to(dtype))))


class _ScaledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].codes.float().sign(), None


def test_a_function_may_save_a_subclass():
    weight, x = Scaled(torch.randint(-9, 9, (3, 4), dtype=torch.int8), 0.5), torch.randn(2, 4, requires_grad=True)

    def function(x):
        return _ScaledLinear.apply(x, weight)

    fast = drypoint.compile(function, fullgraph=True)
    for run in (fast, fast, drypoint.export(function, (x,)).module()):
        assert_same(*(torch.autograd.grad(each(x).square().sum(), x) for each in (run, function)))


@like_eager(whole=False)
def test_what_a_subclass_does_not_have_raises_as_in_eager(wrap):
    fast = wrap(torch.sin)
    with pytest.raises(NotImplementedError, match="Scaled does not have") as caught:
        fast(Scaled(torch.ones(2, dtype=torch.int8), 0.5))
    yield str(caught.value)
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    for _ in range(3):
        yield fast(jagged).values()


@like_eager
def test_a_subclass_kept_and_shown_before_an_operator(wrap, capsys):
    class Shown(Pair):
        def __repr__(self):
            return f"Shown({self.left})"

    kept, total = [], Shown(torch.zeros(2), torch.ones(2))

    @wrap
    def step(x):
        kept.append(made := Shown(x, x + 1) * 2)
        print(made)
        bump(total, x)
        return made

    for _ in range(3):
        assert step(torch.ones(2)) is kept[-1]
        yield opened([total, kept[-1]])[0][1:], capsys.readouterr().out
