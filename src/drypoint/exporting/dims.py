"""`Dim`, and the reading of `dynamic_shapes`."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from drypoint._errors import Category, ConstraintError, InputError
from drypoint.ir.dtypes import DType
from drypoint.ir.trees import Tree

_RESERVED = {*DType.__members__, "inf", "nan", "min", "max", "graph", "free", "frozen"}  # in a graph's text


def _check_range(owner: str, low: int | None, high: int | None) -> None:
    for limit in (low, high):
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ValueError(f"the limits of {owner} must be ints that are not negative, not {limit!r}")
    if low is not None and high is not None and low > high:
        raise ValueError(f"{owner} has min={low} above max={high}")


@dataclass(frozen=True)
class Hint:
    """A size whose symbol and range `export` works out. Call it to give limits: `Dim.AUTO(max=512)`."""

    kind: str
    min: int | None = None
    max: int | None = None

    def __call__(self, min: int | None = None, max: int | None = None) -> Hint:
        _check_range(repr(self), min, max)
        return Hint(self.kind, min, max)

    def __repr__(self) -> str:
        return f"Dim.{self.kind}"


class Dim:
    """A size that may differ from call to call, from `min` (1 unless given) to `max`. Sizes with one name are equal.

    `2 * dim + 1` is a size that follows from another, and `past + new` from two. In place of a `Dim`, `Dim.DYNAMIC`
    takes the range that the code allows, `Dim.AUTO` does too but becomes fixed if it has to, and `Dim.STATIC` is fixed.
    """

    AUTO: ClassVar[Hint] = Hint("AUTO")
    DYNAMIC: ClassVar[Hint] = Hint("DYNAMIC")
    STATIC: ClassVar[Hint] = Hint("STATIC")

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
            raise ValueError(f"the name of a Dim must be an ASCII identifier, not {name!r}")
        if name in _RESERVED:
            raise ValueError(f"{name!r} means something else in the text of a graph: give the Dim another name")
        self.__name__, self.min, self.max = name, 1 if min is None else min, max
        _check_range(f"Dim({name!r})", self.min, max)
        self.root, self.scale, self.shift = self, 1, 0

    def _derived(self, scale: object, shift: object) -> Dim:
        if type(scale) is not int or type(shift) is not int or scale < 1:
            raise NotImplementedError(f"a derived dim is `a * {self.__name__} + b`, with ints a > 0 and b")
        dim = object.__new__(Dim)
        dim.root, dim.scale, dim.shift = self.root, self.scale * scale, self.shift * scale + shift
        dim.min, dim.max = self.min * scale + shift, None if self.max is None else self.max * scale + shift
        dim.__name__ = f"{dim.scale}*" * (dim.scale != 1) + self.root.__name__
        dim.__name__ += f" {'+-'[dim.shift < 0]} {abs(dim.shift)}" * (dim.shift != 0)
        if dim.min < 0:
            raise ValueError(f"{dim.__name__} can be negative: raise the min of {self.root!r}")
        return dim

    def __add__(self, other: int | Dim | DimSum) -> Any:
        return DimSum((self,)) + other if isinstance(other, Dim | DimSum) else self._derived(1, other)

    def __sub__(self, other: int) -> Dim:
        return self._derived(1, -other if type(other) is int else None)

    def __rsub__(self, other: int) -> Dim:
        return self._derived(-1, other)

    def __mul__(self, other: int) -> Dim:
        return self._derived(other, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return declaration(self.__name__, self.min, self.max) if self.root is self else self.__name__


@dataclass(frozen=True)
class DimSum:
    """A size that is the sum of `parts` and `shift`. Each of their dims must also be the size of some axis."""

    parts: tuple[Dim, ...]
    shift: int = 0

    def __add__(self, other: int | Dim | DimSum) -> DimSum:
        if isinstance(other, DimSum):
            return DimSum(self.parts + other.parts, self.shift + other.shift)
        if isinstance(other, Dim):
            return DimSum((*self.parts, other), self.shift)
        return DimSum(self.parts, self.shift + operator.index(other))

    def __sub__(self, other: int) -> DimSum:
        return self + -other

    def __mul__(self, other: int) -> DimSum:
        return DimSum(tuple(part * other for part in self.parts), self.shift * other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        terms = [part.__name__ for part in self.parts]
        return " + ".join([*terms, str(self.shift)] if self.shift else terms)


Declared = Dim | DimSum | Hint | None


def declaration(name: str, low: int, high: int | None) -> str:
    return f'Dim("{name}"' + f", min={low}" * (low != 1) + f", max={high}" * (high is not None) + ")"


def malformed(problem: str, hint: str) -> ConstraintError:
    return ConstraintError(Category.DYNAMIC_SHAPES, problem, hint=hint)


def _declared(entry: Any, size: int, path: str) -> Declared:
    """torch's own objects are told by their attributes, so that nothing of torch.export is imported."""

    def limit(number: Any) -> int | None:
        return operator.index(number) if hasattr(number, "__index__") else None

    if type(entry) is int or type(getattr(entry, "value", None)) is int:
        if getattr(entry, "value", entry) != size:
            raise malformed(f"{path} is declared as {entry}, but is {size} in the example", "make the two agree.")
        return None
    if hasattr(entry, "type") and getattr(entry.type, "name", "") in ("AUTO", "DYNAMIC", "STATIC"):
        entry = Hint(entry.type.name, limit(entry.min), limit(entry.max))
    elif not isinstance(entry, Dim) and all(hasattr(entry, name) for name in ("__name__", "min", "max")):
        root, line = getattr(entry, "root", entry), getattr(entry, "fn", int)
        low = limit(root.min) or (0 if line(0) == size else 1)  # torch's 0 stands for "not given"
        entry = Dim(root.__name__, min=low, max=limit(root.max))
        entry = entry if line is int else entry * int(line(1) - line(0)) + int(line(0))
    if entry is not None and not isinstance(entry, Dim | DimSum | Hint):
        raise malformed(f"{path} is declared as {entry!r}", "give a Dim, Dim.AUTO, Dim.DYNAMIC, an int or None.")
    return None if isinstance(entry, Hint) and entry.kind == "STATIC" else entry


