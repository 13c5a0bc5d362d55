"""What an expression costs, and how many of its vectors to work out side by side."""

from collections.abc import Sequence

from drypoint.ir.kernels import Expr, Store
from drypoint.ir.sizes import Size

UNROLLED_COST = 200  # of all the copies of an expression, for a last axis that is unrolled
_CHEAP = frozenset(
    "load literal number index cast complex add sub mul fma neg where maximum minimum relu eq ne lt le gt ge".split()
)
_CHAINED = frozenset("exp log tanh sigmoid silu mish gelu gelu_tanh erf erfc asin acos atan".split())


def cost(expr: Expr) -> int:
    return (1 if expr.op in _CHEAP else 8) + sum(map(cost, expr.args))


def overlapped(stores: Sequence[Store], width: int, *lengths: Size) -> int:
    """A multiple of `width` that divides the `lengths`, where the CPU would wait on one vector's chain of steps."""

    def is_chained(expr: Expr) -> bool:
        return expr.op in _CHAINED or any(map(is_chained, expr.args))

    values = [store.value for store in stores]
    is_worthwhile = any(map(is_chained, values)) and sum(map(cost, values)) < UNROLLED_COST // 4
    wider = (4 * width, 2 * width) if is_worthwhile else ()
    return next((lanes for lanes in wider if all(length % lanes == 0 for length in lengths)), width)
