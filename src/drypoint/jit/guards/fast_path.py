"""A whole compiled call as one table of the native entry: modes, guards, allocation, the kernels and the effects."""

from collections.abc import Sequence
from typing import Any

from drypoint.capture.recording import Bound, Recording
from drypoint.execution.native import Native, thread_counter
from drypoint.host import internals
from drypoint.host.dtypes import IN_MEMORY, TO_TORCH
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.jit.guards.assembler import Table
from drypoint.jit.guards.instructions import MAX_RANK, NOBODY, Opcode
from drypoint.jit.guards.machine import Matcher, guarded, machine
from drypoint.pytrace.sources import Guard, Source, items
from drypoint.runtime.native import arenas

Condition = tuple[Any, ...]  # the object that a function must give, the function, and its arguments


def whole_call(guards: Table, recording: Recording, native: Native, conditions: Sequence[Condition]) -> Matcher | None:
    """For the modes that this thread is in now, where `conditions` hold.

    The function gives a tuple of the call's result. Or else nothing has changed, and it gives an int: minus the number
    of the check that failed, or any other if the call is one for the general way.
    """
    loaded, executable = machine(), native.executable
    assert loaded and executable
    layouts = [(TO_TORCH[dtype], shape, strides) for (dtype, shape), strides in executable.plan.outputs]
    if any(dtype not in loaded.dtype_numbers or len(shape) > MAX_RANK for dtype, shape, _ in layouts):
        return None
    table = _in_these_modes(guards, conditions)

    def call(function: Any, *words: int) -> int:
        return table.emit(Opcode.CALL, table.operand(function), *words)

    addresses, values = recording.bound.addresses, recording.bound.symbol_values
    for_finish = table.operand(items([*(None for _ in recording.bound), *recording.for_finish]))
    shape_source = ShapeSources(dict(zip(recording.symbols, values)))
    outputs = [loaded.empty(table, dtype, shape_source(shape), shape_source(steps)) for dtype, shape, steps in layouts]
    words = [*map(table.operand, addresses), *(table.address(output) for output in outputs)]
    threads = call(thread_counter())
    table.emit(Opcode.COUNT, table.operand(arenas.COUNTDOWN), table.operand(arenas.review))
    put_back: Any = executable.put_back
    if values:
        named = ", ".join(f"{{{2 * number}}}: {{{2 * number + 1}}}" for number in range(len(values)))
        pairs = [part for pair in zip(recording.symbols, values) for part in pair]
        frame = call(executable.take, threads, table.operand(Source(f"{{{{{named}}}}}", *pairs)))
    elif executable.is_small:  # as `take` and `put_back` do, but without Python
        frame, put_back = call(executable.idle.pop), executable.idle.append
    else:
        frame = call(executable.take, threads, table.operand({}))
    status = table.emit(Opcode.RUN, table.emit(Opcode.ATTRIBUTE, frame, table.operand("native")), threads, *words)
    table.owner = NOBODY  # from here on, the inputs may have been changed
    call(put_back, frame)
    table.emit(Opcode.UNLESS_ZERO, status)
    result = call(recording.finish, for_finish, call(list, table.emit(Opcode.TUPLE, *outputs)))
    return loaded.function(table, table.emit(Opcode.TUPLE, result))


def guarded_call(guards: Table, recording: Recording, run: Any, conditions: Sequence[Condition]) -> Matcher:
    """As `whole_call`, for a graph that pauses for Python. `run` takes what the guards bind, and gives the result."""
    loaded, table = machine(), _in_these_modes(guards, conditions)
    assert loaded
    words = table.operand(run), table.operand(recording.wanted)
    table.owner = NOBODY
    return loaded.function(table, table.emit(Opcode.TUPLE, table.emit(Opcode.CALL, *words)))


def _in_these_modes(guards: Table, conditions: Sequence[Condition]) -> Table:
    """`guards`, after tests of the `conditions` and of the modes that this thread is in now."""
    first = Table()
    modes = [(query(*arguments), query, *arguments) for query, *arguments in internals.mode_queries()]
    for condition in (*conditions, *modes):
        first.emit(Opcode.GIVES, *map(first.operand, condition))
    return guards.after(first)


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


def backward_shortcut(native: Native) -> Matcher | None:
    """As `whole_call`, for a graph that has been built. It takes None, the inputs, and the symbols' values by name."""
    if not (machine() and native.runs_alone):
        return None
    symbols = {symbol.name: Source("kwargs[{0}]", symbol.name) for symbol in native.graph.symbols}
    shape_source, tests, addresses = ShapeSources(symbols), [], []
    for number, (value, strides, _) in enumerate(native.graph.inputs):
        tensor = Source("args[{0}]", number)
        addresses.append(Source("{0}.data_ptr()", tensor))
        tests += [
            Source("{0}.is_cpu is {1}", tensor, True),
            Source("not {0}.is_neg()", tensor),
            Source("{0}.dtype is {1}", tensor, IN_MEMORY[value.dtype]),
            Source("{0}.shape == {1}", tensor, shape_source(value.shape)),
            Source(
                "{0}.stride() == {1}", tensor, shape_source(layout.dense(value.shape) if strides is None else strides)
            ),
            Source("{0}", addresses[-1]),
        ]
        tests += [Source("not {0}.is_conj()", tensor)] * (value.dtype.kind == "x")
    bound = Bound(addresses, (), [*symbols.values()])
    recording = Recording(native.graph, [], bound, (), tuple(symbols), _outputs, frozenset(), None, None)
    unforked = (thread_counter(), thread_counter)
    return whole_call(guarded([Guard(test, None, 0) for test in tests]), recording, native, [unforked])


def _outputs(_: Any, outputs: list[Any]) -> list[Any]:
    return outputs
