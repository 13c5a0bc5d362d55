"""One call of an operator on recorded tensors, and what can be read off the operator's schema."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from drypoint.capture import torch_internals
from drypoint.capture.numbers import node_of
from drypoint.capture.tensors import Recorded, Unsupported, Window
from drypoint.capture.torch_calls import describe, tensors_in
from drypoint.ir import sizes
from drypoint.ir.control import Arguments
from drypoint.ir.graph import Value

if TYPE_CHECKING:
    from drypoint.capture.torch_tracer import TorchTracer

# Operators that write to these arguments in training (their sixth argument), though their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), (3, 4))


class Operator(NamedTuple):
    own_name: str
    name: str  # of the functional form
    written: tuple[int | str, ...]  # positions, or names of keyword arguments
    takes_sizes: frozenset[int | str]
    is_view: bool
    reshapes: bool  # changes a tensor's sizes or strides in place
    reads_data: bool  # the sizes of its results, or a Python value that it gives, depend on data
    is_random: bool


@functools.cache
def study(op: Any) -> Operator:
    schema = torch_internals.schema(op)
    name = own_name = schema.name.partition("::")[2]
    places = {arg.name if arg.kwarg_only else at: arg for at, arg in enumerate(schema.arguments)}
    written = tuple(at for at, arg in places.items() if arg.alias_info and arg.alias_info.is_write)
    if 0 in written:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return Operator(
        own_name,
        name,
        written,
        takes_sizes=frozenset(at for at, arg in places.items() if "int" in str(arg.type)),
        is_view=not written and (name == "_unsafe_view" or any(result.alias_info for result in schema.returns)),
        reshapes=torch.Tag.inplace_view in op.tags or name in ("resize", "resize_as", "set"),
        reads_data=name != "index"
        and bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


def changed_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator's schema says it writes to."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    return [given.get(at) for at in study(op).written]


class Call:
    """`operands`: its distinct tensors and run-time numbers. `values`: what they hold. `written`: those it changes."""

    def __init__(self, tracer: TorchTracer, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.tracer, self.op, self.study, self.args, self.kwargs = tracer, op, study(op), args, kwargs
        self.operands: list[Any] = []
        self.values: list[Value] = []
        self.windows: list[Window] = []
        self.generator: torch.Generator | None = None
        self._places: dict[int, tuple[str, int]] = {}
        self._as_size = False
        positional = tuple([self._describe(at, value) for at, value in enumerate(args)])
        named = tuple([(name, self._describe(name, value)) for name, value in kwargs.items()])
        self.written: list[Recorded] = self._written()
        self.arguments = Arguments(positional, named, tuple([self._places[id(x)][1] for x in self.written]))

    def _describe(self, at: int | str, value: Any) -> Any:
        if type(value) is torch.Generator:
            self.generator, value = value, None
        self._as_size = at in self.study.takes_sizes
        return describe(value, self._operand)

    def _operand(self, value: Any) -> Any:
        if id(value) in self._places:
            return self._places[id(value)]
        numbers = self.tracer.numbers
        if isinstance(value, torch.Tensor):
            held = (value if type(value) is Recorded else self.tracer.stray(value)).held
            return self.add_operand("tensor", value, held.read(), held.window._replace(offset=0))
        if type(value) is torch.SymBool:
            return bool(value)
        if (node := node_of(value)) is None:
            return self.tracer.foreign_operand(self, value)
        if node.size is not None or (self._as_size and node.kind is int):
            return numbers.size(node)
        dtype = torch.float64 if node.kind is float else torch.int64
        return self.add_operand("number", value, numbers.value(value), Window(dtype, (), (), 0, torch.device("cpu")))

    def add_operand(self, tag: str, operand: Any, value: Value, window: Window) -> tuple[str, int]:
        self._places[id(operand)] = place = (tag, len(self.operands))
        self.operands.append(operand)
        self.values.append(value)
        self.windows.append(window)
        return place

    def _written(self) -> list[Recorded]:
        args, places = self.args, self.study.written
        if self.study.name in _UNDECLARED_WRITES and args[5]:
            places += _UNDECLARED_WRITES[self.study.name]
        if not places:
            return []
        given: dict[Any, Any] = dict([*enumerate(args), *self.kwargs.items()])
        written = tensors_in([given.get(at) for at in places])
        if any(type(x) is not Recorded for x in written) or len(set(map(id, written))) < len(written):
            raise Unsupported(f"{self.op} writing twice to one tensor, or to one of torch's own,")
        return written

    def require_no_overlap(self) -> None:
        """Where an operator writes to memory that it also reads elsewhere, its result depends on its loop order."""
        size = self.tracer.symbols.value
        for target in self.written:
            for other in self.operands:
                if other is not target and type(other) is Recorded and other.held.cell is target.held.cell:
                    one, two = target.held.window, other.held.window
                    if (one != two or any(other is x for x in self.written)) and _intersect(one, two, size):
                        raise Unsupported(f"{self.op} on tensors that partly overlap")

    @property
    def symbols(self) -> list[sizes.Symbol]:
        return list(dict.fromkeys(sizes.symbols((*(seen[1:4] for seen in self.windows), self.arguments))))


class _Elements:
    """The addresses of a window's elements, for NumPy to reason about. Nothing is there."""

    def __init__(self, seen: Window, size: Callable[[sizes.Size], int]) -> None:
        self.__array_interface__ = {
            "data": (1 + size(seen.offset), True),
            "shape": tuple(map(size, seen.shape)),
            "strides": tuple(map(size, seen.strides)),
            "typestr": "|u1",
            "version": 3,
        }


def _intersect(one: Window, two: Window, size: Callable[[sizes.Size], int]) -> bool:
    effort: Any = 10_000  # beyond it, the answer is yes
    return np.may_share_memory(np.asarray(_Elements(one, size)), np.asarray(_Elements(two, size)), max_work=effort)
