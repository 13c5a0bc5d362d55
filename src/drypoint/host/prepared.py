"""Run a `call` node on torch's kernel or on a custom operator, and hold its results to what the node declares."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from drypoint.host import calls, internals, journal, opaque
from drypoint.host.calls import BELOW_AUTOGRAD, GRAD, INFERENCE, NUMBERS, Diverged, laid_out, shown_name
from drypoint.host.draws import drawing_apart, drawing_from
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.journal import Outcome
from drypoint.host.nested import tensors_in
from drypoint.ir import sizes
from drypoint.ir.calls import Call, bind_shape
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import TensorType

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")  # all that may differ in what torch's own kernels give
_KIND = operator.attrgetter("is_cpu", "layout", "requires_grad")
_MODES: dict[str, Any] = {
    INFERENCE: torch.inference_mode,
    GRAD: torch.enable_grad,
    BELOW_AUTOGRAD: internals.below_autograd,
}


class PreparedCall:
    """A `call` node at one set of sizes, with all worked out that does not depend on its operands.

    `values` has the symbols that are known before it. Threads may share it.
    """

    def __init__(self, attrs: Mapping[str, Any], values: Mapping[str, int]) -> None:
        self.call = call = Call.stored(attrs)
        self.is_custom, self._values = call.is_custom, dict(values)
        arguments, count = call.arguments, len(call.strides) - len(call.results)
        self._strides = [tuple(map(self._size, strides)) for strides in call.strides[:count]]
        self._words = arguments.scalars.split() if self.is_custom else []
        self._has_modes = bool({*self._words} - {calls.MEASURED} or arguments.seeded)
        self._find = operator.attrgetter(call.target)  # at each run: an operator may be defined again
        is_defined = self.is_custom and calls.is_operator(call.target)
        self._has_definition = is_defined and internals.definition_of(self._find(torch.ops)) is not None
        self._conversions: dict[int, Callable[[Any], Any]] = {
            **dict.fromkeys(arguments.tagged("number"), operator.methodcaller("item")),
            **dict.fromkeys(arguments.tagged("object"), opaque.content),
        }
        # Most calls pass each operand by itself. Their other arguments are made once, with gaps for the operands.
        self._gaps = [
            (place, argument[1])
            for place, argument in enumerate(arguments.positional)
            if type(argument) is tuple and argument[0] in ("tensor", "number", "object")
        ]
        self._template = None
        if len(self._gaps) == sum(len(arguments.tagged(tag)) for tag in ("tensor", "number", "object", "value")):
            self._template = calls.revive(arguments, [None] * count, self._size)
        self._plain_results = None  # their dtypes and shapes, if the operator gives tensors of known sizes and no more
        is_known = all(symbol.name in values for symbol in sizes.symbols(tuple(shape for _, shape in call.results)))
        if is_known and not (arguments.written or arguments.seeded or (arguments.scalars and not self.is_custom)):
            if all(dtype is not DType.obj for dtype, _ in call.results):
                self._plain_results = [
                    (TO_TORCH[dtype], tuple(map(self._size, shape))) for dtype, shape in call.results
                ]
        # One of torch's own operators that needs no more than its operands, in their order, and then constants.
        self._kernel, self._constants = None, list[Any]()
        if call.is_aten and self._plain_results is not None and self._template and not self._conversions:
            if self._gaps == [(number, number) for number in range(count)]:
                args, kwargs = self._template
                kernel = internals.bound_in_cpp(self._find(torch.ops))
                self._kernel, self._constants = functools.partial(kernel, **kwargs) if kwargs else kernel, args[count:]

    def _size(self, size: sizes.Size) -> int:
        return sizes.value_at(size, self._values)

    def lay_out(self, operands: Sequence[Any]) -> list[Any]:
        """`operands` as `run` takes them: with the recorded strides, and copied if the operator writes to them."""
        written = self.call.arguments.written
        return [
            laid_out(x, strides, copy=number in written) if isinstance(x, torch.Tensor) else x
            for number, (x, strides) in enumerate(zip(operands, self._strides))
        ]

    def run(self, operands: Sequence[Any], values: dict[str, int]) -> list[torch.Tensor]:
        """The node's results. New symbols in their sizes are added to `values`."""
        if self._kernel and not (internals.is_any_autocast_on() or (self.call.no_grad and torch.is_grad_enabled())):
            outcome, result = None, calls.warning_in_python(self._kernel, *operands, *self._constants)
        elif self.call.target == calls.FLUSH:
            opaque.content(operands[0])(list(operands[1:]))
            return []
        else:
            outcome = self.perform(operands)
            result = outcome.result
        results = [*result] if type(result) is tuple else [] if result is None else [result]
        try:
            if [*map(_plain_type if outcome else _DTYPE_AND_SHAPE, results)] == self._plain_results:
                return results
        except AttributeError:  # one is a list, or absent
            pass
        return self._checked(outcome or Outcome(self.call.target, result), operands, values)

    def perform(self, operands: Sequence[Any]) -> Outcome:
        """Run the operator. A custom one runs only once in a compiled call, and may keep its operands."""
        if not self.is_custom or (log := journal.current()) is None:
            return self._outcome(operands)
        outcome = log.next(self.call.target, self._outcome, operands)
        if outcome.state is not None and not self.call.arguments.seeded:
            calls.resume_drawing(outcome)
        return outcome

    def _outcome(self, operands: Sequence[Any]) -> Outcome:
        call, given, state = self.call, operands, None
        try:
            op = self._find(torch.ops)
        except AttributeError:
            name = shown_name(call.target)
            raise RuntimeError(f"the program calls the custom operator {name}: import what defines it first") from None
        if self._conversions:
            given = [self._conversions[at](x) if at in self._conversions else x for at, x in enumerate(operands)]
        if self._template:
            args, kwargs = self._template[0].copy(), self._template[1]
            for place, number in self._gaps:
                args[place] = given[number]
        else:
            args, kwargs = calls.revive(call.arguments, given, self._size)
        if self._has_modes or internals.is_any_autocast_on() or (call.no_grad and torch.is_grad_enabled()):
            result, state = self._under_modes(op, args, kwargs, operands)
        elif not self.is_custom:
            result = calls.warning_in_python(op, *args, **kwargs)
        elif self._has_definition and not any(map(_REQUIRES_GRAD, operands)):
            with internals.below_autograd():  # which is all that its autograd kernel would do, in Python
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        written = call.arguments.written
        return Outcome(call.target, result, tuple([operands[number] for number in written]) if written else (), state)

    def _under_modes(
        self, op: Any, args: list[Any], kwargs: dict[str, Any], operands: Sequence[Any]
    ) -> tuple[Any, Any]:
        """What `op` gives in the modes that it was recorded in, and its generator's new state if it has one."""
        states: list[torch.Tensor] = []
        with contextlib.ExitStack() as stack:
            if self.call.arguments.seeded and self.is_custom:
                states = stack.enter_context(drawing_from(operands[-1]))
            elif self.call.arguments.seeded:
                op, states = stack.enter_context(drawing_apart(op, operands[-1]))
            dtype = next((calls.AUTOCASTS[word] for word in self._words if word in calls.AUTOCASTS), None)
            if not self.is_custom:
                stack.enter_context(internals.without_autocast())
            elif dtype or torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cpu", dtype, enabled=bool(dtype)))
            for word in _MODES.keys() & self._words:
                stack.enter_context(_MODES[word]())
            if self.call.no_grad:
                stack.enter_context(torch.no_grad())
            result = op(*args, **kwargs) if self.is_custom else calls.warning_in_python(op, *args, **kwargs)
        return result, states[0] if states else None

    def _checked(self, outcome: Outcome, operands: Sequence[Any], values: dict[str, int]) -> list[torch.Tensor]:
        """The results in `outcome`. One that is not as declared is the fault of a custom operator that declared it."""
        call, written = self.call, outcome.written
        new = calls.parts_of(outcome.result if self.is_custom else tensors_in(outcome.result), written)
        if call.no_grad and not self.is_custom:  # a view made without gradients would still lead to its base
            new = [x.detach() if x.requires_grad else x for x in new]
        parts = [*written, *new]
        if call.arguments.seeded:
            parts.append(operands[-1] if outcome.state is None else outcome.state)
        if len(parts) != len(call.results):
            problem = f"gave {len(new)} results, but declares {len(new) + len(call.results) - len(parts)}"
        elif not self.is_custom and calls.scalars(outcome.result) != call.arguments.scalars:
            problem = "gave another result than it did when it was recorded"
        else:
            results = [*map(_as_tensor, parts, call.results)]
            problems = map(functools.partial(self._mismatch, values), parts, results, call.results)
            if not (problem := next(filter(None, problems), "")):
                return results
        if not self.is_custom:
            raise Diverged(f"{call.target} {problem}")
        if calls.MEASURED in self._words:
            raise Diverged(f"{shown_name(call.target)} gave another result than it did when it was recorded")
        outcome.error = RuntimeError(f"the custom operator {shown_name(call.target)} {problem}")
        raise outcome.error

    def _mismatch(self, values: dict[str, int], part: Any, result: Any, declared: TensorType) -> str:
        """How `result`, which was made from `part`, differs from what is declared, or nothing."""
        if declared.dtype is DType.obj:
            return ""
        if self.is_custom and not (torch.is_tensor(result) and result.is_cpu and result.layout is torch.strided):
            kind = f"{part.layout} tensor on {part.device}" if isinstance(part, torch.Tensor) else type(part).__name__
            return f"gave a {kind}, but declares {declared}"
        dtype, shape = TO_TORCH[declared.dtype], bind_shape(declared.shape, result.shape, values)
        if result.dtype is dtype and tuple(result.shape) == shape:
            return ""
        return f"gave {result.dtype} of shape {list(result.shape)}, but declares {dtype} of shape {list(shape)}"


def _plain_type(x: Any) -> tuple[torch.dtype, torch.Size] | None:
    return _DTYPE_AND_SHAPE(x) if type(x) is torch.Tensor and _KIND(x) == (True, torch.strided, False) else None


def _as_tensor(part: Any, declared: TensorType) -> Any:
    if declared.dtype is DType.obj:
        made = opaque.handle(part)
        if log := journal.current():
            log.kept.append(made)
        return made
    if type(part) in NUMBERS:
        return torch.scalar_tensor(part, dtype=NUMBERS[type(part)], device="cpu")
    return part
