"""A whole compiled call as one table of the native entry: modes, guards, allocation, the kernels and the effects."""

from collections.abc import Sequence
from typing import Any

from drypoint.capture import torch_internals
from drypoint.capture.dtypes import TO_TORCH
from drypoint.capture.python.sources import Source, items
from drypoint.capture.recording import Recording
from drypoint.codegen.entry import MAX_RANK, NOBODY, Op
from drypoint.execution.native import Native, thread_counter
from drypoint.ir import sizes
from drypoint.jit.entry import Entry, machine
from drypoint.jit.tables import Table
from drypoint.runtime import arenas

Condition = tuple[Any, ...]  # the object that a function must give, the function, and its arguments


def whole_call(guards: Table, recording: Recording, native: Native, conditions: Sequence[Condition]) -> Entry | None:
    """For the modes that this thread is in now, where `conditions` hold.

    The function gives a tuple of the call's result. Or else nothing has changed, and it gives an int: minus the number
    of the check that failed, or any other if the call is one for the general way.
    """
    loaded, executable = machine(), native.executable
    assert loaded and executable
    layouts = [(TO_TORCH[dtype], shape, strides) for (dtype, shape), strides in executable.plan.outputs]
    if any(dtype not in loaded.dtype_numbers or len(shape) > MAX_RANK for dtype, shape, _ in layouts):
        return None
    first = Table()
    modes = [(query(*arguments), query, *arguments) for query, *arguments in torch_internals.mode_queries()]
    for condition in (*conditions, *modes):
        first.emit(Op.GIVES, *map(first.operand, condition))
    table = guards.after(first)

    def call(function: Any, *words: int) -> int:
        return table.emit(Op.CALL, table.operand(function), *words)

    addresses, _, values = (part.operands for part in recording.wanted.operands[:3])
    for_finish = table.operand(items([None, None, None, *recording.wanted.operands[3:]]))
    shape_source = ShapeSources(dict(zip(recording.symbols, values)))
    outputs = [loaded.empty(table, dtype, shape_source(shape), shape_source(steps)) for dtype, shape, steps in layouts]
    words = [*map(table.operand, addresses), *(table.address(output) for output in outputs)]
    threads = call(thread_counter())
    table.emit(Op.COUNT, table.operand(arenas.COUNTDOWN), table.operand(arenas.review))
    put_back: Any = executable.put_back
    if values:
        named = ", ".join(f"{{{2 * number}}}: {{{2 * number + 1}}}" for number in range(len(values)))
        pairs = [part for pair in zip(recording.symbols, values) for part in pair]
        frame = call(executable.take, threads, table.operand(Source(f"{{{{{named}}}}}", *pairs)))
    elif executable.is_small:  # as `take` and `put_back` do, but without Python
        frame, put_back = call(executable.idle.pop), executable.idle.append
    else:
        frame = call(executable.take, threads, table.operand({}))
    status = table.emit(Op.RUN, table.emit(Op.ATTRIBUTE, frame, table.operand("native")), threads, *words)
    table.owner = NOBODY  # from here on, the inputs may have been changed
    call(put_back, frame)
    table.emit(Op.UNLESS_ZERO, status)
    result = call(recording.finish, for_finish, call(list, table.emit(Op.TUPLE, *outputs)))
    return loaded.function(table, table.emit(Op.TUPLE, result))


class ShapeSources:
    """Equal shapes and sizes have one source, so that each is worked out once."""

    def __init__(self, symbols: dict[str, Source]) -> None:
        self._symbols = symbols
        self._made: dict[Any, Source] = {}

    def __call__(self, shape: sizes.Shape) -> Any:
        if all(isinstance(size, int) for size in shape):
            return tuple(shape)
        return self._made.setdefault(shape, items([*map(self._size, shape)]))

    def _size(self, size: sizes.Size) -> Any:
        if isinstance(size, int):
            return size
        names = list(dict.fromkeys(symbol.name for symbol in sizes.symbols(size)))
        template = sizes.as_python(size, lambda symbol: f"{{{names.index(symbol.name)}}}")
        return self._made.setdefault(size, Source(template, *map(self._symbols.get, names)))