def _of_leaf(spec: Any, leaf: Any, path: str) -> list[Declared]:
    if type(leaf) is int:
        return [_declared(spec, leaf, path)]
    if not isinstance(leaf, torch.Tensor):
        if spec is not None and spec != Dim.STATIC:
            raise malformed(f"{path} is a {type(leaf).__name__}, which has no sizes", "give None for it.")
        return []
    if isinstance(spec, list | tuple):
        if len(spec) != leaf.ndim:
            raise malformed(f"{path} has {leaf.ndim} axes, but {len(spec)} are declared", "give one entry for each.")
        spec = dict(enumerate(spec))
    if not isinstance(spec, dict | None):
        raise malformed(f"{path} is a tensor, but is declared as {spec!r}", f"give its axes, as in {{0: {spec!r}}}.")
    axes: list[Declared] = [None] * leaf.ndim
    for axis, entry in (spec or {}).items():
        if type(axis) is not int or not -leaf.ndim <= axis < leaf.ndim:
            raise malformed(f"{path} has {leaf.ndim} axes, and so no axis {axis!r}", "name an axis that it has.")
        axes[axis] = _declared(entry, leaf.shape[axis], f"{path}.shape[{axis}]")
    return axes


def _of_wrapper(spec: Any, tree: Tree, path: str, leaves: list[Any]) -> list[Any]:
    """An inner tensor shares each axis of a wrapper subclass at which it has the same size."""
    shape = leaves[len(leaves) - tree.children[-1].num_leaves :]
    axes = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec
    _of_leaf(spec, torch.empty(shape, device="meta"), path)
    axes = {axis % len(shape): entry for axis, entry in axes.items()}
    entries, rest = list[Any](), iter(leaves)
    for child in tree.children[:-2]:
        own = [next(rest) for _ in range(child.num_leaves)]
        sizes = own[len(own) - child.children[-1].num_leaves :] if child.is_wrapper else getattr(own[0], "shape", ())
        shared = {axis: entry for axis, entry in axes.items() if tuple(sizes[axis : axis + 1]) == (shape[axis],)}
        entries += _of_wrapper(shared, child, path, own) if child.is_wrapper else [shared or None]
    return [*entries, *[None] * tree.children[-2].num_leaves, *map(axes.get, range(len(shape)))]


