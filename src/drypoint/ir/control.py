"""Ops that do more than compute: checks, calls of the host's operators, and subgraphs.

A subgraph is closed: all the values that it uses come through its inputs. It shares the symbols of the graph around it.
"""

from collections.abc import Sequence
from typing import Any

from drypoint.ir.arguments import Arguments
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, op, ordered_op, require
from drypoint.ir.graph import TensorType as Type
from drypoint.ir.sizes import Shape, Size, Sym, Symbol, linear

_PREDICATE = Type(DType.bool, ())
# Archives store these messages, and they tell the kinds of check apart. They cannot be reworded.
BAD_INDEX = "an index is out of range"
TIES = "equal elements, whose order torch leaves unspecified"  # of a check that matters only where torch is at hand
STEERED = "a tensor's value was used in Python"  # the message of a check whose failure calls for another recording


def decisions(graph: Graph) -> int:
    """The number of its checks that hold a call to the path that was recorded."""
    checks = [node.attrs for node in graph.nodes if node.op is check]
    return sum(attrs["message"] == STEERED and not attrs["error"] for attrs in checks)


def _results(graph: Graph, operands: Sequence[Type]) -> list[Type]:
    require([port.value.type for port in graph.inputs] == list(operands), f"{graph.name} takes other operands")
    require(not graph.mutations, f"{graph.name} mutates its inputs")
    return [port.value.type for port in graph.outputs]


def _is_symbol(size: Size) -> bool:
    atom, *line = linear(size) or (None,)
    return isinstance(atom, Symbol) and line == [1, 0]


def _has_ordered_node(attrs: dict[str, Any]) -> bool:
    return any(node.ordered for graph in attrs.values() if isinstance(graph, Graph) for node in graph.nodes)


@ordered_op(lambda attrs: True)
def check(condition: Type, *, error: bool, message: str) -> list[Type]:
    """Abandon the run unless `condition`: the program would raise (`error`), or would take another path."""
    require(condition == _PREDICATE, "the condition must be one bool")
    return []


@ordered_op(lambda attrs: True)
def bind(value: Type, *, size: Sym, in_range: bool = False) -> list[Type]:
    """From here on, the symbol `size` stands for `value`. With `in_range`, that is sure to lie in its range."""
    require(value == Type(DType.i64, ()) and _is_symbol(size), "binds one i64 to a symbol")
    return []


@ordered_op(lambda attrs: True)
def fence() -> list[Type]:
    """No work moves across it, and none after it is merged with equal work before it. That can save memory."""
    return []


@ordered_op(lambda attrs: "body" not in attrs or _has_ordered_node(attrs))
def call(
    *operands: Type,
    target: str,
    arguments: tuple[Any, ...],
    strides: tuple[Shape, ...],
    results: tuple[Type, ...],
    body: Graph | None = None,
    no_grad: bool = False,
    outputs: tuple[int | None, ...] | None = None,
) -> list[Type]:
    """The host's operator `target`. `body` is the same in other ops; without one, the host runs it.

    `strides` gives the layout of each operand, and then of each result. A new symbol among the results' sizes is bound
    by the call. With `no_grad`, no gradient flows through it. `outputs` has, for each result, the number of the
    graph's output that the host gives it as, or None.
    """
    require([len(s) for s in strides] == [len(t.shape) for t in operands + results], "strides do not match")
    require(isinstance(target, str) and len(arguments) == len(Arguments._fields), "bad target or arguments")
    require(body is None or _results(body, operands) == list(results), "the body gives other results")
    return list(results)


@ordered_op(lambda attrs: "binds" in attrs or _has_ordered_node(attrs))
def cond(predicate: Type, *operands: Type, then: Graph, otherwise: Graph, binds: tuple[Sym, ...] = ()) -> list[Type]:
    """The results of one subgraph. Each pair of sizes in which the two differ has a symbol in `binds`, in order."""
    require(predicate == _PREDICATE, "the predicate must be one bool")
    yes, no = _results(then, operands), _results(otherwise, operands)
    kinds = [[(x.dtype, len(x.shape)) for x in side] for side in (yes, no)]
    pairs = unequal_sizes(then, otherwise)
    require(kinds[0] == kinds[1] and len(pairs) == len(binds), "the branches give different types")
    require(all(map(_is_symbol, binds)) and len({*binds}) == len(binds), "binds only symbols, each once")
    chosen = dict(zip(pairs, binds))
    return [Type(a.dtype, tuple(chosen.get(pair, pair[0]) for pair in zip(a.shape, b.shape))) for a, b in zip(yes, no)]


def unequal_sizes(then: Graph, otherwise: Graph) -> list[tuple[Size, Size]]:
    """The distinct pairs of sizes in which the results of two branches differ."""
    pairs = (pair for a, b in zip(then.outputs, otherwise.outputs) for pair in zip(a.value.shape, b.value.shape))
    return [pair for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]


@ordered_op(_has_ordered_node)
def while_loop(*operands: Type, test: Graph, body: Graph, counted: bool = False) -> list[Type]:
    """The body's results replace the leading operands, while `test` holds. The other operands stay as they are.

    A `counted` loop is part of one operator and is sure to end, so it need not be interruptible.
    """
    require(_results(test, operands) == [_PREDICATE], "the test must give one bool")
    carried = _results(body, operands)
    require(carried == list(operands[: len(carried)]), "the body changes the type of a carried value")
    return carried


@op
def custom_backward(*operands: Type, count: int, backward: Graph) -> list[Type]:
    """The first `count` operands as they are, but differentiated by `backward`.

    That takes the operands and then the results' gradients, and gives the gradients of the operands that follow the
    first `count`, as many as it has outputs. The rest are only what it needs to work them out.
    """
    gradients = _results(backward, [*operands, *operands[:count]])
    require(gradients == list(operands[count : count + len(gradients)]), "gradients do not match operands")
    return list(operands[:count])
