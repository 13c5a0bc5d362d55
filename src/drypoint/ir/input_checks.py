"""Check the arguments of a call of an exported program, and find the values of its symbols."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from drypoint._errors import InputError
from drypoint.ir import sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import given_symbols
from drypoint.ir.graph import Graph, IRError, TensorType
from drypoint.ir.signature import ConstantArgument, CustomObjArgument, Foreign, Interface, SymIntArgument
from drypoint.ir.trees import Tree, class_name

# Given an argument and the dtype that is expected: the tensor to use, its dtype's long name and its shape, or None.
Adopt = Callable[[Any, DType], tuple[Any, str, Sequence[int]] | None]
RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
_REMEMBERED = 256


def leaves_of_call(
    arguments: Mapping[str, Tree], positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Each argument may come by position or by keyword, as it could for the original."""
    given = dict(zip(positional, args), **kwargs)
    if len(given) != len(args) + len(kwargs) or given.keys() != arguments.keys():
        if len(args) > len(positional):
            problem = f"got {len(args)} by position"
        elif twice := [name for name in positional[: len(args)] if name in kwargs]:
            problem = f"got {twice[0]} twice"
        else:
            missing = [f"{name} is missing" for name in arguments if name not in given]
            problem = ", ".join([*missing, *(f"got {name} as well" for name in given if name not in arguments)])
        raise InputError(f"expected the arguments ({', '.join(arguments)}), as at export, but {problem}")
    leaves: list[Any] = []
    for name, tree in arguments.items():
        tree.match(given[name], name, leaves)
    return leaves


def same_constant(expected: Any, value: Any) -> bool:
    if isinstance(expected, Foreign) and not isinstance(value, Foreign):
        return expected == (class_name(type(value)), repr(value))
    if type(value) is not type(expected):
        return False
    return value is expected or (repr(value) == repr(expected) if type(value) is float else (value == expected) is True)


