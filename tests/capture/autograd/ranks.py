"""What each of two ranks does under `torchrun`. It fails unless compiled code follows eager."""

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from tests.capture.autograd.programs import batch, follows_eager, network, plain_step, state


def own_batch():
    """The seed is the same on both ranks."""
    return [batch() for _ in range(distributed.get_world_size())][distributed.get_rank()]


def parallel(where):
    def program(compile):
        model = network(nn.BatchNorm1d(7))
        optimizer = optim.Adam(model.parameters(), 0.05)
        wrapped = DistributedDataParallel(compile(model) if where == "inside" else model, gradient_as_bucket_view=True)
        step = plain_step(compile(wrapped) if where == "around" else wrapped, optimizer)
        step = compile(step) if where == "step" else step
        for _ in range(7):
            with wrapped.no_sync():
                wrapped(own_batch()[0]).sum().backward()
            yield step(*own_batch()), state(model, optimizer)

    return program


def reducing(compile):
    """The ranks take different paths after the reductions, and one of them raises there."""
    model, group = network(), distributed.new_group()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @compile
    def step(x, y, shown):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad)
            parameter.grad /= distributed.get_world_size()
        worst = loss.detach().clone()
        distributed.all_reduce(worst, distributed.ReduceOp.MAX, group)
        optimizer.step()
        return worst * x[shown] if worst == loss else -worst * x[shown]

    for number in range(12):
        shown = torch.tensor([99 if (number, distributed.get_rank()) == (8, 1) else 0])
        try:
            yield step(*own_batch(), shown)
        except IndexError:
            yield "raised"
        yield state(model, optimizer)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    follows_eager(parallel("inside"), 1, 13, tolerance=1e-8)
    for where in ("around", "step"):
        follows_eager(parallel(where), None, 3, breaks=[""], tolerance=1e-8)
    follows_eager(reducing, None, 8, torch_ops=["drypoint.all_reduce.default"])
    print(f"rank {distributed.get_rank()} agrees", flush=True)
    distributed.destroy_process_group()
