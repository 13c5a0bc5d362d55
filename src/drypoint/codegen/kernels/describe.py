"""What a kernel does, for a profile: in words, in floating-point operations and in bytes."""

from collections.abc import Iterable, Iterator, Sequence

from drypoint.ir.integers import row_words
from drypoint.ir.kernels import (
    PAIR,
    Attention,
    AttentionBackward,
    Contraction,
    Expr,
    Fourier,
    FourierTables,
    Kernel,
    Loop,
    Pack,
    Places,
    Recode,
    Rows,
    Scan,
    Sort,
    Store,
    Tiling,
    leaves,
)
from drypoint.ir.sizes import Shape, Size, hint, product

_SILENT = ("load", "literal", "number", "index", "result")
_NAMED_OPS = 8


def summarise(kernel: Kernel) -> tuple[str, Size, Size]:
    match kernel:
        case Contraction(shape=shape, depth=(*runs, words), tiling=Tiling(form="integer", bits=bits, depth=run)):
            batch, rows = shape[: kernel.batch], product(shape[kernel.batch : -1])
            sizes = (*batch, rows, shape[-1], product(runs) * run)
            operands = 4 * product((*batch, *runs)) * (shape[-1] * words + rows * row_words(bits, run))
            text = f"matmul {_sizes(sizes)} (int{bits}){_formula(kernel.stores)}"
            return text, 2 * product(sizes), operands + _bytes(shape, kernel.stores)
        case Recode(shape=shape):
            text = f"{kernel.op.replace('_', ' ')} {_sizes(shape)}{_formula(kernel.stores)}"
            return text, 0, _bytes(shape, kernel.stores) + product(shape) * kernel.bits // 8
        case Contraction(shape=shape, depth=depth):
            sizes = (*shape[: kernel.batch], product(shape[kernel.batch : -1]), shape[-1], product(depth))
            sizes = (*sizes[:-1], 2 * sizes[-1]) if kernel.a.dtype is PAIR else sizes
            text = f"matmul {_sizes(sizes)} ({kernel.tiling.form}){_formula(kernel.stores)}"
            traffic = _bytes(shape + depth, (kernel.a, kernel.b)) + _bytes(shape, kernel.stores)
            return text, 2 * product(sizes), traffic
        case Attention(batch=batch, queries=queries, keys=keys):
            heads = kernel.head + kernel.value_head
            text = f"{'causal ' * kernel.causal}attention {_sizes((*batch, queries, keys, kernel.head))}"
            traffic = product(batch) * (queries + keys) * heads * kernel.k.dtype.itemsize
            return text, 2 * product((*batch, queries, keys, heads)), traffic
        case AttentionBackward(forward=forward):
            text, flops, traffic = summarise(forward)
            return f"backward of {text}", 5 * flops // 2, 2 * traffic
        case Rows(stages=stages):
            stores = [store for stage in stages for store in stage.stores]
            longest = max(stages, key=lambda stage: len(stage.shape))
            traffic = sum(_bytes(stage.shape, stage.stores) for stage in stages)
            loops = [stage for stage in stages if isinstance(stage, Loop)]
            kind = "rows" if len(loops) == len(stages) else "quantised rows"
            return f"{kind} {_sizes(longest.shape)}{_formula(stores)}", sum(map(_operations, loops)), traffic
        case Loop(shape=shape):
            shape = shape[kernel.split :]
            kind = "reduce" if kernel.reduced else "serial loop" if kernel.serial else "loop"
            traffic = _bytes(kernel.shape, kernel.stores)
            return f"{kind} {_sizes(shape)}{_formula(kernel.stores)}", _operations(kernel), traffic
        case Pack(batch=batch, lanes=lanes, depth=depth):
            sizes = (*batch, product(lanes), product(depth))
            return f"pack {_sizes(sizes)}", 0, 2 * product(sizes) * kernel.stores[0].target.dtype.itemsize
        case Scan(shape=shape):
            return f"scan {_sizes(shape)}{_formula(kernel.stores)}", product(shape), _bytes(shape, kernel.stores)
        case Places(shape=shape, size=size):
            return f"places [{product(shape)}]", 0, _bytes(shape, kernel.stores) + 8 * size
        case Fourier(transform=transform, rows=rows):
            shape, name = (*rows, transform.size), transform.kind.replace("_", " ")
            flops = 5 * product(shape) * hint(transform.size).bit_length() // (2 if transform.is_real else 1)
            return f"fft {_sizes(shape)} ({name})", flops, _bytes(shape, kernel.stores)
        case FourierTables(transform=transform, stores=(store,)):
            return f"fft tables [{transform.size}]", 0, transform.table_size * store.target.dtype.itemsize
        case Sort(shape=shape):
            return f"sort {_sizes(shape)}", 0, _bytes(shape, kernel.stores)


def _sizes(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _ops(expr: Expr) -> Iterator[str]:
    if expr.op == "load":
        yield from ("gather",) if expr.args else ()
    elif expr.op not in _SILENT:
        for arg in expr.args:
            yield from _ops(arg)
        yield expr.op


def _formula(stores: Iterable[Store]) -> str:
    names: dict[str, None] = {}
    for store in stores:
        names |= dict.fromkeys([*_ops(store.value), *([f"{store.combine}-reduce"] if store.combine else [])])
    return f": {' '.join([*names][:_NAMED_OPS])}{' ...' * (len(names) > _NAMED_OPS)}" if names else ""


def _operations(loop: Loop) -> Size:
    stores = [store for store in loop.stores if store.combine or not loop.reduced]
    return product(loop.shape[loop.split :]) * sum(len([*_ops(x.value)]) + bool(x.combine) for x in stores)


def _bytes(shape: Shape, item: Sequence[object]) -> Size:
    """Each element of memory counts once, but for those that overlapping windows share."""
    accesses = {leaf for leaf in leaves(item) if leaf.buffer and leaf.buffer.role == "memory"}
    return sum(x.dtype.itemsize * product(n for n, step in zip(shape, x.strides) if step != 0) for x in accesses)
