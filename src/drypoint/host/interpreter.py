"""Run a graph on torch's kernels. It follows the grad mode, so what it gives can be differentiated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from drypoint.host.calls import Diverged, is_operator
from drypoint.host.equivalents import EQUIVALENTS
from drypoint.host.prepared import PreparedCall
from drypoint.ir import control, sizes
from drypoint.ir.edit import bound_symbols
from drypoint.ir.graph import Graph, Node, Value


class CheckFailed(Diverged):
    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.attrs['message']}    # {node.location}")
        self.node = node


def run_graph(graph: Graph, inputs: Sequence[Any], symbols: dict[str, int], run: Any = None) -> list[Any]:
    """The outputs, then the new contents of the mutated inputs, which are not themselves changed."""
    values = dict(zip([port.value for port in graph.inputs], inputs))
    run_nodes(graph.nodes, values, symbols, set(graph.results()), run)
    return [values[value] for value in graph.results()]


def run_nodes(
    nodes: Sequence[Node], values: dict[Value, Any], symbols: dict[str, int], kept: Container[Value], run: Any = None
) -> None:
    """Results go into `values`. Those that are not `kept` leave it again after their last use."""
    run = run or run_node
    uses = Counter(value for node in nodes for value in node.inputs)
    for node in nodes:
        values.update(zip(node.outputs, run(node, [values[value] for value in node.inputs], symbols)))
        uses.subtract(node.inputs)
        for value in (*node.inputs, *node.outputs):
            if not uses[value] and value.node is not None and value not in kept:
                values.pop(value, None)


def run_node(node: Node, operands: list[Any], symbols: dict[str, int]) -> Sequence[Any]:
    op, attrs = node.op, node.attrs
    if op is control.call:
        if "body" in attrs and not is_operator(attrs["target"]):
            return run_graph(attrs["body"], operands, symbols)
        call = PreparedCall(attrs, symbols)
        return call.run(call.lay_out(operands), symbols)
    if op is control.check:
        if attrs["message"] != control.TIES and not operands[0]:
            raise CheckFailed(node)
        return ()
    if op is control.fence:
        return ()
    if op is control.bind:
        (symbol,), number = sizes.symbols(attrs["size"]), int(operands[0])
        if number < symbol.low or (symbol.high is not None and number > symbol.high):
            raise Diverged(f"a size that depends on data is {number}    # {node.location}")
        symbols[symbol.name] = number
        return ()
    if op is control.cond:
        return run_cond(node, operands, symbols)
    if op is control.while_loop:
        while run_graph(attrs["test"], operands, dict(symbols))[0]:
            operands[: len(node.outputs)] = run_graph(attrs["body"], operands, dict(symbols))
        return operands[: len(node.outputs)]
    if op is control.custom_backward:
        return with_backward(lambda *given: run_graph(attrs["backward"], given, symbols), attrs["count"], operands)

    def plain(attr: Any) -> Any:
        if type(attr) is tuple:
            return tuple(map(plain, attr))
        return sizes.value_at(attr, symbols) if type(attr) is sizes.Sym else attr

    results = EQUIVALENTS[op](*operands, **{name: plain(attr) for name, attr in attrs.items()})
    return [results] if isinstance(results, torch.Tensor) else results


def run_cond(node: Node, operands: list[Any], symbols: dict[str, int], run: Any = None) -> list[Any]:
    arms, side = (node.attrs["then"], node.attrs["otherwise"]), 0 if operands[0] else 1
    results = run_graph(arms[side], operands[1:], symbols, run)
    for symbol, pair in zip(bound_symbols([node]), control.unequal_sizes(*arms)):
        symbols[symbol.name] = sizes.value_at(pair[side], symbols)
    return results


def with_backward(backward: Any, count: int, operands: Sequence[Any], symbols: Sequence[int] = ()) -> Any:
    """The `custom_backward` op. `backward` takes the operands, the results' gradients and then `symbols`."""
    return _CustomBackward.apply(backward, count, symbols, *operands)


class _CustomBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, count: int, symbols: Sequence[int], *operands: torch.Tensor) -> Any:
        results = tuple(x.clone() for x in operands[:count])
        ctx.function, ctx.symbols = backward, symbols
        ctx.save_for_backward(*results, *operands[count:])
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor) -> Any:
        saved = ctx.saved_tensors
        found = [*(None for _ in tangents), *ctx.function(*saved, *tangents, *ctx.symbols)]
        found += [None for _ in saved[len(found) :]]  # operands that it only reads get no gradient
        return None, None, None, *found


def gradients(outputs: Sequence[Any], tangents: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> list[Any]:
    """The gradients of `inputs`, given those of the `outputs` that come from them. An absent one is None."""
    pairs = [(x, tangent) for x, tangent in zip(outputs, tangents) if tangent is not None and x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    reached, given = zip(*pairs)
    return [*torch.autograd.grad(reached, inputs, given, create_graph=create_graph, allow_unused=True)]


def ancestors(values: Iterable[Value], known: Container[Value]) -> list[Node]:
    """The nodes that `values` come from, back to what is `known`, in an order that they can run in."""
    done: dict[Node, None] = {}
    stack = [(value.node, False) for value in values if value.node is not None and value not in known]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x.node, False) for x in node.inputs if x.node is not None and x not in known]
    return list(done)
