"""Operators and types for the tests to use. Each operator notes its runs in `EVENTS`."""

import dataclasses
import enum

import torch
from torch import Tensor

import drypoint

EVENTS = []


class Queue:
    def __init__(self, *items):
        self.items = list(items)

    def __deepcopy__(self, memo):
        raise AssertionError("a reference object was copied")


class Mode(enum.Enum):
    ADD, MULTIPLY = 1, 2


@dataclasses.dataclass(frozen=True)
class Inner:
    amount: float


@dataclasses.dataclass(frozen=True)
class Outer:
    inner: Inner
    mode: Mode = Mode.MULTIPLY
    tags: tuple = ()


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):
        return isinstance(other, Scale) and self.factor == other.factor

    def __hash__(self):
        return hash(self.factor)

    def __fx_repr__(self):
        return f"Scale({self.factor!r})", {"Scale": Scale}


drypoint.register_opaque_type(Queue, typ="reference")
for cls in (Inner, Outer, Scale):
    drypoint.register_opaque_type(cls, typ="value")


@drypoint.custom_op("testing::push")
def push(queue: Queue, x: Tensor) -> None:
    EVENTS.append("push")
    queue.items.append(x)


@drypoint.custom_op("testing::pop", mutates_args=["queue"])
def pop(queue: Queue) -> Tensor:
    EVENTS.append("pop")
    return queue.items.pop(0)


@pop.register_fake
def _(queue):
    return torch.empty(torch.library.get_ctx().new_dynamic_size())


@drypoint.custom_op("testing::swap")
def swap(queue: Queue, x: Tensor) -> Tensor:
    EVENTS.append("swap")
    queue.items.append(x.clone())
    return queue.items.pop(0)


swap.register_fake(lambda queue, x: torch.empty_like(x))


@drypoint.custom_op("testing::measure")
def measure(queue: Queue, weight: float = 1.0) -> tuple[int, float]:
    EVENTS.append("measure")
    return len(queue.items), weight * len(queue.items)


measure.register_fake(lambda queue, weight=1.0: (torch.library.get_ctx().new_dynamic_size(), 0.0))


@drypoint.custom_op("testing::new_queue")
def new_queue(x: Tensor) -> Queue:
    EVENTS.append("new_queue")
    return Queue(x.clone())


new_queue.register_fake(lambda x: Queue())


@drypoint.custom_op("testing::scale")
def scale(x: Tensor, by: Scale | None) -> Tensor:
    EVENTS.append("scale")
    return x * (by.factor if by else 1)


scale.register_fake(lambda x, by: torch.empty_like(x))


@drypoint.custom_op("testing::combine")
def combine(x: Tensor, settings: Outer) -> Tensor:
    return x + settings.inner.amount if settings.mode is Mode.ADD else x * settings.inner.amount


combine.register_fake(lambda x, settings: torch.empty_like(x))


@torch.library.custom_op("testing::cube", mutates_args=())
def cube(x: Tensor, times: float = 1.0) -> Tensor:
    EVENTS.append("cube")
    return torch.from_numpy(x.detach().numpy() ** 3 * times)


cube.register_fake(lambda x, times=1.0: torch.empty_like(x))


def _keep_for_cube(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.times = inputs[1]


cube.register_autograd(
    lambda ctx, grad: (3 * ctx.times * ctx.saved_tensors[0] ** 2 * grad, None), setup_context=_keep_for_cube
)


@torch.library.custom_op("testing::bump", mutates_args=["x"])
def bump(x: Tensor, by: Tensor) -> None:
    EVENTS.append("bump")
    x.add_(by)


def taken():
    """The events since the last look."""
    events, EVENTS[:] = EVENTS[:], []
    return events
