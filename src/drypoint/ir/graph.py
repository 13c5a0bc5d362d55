"""A typed, functional graph, and the means to declare ops and to add nodes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from drypoint.ir.dtypes import DType, Number
from drypoint.ir.sizes import Shape, Size, Sym, Symbol


class IRError(Exception):
    """A graph, or its text, breaks a rule of the IR."""


class SizeMismatch(IRError):
    """Its arguments are two sizes that had to be equal, and were not shown to be."""

    def __str__(self) -> str:
        return "sizes {} and {} differ".format(*self.args)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape)) or '()'}]"


class Location(NamedTuple):
    file: str
    line: int
    module: str = ""  # the path of the innermost module that was running

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: OPS[name](*(operands[::-1] if reflected else operands))


class Operand:
    """What a pointwise formula computes with: a graph's value here, a register in generated code."""

    __slots__ = ()
    dtype: DType

    def apply(self, op: Op, operands: Sequence[Self]) -> Self:
        raise NotImplementedError

    def literal(self, number: Number) -> Self:
        """`number`, in this operand's dtype."""
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __neg__, __invert__ = _operator("neg"), _operator("bit_not")


class Value(Operand):
    """A tensor that never changes: an input of its graph (`node` is None) or a result of a node."""

    __slots__ = ("dtype", "name", "node", "shape", "type")

    def __init__(self, type: TensorType, node: Node | None = None, name: str = "") -> None:
        self.type, self.node, self.name = type, node, name
        self.dtype, self.shape = type

    @property
    def rank(self) -> int:
        return len(self.shape)

    def apply(self, op: Op, operands: Sequence[Value]) -> Value:
        return add_node(op, operands, {}).outputs[0]

    def literal(self, number: Number | Sym | RuntimeNumber) -> Value:
        return scalar(number, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.name or (self.node and self.node.op.name)}: {self.type}>"


class RuntimeNumber:
    """A Python number whose value is in the graph. Like any Python number, it takes the dtype of what it meets."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        raise TypeError("the number is known only at run time")

    __bool__: Any = __eq__


def scalar(number: Number | Sym | RuntimeNumber, dtype: DType) -> Value:
    if isinstance(number, RuntimeNumber):
        return number.value if number.value.dtype is dtype else OPS["cast"](number.value, dtype=dtype)
    return OPS["full"](value=number if isinstance(number, Sym) else dtype.convert(number), shape=(), dtype=dtype)


class Node:
    __slots__ = ("attrs", "inputs", "location", "op", "outputs")

    def __init__(self, op: Op, inputs: Sequence[Value], attrs: dict[str, Any], location: Location | None) -> None:
        self.op, self.inputs, self.attrs, self.location = op, tuple(inputs), attrs, location
        self.outputs = tuple([Value(type, self) for type in op.infer(self.inputs, attrs)])

    @property
    def ordered(self) -> bool:
        """Whether it must run, once and in its place, even if nothing uses its results."""
        return self.op.ordered(self.attrs)


class Input(NamedTuple):
    """`strides` is how the caller lays it out (None: row-major). A `frozen` input is the same at every call."""

    value: Value
    strides: Shape | None = None
    frozen: bool = False


class Output(NamedTuple):
    """`strides` is how the caller wants it laid out (None: row-major). The kernels choose for a `free` one."""

    value: Value
    strides: Shape | None = None
    free: bool = False


@dataclass(eq=False)
class Graph:
    """Nodes in the order they run. `mutations` gives the final contents of the inputs that the call overwrites.

    A run is a transaction: no input is overwritten unless every `check` passed. The caller gives the values of the
    symbols in the inputs' sizes and strides, and of `symbols`.
    """

    name: str
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    mutations: dict[Value, Value] = field(default_factory=dict)
    symbols: list[Symbol] = field(default_factory=list)

    def add_input(self, name: str, type: TensorType, strides: Shape | None = None, frozen: bool = False) -> Value:
        self.inputs.append(Input(Value(type, None, name), strides, frozen))
        return self.inputs[-1].value

    def results(self) -> list[Value]:
        return [*(output.value for output in self.outputs), *self.mutations.values()]

    def __str__(self) -> str:
        from drypoint.ir.printer import print_graph

        return print_graph(self)


class _Cursor(threading.local):
    graph: Graph
    location: Location | None = None


cursor = _Cursor()  # where this thread's new nodes go, and the source line that they get


@contextmanager
def building(graph: Graph) -> Iterator[Graph]:
    outer = dict(vars(cursor))
    cursor.graph = graph
    try:
        yield graph
    finally:
        vars(cursor).clear()
        vars(cursor).update(outer)


def add_node(op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Node:
    node = Node(op, inputs, attrs, cursor.location)
    cursor.graph.nodes.append(node)
    return node


class Op:
    """An operation, defined by its type rule. Calling it adds a node: values by position, attributes by keyword."""

    def __init__(self, name: str, rule: Callable[..., Any], ordered: Callable[[dict[str, Any]], bool]) -> None:
        self.name, self.rule, self.ordered = name, rule, ordered
        OPS[name] = self

    def infer(self, inputs: Sequence[Value], attrs: dict[str, Any]) -> Sequence[TensorType]:
        try:
            types = self.rule(*[value.type for value in inputs], **attrs)
        except SizeMismatch:
            raise
        except (IRError, TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
            raise IRError(f"{self.name} of {[value.type for value in inputs]}: {error}") from None
        return (types,) if isinstance(types, TensorType) else types

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        """The node's result, or a tuple if its rule gives a list of types."""
        outputs = add_node(self, inputs, attrs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, Op] = {}


def never(attrs: dict[str, Any]) -> bool:
    return False


def op(rule: Callable[..., Any]) -> Op:
    """Declare a pure op. `rule` maps the types of its inputs, and its attributes, to the types of its results."""
    return Op(rule.__name__.rstrip("_"), rule, never)


def ordered_op(when: Callable[[dict[str, Any]], bool]) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op whose nodes are never dropped, merged or moved if `when(attributes)`."""
    return lambda rule: Op(rule.__name__, rule, when)


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def require_equal(a: Shape, b: Shape) -> None:
    require(len(a) == len(b), "ranks differ")
    for x, y in zip(a, b):
        if x != y:
            raise SizeMismatch(x, y)


def broadcast(*shapes: Shape) -> Shape:
    """Only a literal 1 broadcasts: a symbolic size must equal its partner."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise SizeMismatch(result[axis], size)
    return tuple(result)
