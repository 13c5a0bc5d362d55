"""Sizes that a model works out from integers in its buffers, as audio codecs do from their strides and kernel sizes.

Each would be a size that depends on data, of which nothing is known. So the buffers are taken to keep their values, and
floats to be exact. That gives a formula in the inputs' sizes, and a check compares it with what the tensor holds.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from drypoint.capture.symbolic.sizes_in_tensors import ARITHMETIC, cannot_wrap, follow_scalar
from drypoint.capture.tensors.inputs import Input
from drypoint.host import internals
from drypoint.ir import ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value, scalar
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import expect

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer

_IN_USE = "sizes follow from buffers"  # a note for the next attempts
_MISSED = "a size follows from integer buffers, which have changed since the recording, or is too large for its floats"
_WIDE = (DType.bool, DType.i32, DType.i64, DType.f32, DType.f64)
_TESTS = {getattr(pw, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class _Ratio(NamedTuple):
    top: Size
    bottom: int = 1


class _Comparison(NamedTuple):
    function: Any
    left: Size
    right: Size


@dataclass
class _Way:
    """How a number was worked out."""

    buffers: set[Input] = field(default_factory=set)
    divides: bool = False


def _computed(op: Any, dtype: DType, operands: list[_Ratio]) -> _Ratio | _Comparison | None:
    """What `op` would give if floats were not rounded, unless rounding could show for numbers under some millions."""
    (a, m), (b, n) = operands[0], operands[-1]
    if dtype not in _WIDE or (len(operands) > 1 and m > 1 and n > 1):
        return None
    if op in _TESTS:
        return _Comparison(_TESTS[op], a * n, b * m)
    if op is pw.trunc or (op is ops.cast and dtype.kind != "f"):
        return _Ratio(a // m) if dtype is not DType.bool and (m == 1 or sizes.at_most(0, a)) else None
    if op in (pw.floor, pw.ceil):
        return _Ratio(a // m if op is pw.floor else sizes.ceil_div(a, m))
    if op is pw.div:
        return _Ratio(a, m * b) if isinstance(b, int) and b > 0 and n == 1 else None
    if op in (pw.add, pw.sub):
        return _Ratio(a * n + (b if op is pw.add else -b) * m, m * n)
    if op in ARITHMETIC and (len(operands) == 1 or m == n == 1):
        top = ARITHMETIC[op](*(x.top for x in operands))
        return None if top is None else _Ratio(top, m)
    return None


class IntegerBuffers:
    """A buffer that Python reads by itself stays data. Guessing begins at a quotient that follows from several."""

    def __init__(self, tracer: TensorTracer) -> None:
        self.tracer = tracer
        self._tables: dict[int, dict[str, Any]] = {}  # by the id of a buffer, its module's table of buffers
        self._used: set[Input] = set()

    def meet(self, module: torch.nn.Module) -> None:
        table = internals.module_buffers(module)
        self._tables.update(dict.fromkeys(map(id, table.values()), table))

    def number_in(self, value: Value) -> Any:
        """The integer, the stand-in or the bool that `value` should hold, or None if it follows from anything else."""
        t, way = self.tracer, _Way()
        if not self._tables or value.dtype not in (DType.i64, DType.bool) or _MISSED in t.history.quirks:
            return None
        found = follow_scalar(value, lambda value, operands: self._guess(value, operands, way))
        if found is None or not way.buffers:
            return None
        if _IN_USE not in t.notes:
            return self._start_again(_IN_USE) if len(way.buffers) > 1 and way.divides else None
        self._used |= way.buffers
        t.final_checks[IntegerBuffers] = self._require_unchanged
        if isinstance(found, _Comparison):
            answer = t.policy.compute(found.function, t.numbers.of_size(found.left), t.numbers.of_size(found.right))
            expect(value if answer else ~value, _MISSED)
            return answer
        expect(pw.eq(value, scalar(found.top, DType.i64)), _MISSED)
        return t.numbers.of_size(found.top)

    def _guess(self, value: Value, operands: list[Any], way: _Way) -> _Ratio | _Comparison | None:
        if (node := value.node) is None:
            port = self.tracer.inputs.ports.get(value)
            if port is None or value.dtype is not DType.i64 or not self._is_steady(port):
                return None
            way.buffers.add(port)
            found: Any = _Ratio(self.tracer.really(port.real.item))
        elif node.op is ops.full:
            number = node.attrs["value"]
            number = int(number) if type(number) is float and number.is_integer() else number
            found = _Ratio(number) if type(number) in (int, sizes.Sym) else None
        elif operands and all(type(x) is _Ratio for x in operands):
            way.divides |= node.op in (pw.div, pw.floor_divide, pw.quotient)
            found = _computed(node.op, value.dtype, operands)
        else:
            return None
        return None if type(found) is _Ratio and not all(map(cannot_wrap, found)) else found

    def _is_steady(self, port: Input) -> bool:
        """Whether it is a buffer that the call neither writes to nor replaces."""
        t, key = self.tracer, id(port.real)
        if key not in self._tables or (_IN_USE, key) in t.notes or port.real.is_meta:
            return False
        is_in_place = any(buffer is port.real for buffer in t.now(self._tables[key]).values())
        return is_in_place and port.storage is not None and port.storage.value is port.value

    def _require_unchanged(self) -> None:
        if changed := [port for port in self._used if not self._is_steady(port)]:
            self._start_again(*((_IN_USE, id(port.real)) for port in changed))

    def _start_again(self, *notes: Any) -> NoReturn:
        self.tracer.notes.update(notes)
        self.tracer.policy.forget_late_symbols()
        self.tracer.policy.start_again_knowing(notes[0])