class InputChecker:
    """Raises `IRError` if no call could give a value to each of the graph's symbols."""

    def __init__(self, graph: Graph, interface: Interface) -> None:
        self._arguments, self._interface = interface.arguments, interface
        types = {port.value.name: port.value.type for port in graph.inputs}
        paths = [path for name, tree in self._arguments.items() for path in tree.paths(name)]
        self._leaves = [(path, s.arg, types.get(s.arg.name)) for path, s in zip(paths, interface.user_inputs)]
        self.sizes: list[tuple[str, sizes.Size]] = []  # each size that a call gives, and what it has to be
        for path, arg, type in self._leaves:
            if isinstance(arg, SymIntArgument):
                self.sizes.append((path, arg.size))
            elif arg.in_graph and type:
                self.sizes += [(f"{path}.shape[{axis}]", size) for axis, size in enumerate(type.shape)]
        # For each symbol: the number of the size that gives it, and that size's scale and shift.
        self.sources: dict[sizes.Symbol, tuple[int, int, int]] = {}
        for number, (_, size) in enumerate(self.sizes):
            atom, scale, shift = sizes.linear(size) or (None, 0, 0)
            if isinstance(atom, sizes.Symbol):
                self.sources.setdefault(atom, (number, scale, shift))
        stated = tuple(size for _, size in self.sizes) + tuple(rule.size for rule in interface.constraints)
        if unknown := {*given_symbols(graph), *sizes.symbols(stated)} - self.sources.keys():
            raise IRError(f"no input gives the value of {sorted(map(repr, unknown))}")
        self._solved: dict[tuple[int, ...], dict[str, int]] = {}

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any], adopt: Adopt) -> tuple[list[Any], dict[str, int]]:
        """The user's inputs of the graph, in order, and the value of each symbol. Raises `InputError`."""
        return self.check_leaves(leaves_of_call(self._arguments, self._interface.positional, args, kwargs), adopt)

    def check_leaves(self, leaves: Sequence[Any], adopt: Adopt) -> tuple[list[Any], dict[str, int]]:
        values, found = [], []
        for leaf, (path, arg, expected) in zip(leaves, self._leaves):
            if isinstance(arg, ConstantArgument):
                if not same_constant(arg.value, leaf):
                    wanted = arg.value.text if isinstance(arg.value, Foreign) else repr(arg.value)
                    got = "another object that looks the same" if _brief(leaf) == wanted else _brief(leaf)
                    raise InputError(f"{path}: expected {wanted}, which was fixed at export, but got {got}")
            elif isinstance(arg, SymIntArgument):
                if isinstance(leaf, bool) or not hasattr(leaf, "__index__") or getattr(leaf, "shape", None):
                    raise InputError(f"{path}: expected an int, but got {_brief(leaf)}")
                found.append(operator.index(leaf))
            elif isinstance(arg, CustomObjArgument):
                if arg.class_fqn not in (f"{cls.__module__}.{cls.__qualname__}" for cls in type(leaf).__mro__):
                    raise InputError(f"{path}: expected a {arg.class_fqn}, but got {_brief(leaf)}")
                values.append(leaf)
            elif expected:
                tensor, shape = _tensor(path, leaf, expected, adopt)
                values.append(tensor)
                found += shape
        key = tuple(found)
        if (solved := self._solved.get(key)) is None:
            if len(self._solved) >= _REMEMBERED:
                self._solved.clear()
            solved = self._solved[key] = self._solve(key)
        return values, dict(solved)

    def _solve(self, found: tuple[int, ...]) -> dict[str, int]:
        values: dict[str, int] = {}

        def because(size: sizes.Size) -> str:
            symbols = dict.fromkeys(sizes.symbols(size))
            return ", ".join(f"{s} = {values[s.name]} from {self.sizes[self.sources[s][0]][0]}" for s in symbols)

        def value_of(size: sizes.Size) -> int | None:
            try:
                return sizes.value_at(size, values)
            except ZeroDivisionError:
                return None

        for symbol, (number, scale, shift) in self.sources.items():
            (path, size), (value, rest) = self.sizes[number], divmod(found[number] - shift, scale)
            if rest or value < symbol.low or (symbol.high is not None and value > symbol.high):
                limits = f"{symbol.low} <= {symbol}" + f" <= {symbol.high}" * (symbol.high is not None)
                raise InputError(f"{path}: expected {size} with {limits}, but got {found[number]}")
            values[symbol.name] = value
        for (path, size), given in zip(self.sizes, found):
            if value_of(size) != given:
                note = "" if isinstance(size, int) else f" ({size}, with {because(size)})"
                raise InputError(f"{path}: expected {value_of(size)}{note}, but got {given}")
        for rule in self._interface.constraints:
            if (side := value_of(rule.size)) is None or not RELATIONS[rule.relation](side, 0):
                raise InputError(f"expected sizes with {rule}, as {rule.place} needs, but got {because(rule.size)}")
        return values


def _tensor(path: str, leaf: Any, expected: TensorType, adopt: Adopt) -> tuple[Any, Sequence[int]]:
    if (adopted := adopt(leaf, expected.dtype)) is None:
        raise InputError(f"{path}: expected a tensor {expected}, but got {_brief(leaf)}")
    tensor, dtype, shape = adopted
    if dtype != expected.dtype.long_name:
        raise InputError(f"{path}: expected dtype {expected.dtype.long_name}, but got {dtype}")
    if len(shape) != len(expected.shape):
        wanted = f"rank {len(expected.shape)} (shape {list(expected.shape)})"
        raise InputError(f"{path}: expected {wanted}, but got rank {len(shape)} (shape {list(shape)})")
    return tensor, shape


def _brief(value: Any) -> str:
    text = "" if hasattr(value, "shape") else repr(value)
    return text if 0 < len(text) <= 80 else f"a {type(value).__name__}"
