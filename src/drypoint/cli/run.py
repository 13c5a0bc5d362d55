"""`drypoint run`."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from drypoint import runtime
from drypoint.cli.array_files import check_output, read_inputs, write_file
from drypoint.cli.terminal import CommandError, Progress, printable
from drypoint.ir.signature import ConstantArgument, Interface, TensorArgument
from drypoint.runtime.arrays import converted, from_raw, raw_view
from drypoint.runtime.format.archive import Archive
from drypoint.runtime.format.safetensors import Stored
from drypoint.runtime.native.profile import profile
from drypoint.runtime.ports import output_names

_BENCH_SECONDS, _BENCH_CALLS = 1.0, 5


def main(options: argparse.Namespace) -> None:
    progress, start = Progress(), time.perf_counter()
    if options.rebuild:
        progress("compiling the graph")
    settings = {name: getattr(options, name) for name in ("threads", "pack", "mmap", "verify", "rebuild")}
    model = runtime.load(options.archive, **settings)
    entry = options.entry or model.keys()[0]
    if entry not in model or (len(model) > 1 and not options.entry):
        raise CommandError(f"choose an entry point with --entry: {', '.join(model)}")
    model = model[entry]
    loading, interface = time.perf_counter() - start, model._entry.interface
    every_name = zip(output_names(interface.call_spec.out_spec), interface.user_outputs)
    names = [name for name, spec in every_name if spec.arg.in_graph]
    if options.output:
        check_output(options.output, len(names))
    items = options.inputs + options.input
    leaves = _examples(options.archive, entry, interface) if options.bench and not items else _leaves(items, interface)
    leaves = _converted(leaves, model)
    arrays = dict(zip(names, model._flat(leaves)))
    if options.output:
        write_file(options.output, arrays)
    for name, array in arrays.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}")
        if not options.output and not options.bench:
            print(np.array2string(array, threshold=50))
    if options.bench:
        progress("timing")
        print(f"load: {loading * 1e3:.1f} ms\n{_timed(lambda: model._flat(leaves))}")
        print(printable(str(profile(model._entry.executable) or "")))


def _leaves(items: list[str], interface: Interface) -> list[Any]:
    """An input goes by its path in the arguments, or by its name in the graph. Constants need not be given."""
    paths = [path for name, tree in interface.arguments.items() for path in tree.paths(name)]
    arguments = dict(zip(paths, (spec.arg for spec in interface.user_inputs)))
    fixed = {path: arg.value for path, arg in arguments.items() if isinstance(arg, ConstantArgument)}
    names = [*(path for path in paths if path not in fixed), *fixed]
    given = fixed | read_inputs(items, names, {arg.name: path for path, arg in arguments.items()})
    if missing := [path for path in paths if path not in given]:
        raise CommandError(f"no value for {', '.join(missing)}; give one as {missing[0]}=FILE.npy")
    return [given[path] for path in paths]


def _converted(leaves: list[Any], model: runtime.Model) -> list[Any]:
    """Each array in its input's dtype, if its numbers fit that. A file's dtype is often just NumPy's default."""
    dtypes = {spec.arg.name: dtype for spec, dtype in zip(model._entry.specs, model._entry.dtypes)}
    return [
        converted(leaf, dtypes[spec.arg.name])
        if isinstance(spec.arg, TensorArgument) and isinstance(leaf, np.ndarray)
        else leaf
        for spec, leaf in zip(model._entry.interface.user_inputs, leaves)
    ]


def _examples(path: str, entry: str, interface: Interface) -> list[Any]:
    examples = Archive(path, mapped=True).entry_points()[entry].examples(interface)
    if examples is None:
        return _leaves([], interface)
    leaves = [from_raw(raw_view(x).copy(), x.dtype) if isinstance(x, Stored) else x for x in examples]
    return [
        leaf if isinstance(spec.arg, TensorArgument | ConstantArgument) else leaf.item()
        for spec, leaf in zip(interface.user_inputs, leaves)
    ]


def _timed(call: Callable[[], object]) -> str:
    times: list[float] = []
    end = time.perf_counter() + _BENCH_SECONDS
    while len(times) < _BENCH_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return f"call: median {statistics.median(times):.4g} ms, fastest {min(times):.4g} ms, over {len(times)} calls"
