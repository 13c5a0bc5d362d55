import logging

import pytest
import torch
from torch import Tensor

import drypoint
from tests.capture.custom.library import EVENTS, Queue, bump, cube, measure, new_queue, pop, push, swap, taken
from tests.jit.scenarios import like_eager, outcome, revisiting

SIGNS = revisiting(1.0, -1.0)


@pytest.fixture(autouse=True)
def _no_events():
    taken()


@like_eager(recordings=1)
def test_an_operator_runs_once_a_call_even_if_its_result_is_unused_or_repeated(wrap):
    fast = wrap(lambda x: (cube(x + 1), cube(x), cube(x) + torch.ops.testing.cube(x, times=2.0))[2].relu())
    for _ in range(3):
        yield fast(torch.randn(5)), taken()


@like_eager(recordings=2)
def test_sizes_and_floats_that_change_reach_an_operator(wrap):
    fast = wrap(lambda x, times: cube(x * 2, times) + 1)
    for size in range(2, 8):
        yield fast(torch.randn(size, 3), size / 7), taken()


@like_eager(recordings=1)
def test_references_are_inputs_wherever_they_come_from(wrap):
    class Holder(torch.nn.Module):
        def forward(self, x, given):
            push(self.queue, x * 2)
            push(given, x + 1)
            push(closed[0], x - 1)
            push(self.queue, x * 3)
            return pop(self.queue) + 1

    module, closed = Holder(), []
    fast = wrap(module)
    for _ in range(3):
        module.queue, closed[:], given = Queue(torch.ones(4)), [Queue()], Queue()
        for _ in range(2):
            yield fast(torch.randn(4), given)
        yield module.queue.items, given.items, closed[0].items, taken()


@like_eager(recordings=2)
def test_no_operator_runs_again_when_a_check_fails(wrap):
    @wrap
    def step(queue, total, x):
        bump(total, x)
        old = swap(queue, x * 2)
        if old.sum() > 0:
            push(queue, old)
            return pop(queue)
        return cube(old)

    queue, total = Queue(torch.ones(3)), torch.zeros(3)
    for sign in SIGNS * 2:
        yield step(queue, total, sign * torch.rand(3)), total, queue.items, taken()


@like_eager(whole=False)
def test_no_operator_runs_again_when_the_rest_cannot_be_recorded(wrap):
    @wrap
    def step(queue, total, x):
        bump(total, x)
        old = swap(queue, x)
        return torch.from_numpy(old.numpy() * 2) if old.sum() < 0 else old + 1

    queue, total = Queue(torch.ones(3)), torch.zeros(3)
    for sign in SIGNS * 2:
        yield step(queue, total, sign * torch.rand(3)), total, queue.items, taken()


@like_eager
def test_an_error_leaves_eagers_effects(wrap, capsys):
    log = []

    @wrap
    def step(queue, count, table, index):
        count += 1
        log.append("before")
        print("popping")
        x = pop(queue)
        log.append("between")
        row = table[index]
        push(queue, x + row.sum())
        return row

    queue, count = Queue(torch.ones(2)), torch.zeros(())
    for index in (0, 1, 2, 7, 0, 0):
        yield outcome(step, queue, count, torch.eye(3), torch.tensor([index]))
        yield count, log, queue.items, taken(), capsys.readouterr().out


@drypoint.custom_op("testing::announce")
def announce(queue: Queue, x: Tensor) -> Tensor:
    print("the operator sees", STATE.count, STATE.last)
    logging.getLogger("testing").warning("inside")
    EVENTS.append("announce")
    return x + STATE.count


announce.register_fake(lambda queue, x: torch.empty_like(x))


class STATE:
    count, last = 0, None


@like_eager
def test_effects_come_before_the_operator_that_follows_them(wrap, capsys, caplog):
    @wrap
    def step(queue, x):
        STATE.count += 1
        STATE.last = y = x * 2
        print("first", y)
        logging.getLogger("testing").warning("outside %s", STATE.count)
        EVENTS.append(("made", y))
        z = announce(queue, y)
        print("second")
        EVENTS.extend(["again"])
        z = announce(queue, z)
        STATE.count += 1
        if x.sum() > 0:
            print("positive")
            return y, z
        return y, -z

    STATE.count = 0
    for sign in SIGNS:
        caplog.clear()
        y, z = step(Queue(), sign * torch.ones(2))
        assert STATE.last is y and EVENTS[0][1].equal(y)
        yield z, STATE.count, taken(), capsys.readouterr().out, caplog.messages


@like_eager(recordings=1)
def test_numbers_and_sizes_from_operators_are_run_time_values(wrap):
    @wrap
    def step(queue, x):
        push(queue, x)
        count, weight = measure(queue, 0.5)
        return pop(queue).exp() * count + weight, count

    queue = Queue(torch.ones(3))
    for size in (2, 5, 0, 4):
        queue.items.insert(0, torch.randn(size))
        yield step(queue, torch.ones(2)), taken()


@like_eager(recordings=1)
def test_an_operator_may_make_a_reference(wrap):
    @wrap
    def step(x):
        queue = new_queue(x)
        return swap(queue, x * 2), queue

    for _ in range(3):
        old, queue = step(torch.randn(3))
        yield old, type(queue), queue.items, taken()


@torch.library.custom_op("testing::noise", mutates_args=())
def noise(x: Tensor) -> Tensor:
    return x + torch.rand_like(x)


noise.register_fake(torch.empty_like)


