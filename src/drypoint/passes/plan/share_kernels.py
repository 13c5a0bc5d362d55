"""Let kernels that differ only in numbers be one, which takes those from its step.

An optimizer's loops differ only in length, and checks only in what they report. So the code to compile does not grow
with the number of parameters, or of turns of an unrolled loop.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Expr, Kernel, Loop, map_leaves
from drypoint.ir.plan import Step, step_number
from drypoint.ir.sizes import of, symbols

_FEWEST = 3  # two kernels stay apart, to keep their constants
_LITERAL = frozenset({"literal"})


def _is_flat(kernel: Kernel) -> bool:
    flat = isinstance(kernel, Loop) and len(kernel.shape) == 1 and not kernel.reduced and not kernel.serial
    return flat and not any(symbols(kernel))


def _bits(literal: Expr) -> int:
    if literal.dtype.kind != "f":
        return int(literal.number)
    return struct.unpack("<q", struct.pack("<d", literal.number))[0]


def _apart(kernel: Any) -> tuple[Kernel, list[int]]:
    """The kernel with its numbers taken out, and those. The first is its length, if that may vary."""
    numbers = [kernel.shape[0] if (flat := _is_flat(kernel)) else 0]

    def blank(literal: Expr) -> Expr:
        numbers.append(_bits(literal))
        return Expr("literal", literal.dtype)

    return map_leaves(kernel._replace(shape=(0,)) if flat else kernel, blank, _LITERAL), numbers


def _general(kernel: Any, varying: Sequence[int]) -> Kernel:
    """The kernel with a symbol for its number at each of the places in `varying`."""
    sizes = {place: of(step_number(number)) for number, place in enumerate(varying)}
    places = itertools.count(1)

    def replace(literal: Expr) -> Expr:
        size = sizes.get(next(places))
        if size is None:
            return literal
        word = DType.f64 if literal.dtype.kind == "f" else DType.i64
        return Expr("cast", literal.dtype, (Expr("number", word, offset=size),))

    return map_leaves(kernel._replace(shape=(sizes[0],)) if 0 in sizes else kernel, replace, _LITERAL)


def share_kernels(kernels: Sequence[Kernel], *sequences: list[Any]) -> list[Kernel]:
    """The kernels that are left. The steps in `sequences` are changed to use them."""
    families: dict[tuple[type, Kernel], dict[int, list[int]]] = defaultdict(dict)
    for old, kernel in enumerate(kernels):
        pattern, numbers = _apart(kernel)
        families[type(kernel), pattern][old] = numbers
    kept: list[Kernel] = []
    changes: dict[int, dict[str, Any]] = {}
    for family in families.values():
        if len(family) < _FEWEST:
            changes |= {old: {"kernel": new} for new, old in enumerate(family, len(kept))}
            kept += [kernels[old] for old in family]
            continue
        varying = [place for place, column in enumerate(zip(*family.values())) if len(set(column)) > 1]
        for old, numbers in family.items():
            changes[old] = {"kernel": len(kept), "numbers": tuple(numbers[place] for place in varying)}
        kept.append(_general(kernels[next(iter(family))], varying))
    for steps in sequences:
        steps[:] = [step._replace(**changes[step.kernel]) if type(step) is Step else step for step in steps]
    return kept
