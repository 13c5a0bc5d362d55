"""A stable merge sort of positions, one row to an item."""

from drypoint.codegen.builder import Int
from drypoint.codegen.kernel import KernelFunction
from drypoint.ir.dtypes import DType
from drypoint.ir.kernels import Sort
from drypoint.ir.plan import Launch
from drypoint.ir.pointwise import isnan, minimum, where
from drypoint.ir.sizes import hint, product


def emit_sort(k: KernelFunction, sort: Sort) -> Launch:
    ((target, source, _),), (*rows, size) = sort.stores, sort.shape
    length, space = k.size(size), k.allocate(DType.i64, 2 * size)
    passes = 64 - Int(k, k.call("i64", "llvm.ctlz.i64", k.max(length - 1, 0), "i1 false"))
    for row in k.items(rows):
        for position in k.loop(0, length):
            (space + position).store(k.scalar(position))
        for number in k.loop(0, passes):
            run = Int(k, k.emit(f"shl i64 1, {number}"))
            old, new = space + number % 2 * length, space + (number + 1) % 2 * length
            for pair in k.loop(0, (length + (run * 2 - 1)) // (run * 2)):
                start = pair * run * 2
                middle, end = (k.scalar(k.min(start + run * count, length)) for count in (1, 2))
                heads = [k.scalar(start), middle]
                for position in k.loop(start, Int(k, end.text), 1, heads):
                    left, right = ((old + Int(k, minimum(head, end - 1).text)).load() for head in heads)
                    a, b = (k.address(source, [*row, Int(k, index.text)]).load() for index in (left, right))
                    a, b = (b, a) if sort.descending else (a, b)
                    overtakes = (b < a) | (isnan(a) & ~isnan(b))
                    second = (heads[0] >= middle) | ((heads[1] < end) & overtakes)
                    (new + position).store(where(second, right, left))
                    heads[:] = where(second, heads[0], heads[0] + 1), where(second, heads[1] + 1, heads[1])
        for position in k.loop(0, length):
            k.address(target, [*row, position]).store((space + (passes % 2 * length + position)).load())
    return k.finish(product(rows), 10 * hint(size) * hint(size).bit_length())
