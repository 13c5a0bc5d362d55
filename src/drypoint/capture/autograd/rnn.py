"""Recurrent layers with gradients, dropout or packed sequences, which their lowering as one operator cannot serve.

torch would unroll them. Here each direction of each layer is a loop, and so is its backward.
"""

from typing import Any

import torch
from torch.nn import functional

from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.nested import tensors_in
from drypoint.ir.graph import Value
from drypoint.lowering.rnn import CELLS, Direction, Network


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: TorchTracer, direction: Direction, *operands: torch.Tensor) -> Any:
        ctx.t, ctx.direction = t, direction
        return tuple(map(t.proxy, direction.forward(for_backward=any(ctx.needs_input_grad))))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():  # these gradients are to be differentiated in turn
            ctx.t.symbols.knowledge.unrolled = True
            ctx.t.symbols.restart()
        return None, None, *map(ctx.t.proxy, ctx.direction.backward(*map(ctx.t.value, grads)))


def recurrent_layers(t: TorchTracer, name: str, *args: Any) -> Any:
    """What the operator `name` gives, or NotImplemented if it is better recorded in the usual way."""
    net, tensors, last = Network.of(*args), tensors_in(args), []
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    drops = net.training and net.layers > 1 and net.dropout > 0
    if not (tracked or drops or net.sizes is not None) or torch.is_autocast_enabled("cpu"):
        return NotImplemented
    projects = len(net.directions(0)[0][1]) % 2
    if (tracked and (projects or t.symbols.knowledge.unrolled)) or net.x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    t.require_device(net.x.device)
    x, sizes = net.x.transpose(0, 1) if net.batch_first else net.x, None if net.sizes is None else t.value(net.sizes)
    fused = name == "lstm" and net.x.dtype is torch.float32 and sizes is None and internals.uses_mkldnn()

    def held(tensor: torch.Tensor) -> Value:
        """But for that fused kernel, eager saves views, which keep their memory if `.data` is replaced."""
        return t.value(tensor if fused else torch.ops.aten.alias(tensor))

    for layer in range(net.layers):
        x, results = functional.dropout(x, net.dropout) if layer and drops else x, []
        for number, weights, back in net.directions(layer):
            first = [state[number] for state in net.first]
            direction = Direction(CELLS[name], held(x), sizes, [*map(held, first)], [*map(held, weights)], back)
            results.append(_Recurrence.apply(t, direction, x, *first, *weights))
        x = torch.cat([outputs for outputs, *_ in results], -1)
        last += [states for _, *states in results]
    return x.transpose(0, 1) if net.batch_first else x, *map(torch.stack, zip(*last))