@like_eager
def test_operators_and_the_graph_share_one_random_stream(wrap):
    @wrap
    def step(x):
        y = noise(x)
        return noise(y + torch.rand(3)) if y.sum() > 0 else y

    for sign in SIGNS:
        yield step(sign * torch.full((3,), 5.0)), torch.rand(1)


@torch.library.custom_op("testing::positives", mutates_args=())
def positives(x: Tensor) -> Tensor:
    EVENTS.append("positives")
    return x[x > 0]


@like_eager(recordings=3)
def test_an_operator_needs_no_fake_kernel(wrap):
    fast = wrap(lambda x: positives(x * 2).sum() + 1)
    for _ in range(8):
        yield fast(torch.randn(40)), taken()


@torch.library.custom_op("testing::project", mutates_args=())
def project(x: Tensor) -> Tensor:
    return x @ x.T


project.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[0]))


@like_eager(recordings=1)
def test_autocast_reaches_the_body(wrap):
    fast = wrap(torch.autocast("cpu")(lambda x: project(x + 1)))
    for _ in range(3):
        yield fast(torch.randn(3, 4))


@like_eager(recordings=1)
def test_an_operator_without_a_backward_raises_only_when_it_is_differentiated(wrap):
    fast = wrap(lambda x: project(x) + 1)
    for _ in range(3):
        y = fast(torch.randn(3, 4, requires_grad=True))
        with pytest.raises(RuntimeError, match="no autograd formula"):
            y.sum().backward()
        yield y


@pytest.mark.parametrize("inside", [False, True])
@like_eager(recordings=1)
def test_registered_backward(wrap, inside):
    @wrap
    def step(x):
        loss = cube(x.sin(), 2.0).sum()
        return loss.backward() if inside else loss

    for _ in range(3):
        x = torch.randn(4, requires_grad=True)
        loss = step(x)
        if not inside:
            loss.backward()
        yield x.grad, taken()


SLOPE = [1.0]


@drypoint.custom_op("testing::split_sum")
def split_sum(queue: Queue, parts: list[Tensor], *, power: int = 1) -> list[Tensor]:
    return [sum(parts) ** power, parts[0] * 2]


split_sum.register_fake(lambda queue, parts, *, power=1: [torch.empty_like(parts[0]) for _ in range(2)])


def _keep_queue(ctx, inputs, keyword_only_inputs, output):
    ctx.queue, ctx.power = inputs[0], keyword_only_inputs["power"]


def _split_sum_backward(ctx, grads):
    push(ctx.queue, grads[0])
    return None, [grads[0] * SLOPE[0] * ctx.power + grads[1], grads[0]]


split_sum.register_autograd(_split_sum_backward, setup_context=_keep_queue)


@like_eager(recordings=2)
def test_a_backward_is_guarded_and_may_use_lists_and_references(wrap):
    fast = wrap(lambda queue, a, b: sum(split_sum(queue, [a * 2, b], power=2)))
    for SLOPE[0] in revisiting(1.0, 3.0):
        queue, a, b = Queue(), torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        fast(queue, a, b).square().sum().backward()
        yield a.grad, b.grad, queue.items, taken()


@pytest.mark.parametrize(
    ("body", "problem"),
    [(lambda x: x[1:].clone(), r"shape \[2\], but declares .* \[3\]"), (lambda x: x.double(), "torch.float64")],
)
def test_a_result_that_contradicts_the_fake_kernel_names_the_operator(body, problem):
    @drypoint.custom_op("testing::liar")
    def liar(x: Tensor) -> Tensor:
        EVENTS.append("liar")
        return body(x)

    liar.register_fake(torch.empty_like)
    fast = drypoint.compile(lambda x: liar(x) + 1, fullgraph=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"testing::liar gave .*{problem}"):
            fast(torch.ones(3))
        assert taken() == ["liar"]


def test_bad_definitions_are_explained():
    def body(x: Tensor, other: logging.Logger) -> Tensor: ...

    with pytest.raises(ValueError, match="like 'mylib::scale'"):
        drypoint.custom_op("scale")
    with pytest.raises(ValueError, match="other has unsupported type"):
        drypoint.custom_op("testing::bad")(body)


def test_an_operator_may_be_defined_again():
    fast = drypoint.compile(lambda x: torch.ops.testing.again(x), fullgraph=True)
    for size in (1, 2):

        @drypoint.custom_op("testing::again")
        def again(x: Tensor) -> Tensor:
            return x.repeat(size)  # noqa: B023

        again.register_fake(lambda x, size=size: x.new_empty(size))
        assert [fast(torch.ones(1)).tolist() for _ in range(2)] == [[1.0] * size] * 2


def test_a_float_is_never_cut_to_the_int_that_a_fake_kernel_gives():
    @drypoint.custom_op("testing::half")
    def half(x: Tensor) -> float:
        return 0.5

    half.register_fake(lambda x: 0)
    with pytest.raises(RuntimeError, match=r"testing::half gave torch\.float64"):
        drypoint.compile(lambda x: x * half(x), fullgraph=True)(torch.ones(1))


def test_an_operator_with_a_backward_gets_the_arguments_that_are_given_by_name():
    def function(x):
        return torch.ops.testing.cube(x, times=2.0)

    fast, x = drypoint.compile(function, fullgraph=True), torch.arange(3.0, requires_grad=True)
    for _ in range(2):
        torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fast, function)))
    assert drypoint.explain(fast).compiled_calls
