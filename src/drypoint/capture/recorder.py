"""Turn each operator that a call dispatches into nodes of a graph, while it runs on real tensors."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drypoint.capture import torch_internals
from drypoint.capture.dtypes import FROM_TORCH
from drypoint.capture.lowering import LOWERINGS, NotNative, Updates
from drypoint.capture.memory import Memory, Unsupported, window
from drypoint.capture.python.state import user_frame
from drypoint.capture.python.tracer import Tracer
from drypoint.capture.torch_calls import describe, flatten, new_tensors, scalars, tensors_in
from drypoint.ir import control, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import COMPUTED
from drypoint.ir.graph import IRError, Location, Value, add_node, cursor

# Operators that write to these arguments in training (their sixth argument), though their schemas do not say so.
_UNDECLARED_WRITES = {"native_batch_norm": (3, 4)}
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_DATA_BLIND = ("detach", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", *_ALLOCATIONS)


class _Operator(NamedTuple):
    name: str  # of the functional form
    written: tuple[int | str, ...]  # positions, or names of keyword arguments
    is_view: bool
    reshapes: bool  # changes a tensor's sizes or strides in place


@functools.cache
def _study(op: Any) -> _Operator:
    schema = torch_internals.schema(op)
    name = schema.name.partition("::")[2]
    written = tuple(
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    if 0 in written:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    is_view = not written and (name == "_unsafe_view" or any(result.alias_info for result in schema.returns))
    return _Operator(
        name, written, is_view, torch.Tag.inplace_view in op.tags or name in ("resize", "resize_as", "set")
    )


class Recorder(torch_internals.DispatchMode):
    """Nodes go to the graph that is being built. Whatever happens here, the operator runs once, as in eager."""

    def __init__(self, tracer: Tracer, memory: Memory) -> None:
        super().__init__()
        self.tracer, self.memory = tracer, memory
        self.listening = True
        self._decomposing: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.listening or self.tracer.refusal:
            return op(*args, **(kwargs or {}))
        return self.tracer.unwatched(self._dispatch, op, args, kwargs or {})

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        """`step(*args)`, or None if that shows that the call cannot be replayed."""
        try:
            return None if self.tracer.refusal else step(*args)
        except (Unsupported, IRError) as error:
            if self._decomposing:
                raise NotNative from None
            self.tracer.refuse(str(error))
            return None

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if kernel := torch_internals.composite_kernel(op):
            return self._listen(kernel, args, kwargs)
        if not self._decomposing:
            frame = user_frame(self.tracer.library)
            cursor.location = frame and Location(frame.f_code.co_filename, frame.f_lineno)
        before = self.attempt(self._read_operands, op, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except BaseException:
            if not self._decomposing:
                self.tracer.refuse(f"an exception from {op}")
            raise
        self.attempt(self._record, op, args, kwargs, before, result)
        return result

    def _listen(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        torch_internals.push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            torch_internals.pop_mode()

    def _read_operands(self, op: Any, args: Any, kwargs: dict[str, Any]) -> dict[int, Any]:
        """Each tensor's value and window before the operator runs, by id."""
        study, operands = _study(op), tensors_in([*args, *kwargs.values()])
        if op.namespace != "aten":
            raise Unsupported(f"the custom operator {op}")
        if study.name not in _DATA_BLIND and torch.is_grad_enabled() and any(x.requires_grad for x in operands):
            raise Unsupported("computing with a tensor that requires gradients, outside torch.no_grad(),")
        if study.name in ("lift_fresh", "lift_fresh_copy") and not self.memory.has(args[0]):
            self.memory.add(args[0], self._constant(args[0]))
        if not (study.is_view or study.written or study.name in _DATA_BLIND):
            if any(self.memory.cell(x).blank and x.numel() for x in operands):
                raise Unsupported("reading a tensor that no operator has written")
        return {id(x): (self.memory.read(x), window(x)) for x in operands}

    def _constant(self, tensor: torch.Tensor) -> Value:
        dtype, shape = window(tensor).type
        if not tensor.is_contiguous():
            raise Unsupported("a tensor made from a foreign array")
        if tensor.numel() == 1 and dtype in COMPUTED:
            return ops.full(value=tensor.item(), shape=shape, dtype=dtype)
        return ops.constant(data=ctypes.string_at(tensor.data_ptr(), tensor.nbytes), shape=shape, dtype=dtype)

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any], before: dict[int, Any], result: Any) -> None:
        study = _study(op)
        places = study.written + (
            _UNDECLARED_WRITES[study.name] if study.name in _UNDECLARED_WRITES and args[5] else ()
        )
        written = tensors_in([args[at] if isinstance(at, int) and at < len(args) else kwargs.get(at) for at in places])  # type: ignore[arg-type]
        resized = [x for x in written if window(x) != before[id(x)][1]]
        if study.reshapes or resized:
            self._reshape_in_place(op, written if study.reshapes else resized, before)
            if study.reshapes:
                return
        if study.name == "_local_scalar_dense" and before[id(args[0])][0].dtype in COMPUTED:
            return self.expect(args[0], before[id(args[0])][0], result)
        given = {name: value for name, value in kwargs.items() if name not in study.written}
        lowered = self._lower(study.name, args, given, before)
        if study.is_view:
            return self._record_view(op, args, kwargs, before, result, lowered)
        updates = lowered.values if isinstance(lowered, Updates) else []
        values = [*flatten(lowered.results if isinstance(lowered, Updates) else lowered)]
        fresh = new_tensors(result, tensors_in([*args, *kwargs.values()]))
        if study.written and not fresh and lowered is not None and len(values) == len(written):
            values = [
                v if v.dtype is (to := window(x).type.dtype) else ops.cast(v, dtype=to) for v, x in zip(values, written)
            ]
        values = [*updates, *values]
        if not _matches(values, written + fresh):
            values = (not written and self._decompose(op, args, kwargs, fresh)) or self._call(
                op, args, kwargs, before, written, fresh, result
            )
        for tensor, value in zip(written, values):
            self.memory.write(tensor, value)
        if len(set(map(torch_internals.storage_key, fresh))) < len(fresh) or len(written + fresh) < len(
            tensors_in(result)
        ):
            raise Unsupported(f"{op}, whose results share memory,")
        for tensor, value in zip(fresh, values[len(written) :]):
            self.memory.add(tensor, value).blank = study.name in _ALLOCATIONS

    def _reshape_in_place(self, op: Any, tensors: Sequence[torch.Tensor], before: dict[int, Any]) -> None:
        for tensor in tensors:
            if _study(op).name == "set" or tensor is (cell := self.memory.cell(tensor)).outside:
                raise Unsupported(f"{op} on a tensor from outside the call")
            if 0 in cell.base.shape and cell.outside is None:  # an empty `out=` tensor grows to fit
                dtype, shape = window(tensor).type
                self.memory.add(tensor, ops.full(value=0, shape=shape, dtype=dtype)).blank = True
            before[id(tensor)] = (self.memory.read(tensor), window(tensor))

    def _lower(self, name: str, args: Any, kwargs: dict[str, Any], before: dict[int, Any]) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [convert(part) for part in value]
            if isinstance(value, complex) or (isinstance(value, torch.dtype) and value not in FROM_TORCH):
                raise NotNative
            return before[id(value)][0] if isinstance(value, torch.Tensor) else FROM_TORCH.get(value, value)

        mark = len(cursor.graph.nodes)
        try:
            if name in LOWERINGS:
                return LOWERINGS[name](*convert(args), **{key: convert(value) for key, value in kwargs.items()})
        except (NotNative, IRError):
            self._abandon(mark)
        return None

    def _abandon(self, mark: int) -> None:
        """Take back the checks among the newest nodes. The others are pure, and go if nothing uses them."""
        cursor.graph.nodes[mark:] = [node for node in cursor.graph.nodes[mark:] if not node.ordered]

    def _record_view(self, op: Any, args: Any, kwargs: Any, before: dict[int, Any], result: Any, lowered: Any) -> None:
        views, values = tensors_in(result), [*flatten(lowered)]
        if not _matches(values, views):
            values = [None] * len(views)
            copying = getattr(
                getattr(torch.ops.aten, f"{_study(op).name}_copy", None), op.name().partition(".")[2] or "default", None
            )
            if copying and views and views[0].dtype is not args[0].dtype:
                values = self._call(copying, args, kwargs, before, [], views, result)
        for view, value in zip(views, values):
            if torch_internals.storage_key(view) != torch_internals.storage_key(args[0]):
                raise Unsupported(f"{op}, which did not give a view,")
            self.memory.alias(view, self.memory.cell(args[0]), value)

    def _decompose(self, op: Any, args: Any, kwargs: Any, results: list[torch.Tensor]) -> list[Value] | None:
        """Torch's own account of `op` in terms of other operators, if all of those are native."""
        rule = torch_internals.decomposition(op)
        if rule is None or op in self._decomposing or torch.Tag.nondeterministic_seeded in op.tags:
            return None
        mark = len(cursor.graph.nodes)
        self._decomposing.append(op)
        try:
            values = [self.memory.read(tensor) for tensor in tensors_in(self._listen(rule, args, kwargs))]
        except Exception:  # it is another implementation, with limits of its own
            values = []
        finally:
            self._decomposing.pop()
        if _matches(values, results):
            return values
        self._abandon(mark)
        return None

    def _call(
        self, op: Any, args: Any, kwargs: Any, before: Any, written: Any, fresh: list[torch.Tensor], result: Any
    ) -> list[Value]:
        if self._decomposing:
            raise NotNative
        operands: list[torch.Tensor] = []
        arguments = (describe(args, operands), tuple((name, describe(x, operands)) for name, x in kwargs.items()))
        numbers = tuple(describe(tensor, operands)[1] for tensor in written)
        if len({self.memory.cell(tensor) for tensor in written}) < len(written):
            raise Unsupported(f"{op} writing twice to one tensor's memory")
        windows = [before[id(tensor)][1] for tensor in operands] + [window(tensor) for tensor in written + fresh]
        attrs = {
            "target": str(op),
            "arguments": (*arguments, numbers, scalars(result)),
            "strides": tuple(seen.strides for seen in windows),
            "results": tuple(seen.type for seen in windows[len(operands) :]),
        }
        return list(add_node(control.call, [before[id(tensor)][0] for tensor in operands], attrs).outputs)

    def expect(self, tensor: torch.Tensor, value: Value, seen: Any) -> None:
        """Python has seen the contents of `tensor`, so the recording holds only while they are the same."""
        if self._decomposing:
            raise NotNative
        if isinstance(seen, bool | int | float):
            known, signed = value.literal(seen), isinstance(seen, float) and (seen == 0 or math.isnan(seen))
        else:
            known, signed = self._constant(tensor.contiguous()), value.dtype.kind == "f"
        same = pw.eq(value, known)
        if signed:
            same = (same & pw.eq(pw.signbit(value), pw.signbit(known))) | (pw.isnan(value) & pw.isnan(known))
        every = ops.reshape(ops.reduce(same, combine="minimum", axes=tuple(range(value.rank))), shape=())
        control.check(every, error=False, message="a tensor's value was used in Python")


def _matches(values: Sequence[Value | None], tensors: Sequence[torch.Tensor]) -> bool:
    return bool(values) and [value and value.type for value in values] == [window(tensor).type for tensor in tensors]
