"""One call of an operator on recorded tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import Numbers, node_of
from drypoint.capture.symbolic.symbols import Symbols
from drypoint.capture.tensors.memory import TracedTensor, View
from drypoint.capture.tensors.probes import Probe
from drypoint.capture.tensors.seen_sizes import SeenSizes
from drypoint.host.calls import describe
from drypoint.host.nested import tensors_in
from drypoint.host.schemas import study
from drypoint.ir import sizes
from drypoint.ir.arguments import Arguments
from drypoint.ir.graph import Value
from drypoint.lowering.registry import support
from drypoint.pytrace.refusals import Unsupported

# Operators that write to these arguments in training (their sixth argument), though their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), (3, 4))


class CallPolicy(Protocol):
    """What `Policy` decides about one call."""

    keeps_lowerings: bool

    def is_fixed_at_load(self, value: Value) -> bool: ...

    def probe_on_data(self, call: OperatorCall) -> Probe: ...


class CallTracer(Protocol):
    """A recording, as far as describing, probing and lowering one call need it. `TensorTracer` has the details."""

    exports: bool
    symbols: Symbols
    numbers: Numbers
    history: SeenSizes
    blank_device: torch.device | None
    certain: Exception | None

    @property
    def policy(self) -> CallPolicy: ...

    def call(self, function: Any, /, *args: Any) -> Any: ...

    def guard(self, template: str, *operands: Any, label: str = "") -> None: ...

    def stray(self, real: torch.Tensor) -> TracedTensor: ...

    def foreign_operand(self, call: OperatorCall, value: Any) -> Any: ...

    def hides_gradients(self) -> bool: ...

    def require_device(self, device: torch.device) -> None: ...

    def shown_device(self, device: torch.device) -> torch.device: ...

    def probe_again(self, call: OperatorCall, on_blanks: Callable[..., Probe]) -> Probe: ...


class OperatorCall:
    """One call of an operator, as the recorder meets it.

    `operands` are its distinct tensors and run-time numbers, `values` what they hold, and `written` those it changes.
    """

    def __init__(self, tracer: CallTracer, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.tracer, self.op, self.study, self.args, self.kwargs = tracer, op, study(op), args, kwargs
        if op.namespace != "aten" and support(self.study.name).sized_by_data:  # only torch's own are tagged as such
            self.study = self.study._replace(reads_data=True)
        self.operands: list[Any] = []
        self.values: list[Value] = []
        self.views: list[View] = []
        self.generator: torch.Generator | None = None
        self._places: dict[int, tuple[str, int]] = {}
        self._as_size = False
        positional = tuple([self._describe(at, value) for at, value in enumerate(args)])
        named = tuple([(name, self._describe(name, value)) for name, value in kwargs.items()])
        self.written: list[TracedTensor] = self._written()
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
            state = (value if type(value) is TracedTensor else self.tracer.stray(value)).state
            return self.add_operand("tensor", value, state.read(), state.view._replace(offset=0))
        if type(value) is torch.SymBool:
            return bool(value)
        if (node := node_of(value)) is None:
            return self.tracer.foreign_operand(self, value)
        if node.size is not None or (self._as_size and node.kind is int):
            return numbers.size(node)
        dtype = torch.float64 if node.kind is float else torch.int64
        return self.add_operand("number", value, numbers.value(value), View(dtype, (), (), 0, torch.device("cpu")))

    def add_operand(self, tag: str, operand: Any, value: Value, view: View) -> tuple[str, int]:
        self._places[id(operand)] = place = (tag, len(self.operands))
        self.operands.append(operand)
        self.values.append(value)
        self.views.append(view)
        return place

    def _written(self) -> list[TracedTensor]:
        args, places = self.args, self.study.written
        if self.study.name in _UNDECLARED_WRITES and args[5]:
            places += _UNDECLARED_WRITES[self.study.name]
        if not places:
            return []
        given: dict[Any, Any] = dict([*enumerate(args), *self.kwargs.items()])
        written = tensors_in([given.get(at) for at in places])
        if any(type(x) is not TracedTensor for x in written) or len(set(map(id, written))) < len(written):
            raise Unsupported(f"{self.op} writing twice to one tensor, or to one of torch's own,")
        return written

    def require_no_overlap(self) -> None:
        """Where an operator writes to memory that it also reads elsewhere, its result depends on its loop order."""
        size = self.tracer.symbols.value
        for target in self.written:
            for other in self.operands:
                if other is not target and type(other) is TracedTensor and other.state.storage is target.state.storage:
                    one, two = target.state.view, other.state.view
                    if one.dtype.is_complex and not two.dtype.is_complex and self.study.name != "copy":
                        continue  # eager first makes a complex copy of it
                    if (one != two or any(other is x for x in self.written)) and _intersect(one, two, size):
                        raise Unsupported(f"{self.op} on tensors that partly overlap", Category.ALIASING)

    @property
    def symbols(self) -> list[sizes.Symbol]:
        return list(dict.fromkeys(sizes.symbols((*(seen[1:4] for seen in self.views), self.arguments))))


class _Elements:
    """The addresses of a view's elements, for NumPy to reason about. Nothing is there."""

    def __init__(self, seen: View, size: Callable[[sizes.Size], int]) -> None:
        self.__array_interface__ = {
            "data": (1 + size(seen.offset) * seen.dtype.itemsize, True),
            "shape": tuple(map(size, seen.shape)),
            "strides": tuple(size(step) * seen.dtype.itemsize for step in seen.strides),
            "typestr": f"|V{seen.dtype.itemsize}",
            "version": 3,
        }


def _intersect(one: View, two: View, size: Callable[[sizes.Size], int]) -> bool:
    effort: Any = 10_000  # beyond it, the answer is yes
    return np.may_share_memory(np.asarray(_Elements(one, size)), np.asarray(_Elements(two, size)), max_work=effort)
