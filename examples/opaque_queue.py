"""A queue as an opaque reference object: a graph pushes to it and pops from it in order, and never looks inside."""

import collections

import torch
from torch import Tensor, nn

import drypoint


class Queue:
    def __init__(self, *items: Tensor) -> None:
        self.items = collections.deque(items)


drypoint.register_opaque_type(Queue, typ="reference")


@drypoint.custom_op("example::push")
def push(queue: Queue, x: Tensor) -> None:
    queue.items.append(x.detach().clone())


@drypoint.custom_op("example::pop")
def pop(queue: Queue, like: Tensor) -> Tensor:
    return queue.items.popleft()


@pop.register_fake
def _(queue: Queue, like: Tensor) -> Tensor:
    return torch.empty_like(like)


class Echo(nn.Module):
    """Adds to each frame what it made of the frame two calls earlier."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.mix = nn.Linear(width, width)
        self.line = Queue(torch.zeros(width), torch.zeros(width))

    def forward(self, frame: Tensor) -> Tensor:
        push(self.line, self.mix(frame).tanh())
        return frame + 0.5 * pop(self.line, frame)


def new_model() -> Echo:
    torch.manual_seed(0)
    return Echo()


@torch.no_grad()
def main() -> None:
    frames = torch.randn(6, 8)
    fast = drypoint.compile(new_model(), fullgraph=True)
    program = drypoint.export(new_model(), (frames[0],))
    print(program)
    expected = torch.stack([*map(new_model(), frames)])
    for name, model in (("compiled", fast), ("exported", program.module())):
        print(f"{name}: at most {(torch.stack([*map(model, frames)]) - expected).abs().max():.1e} from eager")


if __name__ == "__main__":
    main()
