"""The part of a call that runs in Python: users' operators, and outputs whose sizes depend on data."""

import ctypes
import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drypoint._errors import ArchiveError
from drypoint.ir import sizes as symbolic
from drypoint.ir.calls import Call, bind_shape
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import TensorType
from drypoint.ir.plan import HostStep, Plan
from drypoint.ir.signature import Foreign
from drypoint.ir.sizes import Sym
from drypoint.ir.value_objects import VALUE_OBJECT, rebuilt, value_in_file
from drypoint.runtime.arrays import RAW, adopt, from_raw, to_raw

Operators = Mapping[str, Callable[..., Any]]


def operator_name(target: str) -> str:
    """`mylib::scale` for `mylib.scale.default`, and for either of those as a user may write it."""
    return target.replace("::", ".").removesuffix(".default").replace(".", "::", 1)


def needs_torch(target: str) -> bool:
    """Whether it is one of torch's own operators, not a user's."""
    return target.startswith(("aten.", "prims."))


def bind_operators(plan: Plan, given: Operators) -> Operators:
    """The callable for each target that `plan` leaves to the host."""
    for name, function in given.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"ops maps the names of operators to callables, but has {name!r}: {function!r}")
    known = {operator_name(name): function for name, function in given.items()}
    needed = {step.attrs["target"] for step in plan.steps if isinstance(step, HostStep)}
    if missing := sorted({operator_name(target) for target in needed} - known.keys()):
        on_torch = " Torch's own operators run after `drypoint.load`." * any(map(needs_torch, needed))
        raise ArchiveError(
            f"the program calls {', '.join(missing)}. Give each as a function on arrays: "
            f"runtime.load(path, ops={{{missing[0]!r}: function}}).{on_torch}"
        )
    return {target: known[operator_name(target)] for target in needed}


def bind_values(plan: Plan, rebuild: Callable[[str], Any]) -> Mapping[str, Any]:
    """The value objects that operators are given, by their texts."""
    calls = [Call.stored(step.attrs) for step in plan.steps if isinstance(step, HostStep)]
    return {text: rebuild(text) for call in calls for text in call.arguments.tagged("value")}


def _values(shape: Iterable[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(symbolic.value_at(size, sizes) for size in shape)


def _view(memory: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """`memory` is an address, or None for new memory."""
    extent = 0 if 0 in shape else (1 + sum((n - 1) * step for n, step in zip(shape, strides))) * dtype.itemsize
    buffer: Any = (
        np.empty(extent, np.uint8) if not memory or not extent else (ctypes.c_char * extent).from_address(memory)
    )
    return np.ndarray(shape, RAW[dtype], buffer, 0, [step * dtype.itemsize for step in strides])


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for part in result:
            yield from _flattened(part)
    elif result is not None:
        yield result


class Host:
    """For one call. An operand of `DType.obj` holds a position in `objects`."""

    def __init__(
        self, plan: Plan, operators: Operators, values: Mapping[str, Any], outputs: list[Any], objects: list[Any]
    ) -> None:
        self._value_objects = values
        self._plan, self._operators, self._outputs, self._objects = plan, operators, outputs, objects
        self._results: dict[tuple[int, ...], list[np.ndarray]] = {}

    def allocate(self, output: int, sizes: dict[str, int]) -> int:
        dtype, shape = self._plan.outputs[output][0]
        self._outputs[output] = np.empty(_values(shape, sizes), RAW[dtype])
        return self._outputs[output].ctypes.data

    def call(self, step: HostStep, addresses: list[int], sizes: dict[str, int]) -> Sequence[int]:
        """The operator gets copies, which it may keep."""
        name, arguments = operator_name(step.attrs["target"]), Call.stored(step.attrs).arguments
        operands: list[Any] = []
        for address, ((dtype, shape), _), strides in zip(addresses, step.operands, step.attrs["strides"]):
            raw = _view(address, dtype, _values(shape, sizes), _values(strides, sizes))
            operands.append(self._objects[raw.item()] if dtype is DType.obj else from_raw(raw.copy(), dtype))

        def leaf(argument: Any) -> Any:
            match argument:
                case ("tensor" | "object", number):
                    return operands[number]
                case ("number", number):
                    return operands[number].item()
                case ("value", text):
                    return self._value_objects[text]
                case (_, text):  # a dtype, a layout or a device, by its name
                    return text
            return symbolic.value_at(argument, sizes) if isinstance(argument, Sym) else argument

        args, kwargs = arguments.revive(leaf)
        result = self._operators[step.attrs["target"]](*args, **kwargs)
        written = [operands[number] for number in arguments.written]
        results = written + [part for part in _flattened(result) if not any(part is other for other in written)]
        if arguments.seeded:  # here an operator has no share in the program's random numbers
            results.append(operands[-1])
        types, layouts = step.attrs["results"], step.attrs["strides"][len(operands) :]
        if len(results) != len(types):
            raise RuntimeError(f"{name} gave {len(results) - len(written)} results, not {len(types) - len(written)}")
        for symbol in symbolic.symbols(tuple(shape for _, shape in types)):
            if symbol.name in self._plan.late and self._plan.steps[self._plan.late[symbol.name]] is step:
                sizes.pop(symbol.name, None)  # it has the value of a loop's last turn
        placed = [self._place(name, *parts, sizes) for parts in zip(results, types, layouts)]
        self._results[step.results] = placed
        return [array.ctypes.data for array in placed]

    def _place(self, name: str, result: Any, expected: TensorType, strides: Any, sizes: dict[str, int]) -> np.ndarray:
        if expected.dtype is DType.obj:
            self._objects.append(result)
            return np.array(len(self._objects) - 1, np.int64)
        array, dtype, shape = adopt(result, expected.dtype) or (None, type(result).__name__, ())
        if array is None or dtype != expected.dtype.long_name or shape != bind_shape(expected.shape, shape, sizes):
            raise RuntimeError(f"{name} gave {dtype} of shape {list(shape)}, but declares {expected}")
        placed = _view(None, expected.dtype, shape, _values(strides, sizes))
        placed[...] = to_raw(array, expected.dtype)
        return placed


class Values:
    """`objects` has the types, by their names with or without their modules."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._types = {name: cls for name, cls in objects.items() if isinstance(cls, type)}
        self._registry = sys.modules.get("drypoint.host.opaque")  # there only if the caller has registered some

    def __call__(self, text: str) -> Any:
        return value_in_file(text, lambda text: rebuilt(text, self._type, self._constant))

    def revive(self, stored: Foreign) -> Any:
        return self(stored.text) if stored.type == VALUE_OBJECT else stored

    def _given(self, name: str) -> type | None:
        return self._types.get(name) or self._types.get(name.rpartition(".")[2])

    def _type(self, name: str) -> type:
        if (cls := self._given(name)) or (self._registry and (cls := self._registry.value_type(name))):
            return cls
        raise ValueError(f"give its type, as in runtime.load(path, objects={{{name.rpartition('.')[2]!r}: ...}})")

    def _constant(self, name: str) -> Any:
        """A dtype is its name, as it is among an operator's own arguments."""
        path, _, member = name.rpartition(".")
        if isinstance(cls := self._given(path), enum.EnumType):
            return cls.__members__[member]
        if self._registry:
            return self._registry.constant(name)
        if path == "torch":
            return member
        raise ValueError(f"give its enum, as in runtime.load(path, objects={{{path.rpartition('.')[2]!r}: ...}})")
