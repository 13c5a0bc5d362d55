"""Hold a run-time number to the range in which eager takes it, as in `clamp(max=n)` on a tensor of bytes.

Operators differ in the dtype that they convert a number to, and in whether they mind an overflow. So the operator
itself is asked, with numbers just past the end of each dtype in the call.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.recipes import on_blanks
from drypoint.host import internals
from drypoint.ir import control, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.lowering import support
from drypoint.pytrace.refusals import Unsupported

_NUMBER_TYPES = frozenset(["number", "Optional[number]", "float", "Optional[float]"])  # as schemas name them
_WORK_GROWS = ("arange", "special_")  # operators whose time or memory grows with the number, and which are not asked


class _Limits(NamedTuple):
    """The numbers that an operator takes. Float limits are a float dtype's, which also holds infinity and NaN."""

    low: float
    high: float

    @property
    def allows_infinity(self) -> bool:
        return isinstance(self.high, float)

    def allow(self, number: float) -> bool:
        return self.low <= number <= self.high or (self.allows_infinity and not math.isfinite(number))


_NONE = _Limits(-math.inf, math.inf)
_found: dict[Any, _Limits] = {}


def require_in_range(call: OperatorCall) -> None:
    """Make the recording apply only where eager does not reject a run-time number of `call` as too large."""
    arguments: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    given = [(place, x) for place, x in arguments if node_of(x)]
    lowered = support(call.study.name).lowering or support(call.study.own_name).random
    if not given or not lowered or call.study.name.startswith(_WORK_GROWS):
        return
    parameters = internals.schema(call.op).arguments
    types = {x.name if x.kwarg_only else place: str(x.type) for place, x in enumerate(parameters)}
    for place, number in given:
        if types[place] in _NUMBER_TYPES and (limits := _limits(call, place, number.node.kind)) != _NONE:
            _hold(call, number, limits)


def _limits(call: OperatorCall, place: int | str, kind: type) -> _Limits:
    operands = tuple((seen.dtype, bool(seen.shape)) for seen in call.views)
    chosen = call.kwargs.get("dtype") or torch.get_default_dtype()
    key = call.op, place, kind, operands, chosen, call.tracer.blank_device
    if key not in _found:
        dtypes = {torch.int64, torch.float32, chosen, *(dtype for dtype, _ in operands)} - {torch.bool, torch.float64}
        ranges = [torch.finfo(x) if x.is_floating_point else torch.iinfo(x) for x in dtypes if not x.is_complex]
        lows = {end for each in ranges for end in (each.min, min(each.min, -each.max))}  # a byte takes -255 as 1
        low = _first_limit(call, place, kind, sorted(lows, reverse=True))
        high = _first_limit(call, place, kind, sorted(each.max for each in ranges))
        _found[key] = _Limits(-math.inf if low is None else low, math.inf if high is None else high)
    return _found[key]


def _first_limit(call: OperatorCall, place: int | str, kind: type, ends: Iterable[float]) -> float | None:
    """The first of `ends` beyond which the operator raises."""
    for end in ends:
        beyond = kind(end + end / 1024 + (1 if end > 0 else -1))
        if kind is int and abs(beyond) >= 2**63:
            break
        if (error := _error(call, place, beyond)) and error != _error(call, place, kind(1)):
            return end
    return None


def _error(call: OperatorCall, place: int | str, number: float) -> str:
    """What the operator raises with `number` as the argument at `place`, or an empty string."""
    trial, arguments = copy.copy(call), call.arguments
    positional = tuple(number if at == place else x for at, x in enumerate(arguments.positional))
    named = tuple((name, number if name == place else x) for name, x in arguments.named)
    trial.arguments = arguments._replace(positional=positional, named=named)
    try:
        on_blanks(trial, call.tracer.symbols.value, 0)
    except Exception as error:
        return repr(error)
    return ""


def _hold(call: OperatorCall, number: Any, limits: _Limits) -> None:
    t, size = call.tracer, number.node.size
    if size is not None and all(limits.low <= end <= limits.high for end in sizes.bounds(size)):
        return
    if not t.exports and (source := t.numbers.source(number)) is not None:
        if not limits.allow(t.numbers.number(number)):
            raise Unsupported(f"a changing number that is out of range for {call.op}")
        if (source, limits) not in t.numbers.limited:
            t.numbers.limited.add((source, limits))
            test = "{1} <= {0} <= {2} or not {3}({0})" if limits.allows_infinity else "{1} <= {0} <= {2}"
            t.guard(test, source, *limits, math.isfinite, label="{1} <= {0} <= {2}")
        return
    value = t.numbers.value(number, DType.f64)
    fits = (value >= limits.low) & (value <= limits.high)
    if limits.allows_infinity:
        fits = fits | ~(pw.absolute(value) < math.inf)
    control.check(fits, error=True, message="a value overflows the tensor's dtype")
