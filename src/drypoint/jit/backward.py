"""One stage of a backward pass as one table of the native entry: tests of its inputs, allocation and the kernels."""

from typing import Any

from drypoint.capture.dtypes import IN_MEMORY
from drypoint.capture.python.sources import Guard, Source, items
from drypoint.capture.recording import Recording
from drypoint.execution.native import Native, thread_counter
from drypoint.ir import strides as layout
from drypoint.jit.entry import Entry, guarded, machine
from drypoint.jit.shortcut import ShapeSources, whole_call


def backward_shortcut(native: Native) -> Entry | None:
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
    wanted = items([items(addresses), items([]), items([*symbols.values()])])
    recording = Recording(native.graph, [], wanted, tuple(symbols), _outputs, frozenset(), None, None)
    unforked = (thread_counter(), thread_counter)
    return whole_call(guarded([Guard(test, None, 0) for test in tests]), recording, native, [unforked])


def _outputs(_: Any, outputs: list[Any]) -> list[Any]:
    return outputs