def _spread(spec: Any, tree: Tree, path: str, leaves: Iterator[Any]) -> list[Any]:
    """The entry of each leaf."""
    if tree.kind == "leaf" or spec is None or tree.is_wrapper:
        own = [next(leaves) for _ in range(tree.num_leaves)]
        return _of_wrapper(spec, tree, path, own) if tree.is_wrapper and spec is not None else [spec] * len(own)
    names = (*tree.keys, *tree.attributes)
    if isinstance(spec, Mapping) and len(names) == len(tree.children):
        if unknown := [key for key in spec if key not in names]:
            raise malformed(f"{path} has no {unknown[0]!r}", f"name some of {', '.join(map(repr, names))}.")
        parts = [spec.get(name) for name in names]
    elif isinstance(spec, list | tuple) and len(spec) == len(tree.children):
        parts = list(spec)
    else:
        try:
            parts = tree.parts(spec, path)
        except InputError as error:
            raise malformed(f"dynamic_shapes for {error}", "give it the structure of the inputs.") from None
    return [
        leaf
        for part, child, step in zip(parts, tree.children, tree.steps)
        for leaf in _spread(part, child, path + step, leaves)
    ]


def read_dynamic_shapes(
    spec: Any, arguments: Mapping[str, Tree], groups: Mapping[str, Any], leaves: Sequence[Any]
) -> list[list[Declared]]:
    """For each leaf, what is declared for each of its sizes. An int is one size.

    `groups` gives, for each parameter of the function that has an argument, the name of that argument: a tuple of
    names for `*args`, and a list for `**kwargs`.
    """
    if isinstance(spec, list | tuple):
        flat = [name for group in groups.values() for name in ([group] if isinstance(group, str) else group)]
        nested = len(spec) == len(groups) and all(
            isinstance(group, str) or _fits(part, group) for part, group in zip(spec, groups.values())
        )
        if not nested and len(spec) != len(flat):
            problem = f"dynamic_shapes has {len(spec)} entries, for the {len(flat)} arguments {', '.join(flat)}"
            raise malformed(problem, "give one for each, or a dict by name.")
        spec = dict(zip(groups if nested else flat, spec))
    if not isinstance(spec, Mapping | None):
        raise malformed(f"dynamic_shapes is a {type(spec).__name__}", "give a dict by argument name, or a tuple.")
    by_name = dict(spec or {})
    for parameter, group in groups.items():
        if not isinstance(group, str) and parameter not in arguments and _fits(by_name.get(parameter, 0), group):
            part = by_name.pop(parameter) or {}
            by_name.update(part if isinstance(part, Mapping) else zip(group, part))
    if unknown := [name for name in by_name if name not in arguments]:
        raise malformed(f"dynamic_shapes names {unknown[0]!r}, which is no argument", f"name some of {[*arguments]}.")
    rest = iter(leaves)
    entries = [leaf for name, tree in arguments.items() for leaf in _spread(by_name.get(name), tree, name, rest)]
    paths = [path for name, tree in arguments.items() for path in tree.paths(name)]
    return [_of_leaf(*each) for each in zip(entries, leaves, paths)]


def _fits(part: Any, group: Sequence[str]) -> bool:
    """Whether `part` holds the entries of all of `*args` or `**kwargs`."""
    if isinstance(group, list):
        return part is None or (isinstance(part, Mapping) and set(part) <= set(group))
    inner = isinstance(part, list | tuple) and all(isinstance(entry, dict | list | tuple | None) for entry in part)
    return part is None or (inner and len(part) == len(group))
