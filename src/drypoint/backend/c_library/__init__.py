"""From an archive to a C header and a static library. The kernels and the driver are those that Python runs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from drypoint._errors import ArchiveError
from drypoint.backend.c_library.calls import Compiled, EntryWriter, Temporaries
from drypoint.backend.c_library.handles import write_lifetime
from drypoint.backend.c_library.header import OWN_NAMES, function_names, header_text
from drypoint.backend.c_library.memory import write_grow
from drypoint.backend.c_library.objects import Member, with_contents, with_prefix
from drypoint.backend.c_library.state import Tensors
from drypoint.backend.c_library.threads import Workers
from drypoint.backend.c_library.writer import Library
from drypoint.backend.cross_compile import PLATFORMS, Platform, code_for, platforms
from drypoint.codegen import build_object
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import host_calls
from drypoint.ir.graph import Graph
from drypoint.ir.plan import ALIGNMENT
from drypoint.runtime.callbacks import operator_name
from drypoint.runtime.format.archive import Archive, EntryPoint, is_weight
from drypoint.runtime.format.safetensors import Stored
from drypoint.runtime.programs import changing_tensors, fixed_targets
from drypoint.system import cpus

_FAR = 1 << 30  # bytes of data from which it must not lie between the code and the variables


class Built(NamedTuple):
    """A header's text, the members of the static library, and the names of the CPUs that it has code for."""

    header: str
    members: Sequence[Member]
    cpus: Sequence[str]


def build(
    archive: Archive, name: str, targets: Sequence[str] | None, pack: bool, progress: Callable[[str], None]
) -> Built:
    """Compile an archive's verified graphs. `targets` are as for `save`; by default they are the archive's own."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot start the names of C functions; use a letter, then letters, digits and _")
    points = archive.entry_points()
    interfaces = {point: point.interface() for point in points.values()}
    graphs = {point: point.graph(interface) for point, interface in interfaces.items()}
    for label, point in points.items():
        _require_no_python(label, graphs[point])
    chosen, changing = _platforms(targets, graphs), changing_tensors(interfaces)
    entries, stored = [], dict[str, Stored]()
    for (label, point), function in zip(points.items(), function_names(name, points)):
        graph, interface, code = graphs[point], interfaces[point], []
        weights = {point.stored_name(target): tensor for target, tensor in point.weights(graph, interface).items()}
        for where in chosen:
            progress(f"compiling {label} for {where.machine} {where.target.name}")
            code.append(code_for(graph, interface, where, fixed_targets(point, interface, changing) if pack else ()))
        names = [point.stored_name(str(x.target)) if is_weight(x) else None for x in interface.signature.ports]
        read = {names[number] for each in code for number in each.inputs_read()}
        stored |= {key: tensor for key, tensor in weights.items() if key in read or key in changing}
        entries.append(Compiled(label, function, graph, interface, names, code))
    progress("writing the library")
    labels = [f"{where.machine}-{where.target.name}" for where in chosen]
    members = _members(Library(name, chosen[0].machine), chosen, entries, stored, changing)
    return Built(header_text(name, entries, labels), members, labels)


def _require_no_python(entry: str, graph: Graph) -> None:
    if operators := sorted({operator_name(node.attrs["target"]) for node in host_calls(graph)}):
        problem = f"{entry} needs Python to run {', '.join(operators)}, so it cannot be a C library"
        raise ArchiveError(f"{problem}. Write those with operators that have native code, and export it again.")
    for value in (*(port.value for port in graph.inputs), *graph.results()):
        if value.dtype is DType.obj:
            raise ArchiveError(f"{entry} has the Python object {value.name}, so it cannot be a C library")


def _platforms(targets: Sequence[str] | None, graphs: Mapping[EntryPoint, Graph]) -> list[Platform]:
    """Those that are asked for, else the archive's for this machine, else its others, else the default ones."""
    if not targets:
        held = {(cpu.machine, cpu.cpu) for point in graphs for cpu in point.code}
        known = {name: where for name, where in PLATFORMS.items() if (where.machine, where.target.name) in held}
        here = [name for name, where in known.items() if where.machine == cpus.machine()]
        default = "aarch64" if cpus.machine() == "aarch64" else "linux"
        targets = [f"linux-{name}" for name in here or known] or [default]
    chosen = list(dict.fromkeys(where for graph in graphs.values() for where in platforms(targets, graph)))
    if len({where.machine for where in chosen}) > 1:
        raise ValueError("a library is for one machine; build one for x86-64 and another for Arm")
    if any(where.system != "linux" for where in chosen):
        raise ValueError("C libraries are built only for Linux; name a target such as linux-avx2")
    return chosen


def _members(
    library: Library,
    chosen: Sequence[Platform],
    entries: Sequence[Compiled],
    stored: Mapping[str, Stored],
    changing: Iterable[str],
) -> list[Member]:
    """The functions that users call, an object of kernels for each entry point and CPU, and last the data."""
    name, triple = library.name, chosen[0].triple
    tensors, workers, temporaries = Tensors(library, stored, changing), Workers(library), Temporaries(library, entries)
    writers = [EntryWriter(library, entry, tensors, temporaries) for entry in entries]
    kernels, openers, shared_words, ends = [], list[list[str]](), library.words, []
    for cpu in range(len(chosen)):
        library.words, constants = shared_words, dict[str, int]()  # a handle holds the part of only one CPU
        openers.append([])
        for number, (entry, writer) in enumerate(zip(entries, writers)):
            prefix = f"{library.prefix}{number}.{cpu}."
            kernels.append(with_prefix(entry.code[cpu].image.code, prefix))
            openers[cpu].append(writer.add_cpu(entry.code[cpu], prefix, constants))
        ends.append(library.words)
    library.words = max(ends)
    for writer in writers:
        writer.write_function()
    write_grow(library)
    tensors.write_seed(f"{name}_seed")
    tensors.write_reset(f"{name}_reset", f"{name}_seed")
    tensors.write_readers(f"{name}_state", f"{name}_state_name", _readable(entries, stored))
    write_lifetime(library, [where.target for where in chosen], openers, tensors, workers)
    public = [*(f"{name}_{own}" for own in OWN_NAMES if own != "model"), *(entry.function for entry in entries)]
    section = ".lrodata" if sum(map(len, library.data)) >= _FAR else ".rodata"
    blank = f'@{library.prefix}data = hidden constant i8 0, section "{section}", align {ALIGNMENT}'
    data = with_contents(build_object(blank, (), triple), f"{library.prefix}data", library.data)
    return [Member([build_object(library.module.text(), (), triple)], public), *kernels, data]


def _readable(entries: Sequence[Compiled], stored: Mapping[str, Stored]) -> dict[str, str]:
    """The stored tensor for each name that users may ask for. Names are as in `Model.state_dict`."""
    names: dict[str, str] = {}
    for entry in entries:
        for spec, key in zip(entry.interface.signature.ports, entry.names):
            if key is not None and key in stored:
                for name in (str(spec.target), *spec.aliases):
                    if names.setdefault(name, key) != key:
                        names[f"{entry.name}/{name}"] = key
    return names
