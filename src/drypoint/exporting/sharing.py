"""Find the tensors that the programs of one archive share, and refuse state that they cannot share."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from drypoint._errors import ArchiveError
from drypoint.exporting.origins import Derived, Origin, StorageToken, Traces, origin_of
from drypoint.exporting.program import ExportedProgram
from drypoint.runtime.format.archive import is_weight


class Use(NamedTuple):
    """A tensor as one entry point holds it."""

    entry: str
    target: str
    tensor: torch.Tensor
    read: bool
    changed: bool


class SharedTensors(NamedTuple):
    """`tensors` are by their names in the file. `names` gives, for each entry point, that name for each target."""

    tensors: dict[str, torch.Tensor]
    names: dict[str, dict[str, str]]
    changing: set[str]


def alone(entry: str, program: ExportedProgram) -> SharedTensors:
    """The tensors of a program that is saved by itself, each under its own name."""
    ports = [pair for pair in zip(program.graph_signature.ports, program.graph.inputs) if is_weight(pair[0])]
    tensors = {str(spec.target): program.state(spec) for spec, _ in ports}
    changing = {str(spec.target) for spec, port in ports if port.value in program.graph.mutations}
    return SharedTensors(tensors, {entry: {name: name for name in tensors}}, changing)


def share(programs: Mapping[str, ExportedProgram]) -> SharedTensors:
    """Tensors that came from one tensor of a model become one."""
    uses: dict[Origin | Derived, list[Use]] = defaultdict(list)
    for entry, program in programs.items():
        read = program.inputs_read()
        for spec, port in zip(program.graph_signature.ports, program.graph.inputs):
            if is_weight(spec):
                tensor, changed = program.state(spec), port.value in program.graph.mutations
                uses[origin_of(tensor)].append(Use(entry, str(spec.target), tensor, port.value in read, changed))
    _require_whole_tensors(uses)
    for writer, reader in itertools.permutations(programs, 2):
        _require_state_in_tensors(uses, writer, programs[writer].traces, reader, programs[reader].traces)
    shared = SharedTensors({}, {entry: {} for entry in programs}, set())
    for group in uses.values():
        first = next((use for use in group if use.read), group[0])
        numbered = (f"{first.entry}/{first.target}" + "'" * count for count in itertools.count())
        name = next(name for name in itertools.chain([first.target], numbered) if name not in shared.tensors)
        shared.tensors[name] = first.tensor
        for use in group:
            shared.names[use.entry][use.target] = name
            if use.changed:
                shared.changing.add(name)
            if use.read and not _same_contents(use.tensor, first.tensor):
                problem = f"{first.entry} and {use.entry} share {first.target}, but hold different values for it by now"
                warnings.warn(f"drypoint.save: {problem}. The file starts from those of {first.entry}.", stacklevel=4)
    return shared


def _same_contents(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_meta or b.is_meta or a.data_ptr() == b.data_ptr():
        return True
    return torch.equal(*(x.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8) for x in (a, b)))


def _require_whole_tensors(uses: Mapping[Origin | Derived, list[Use]]) -> None:
    """What one entry point changes, another may read only as the same tensor: not as a view of it, nor quantised."""
    changed: dict[StorageToken, list[tuple[Origin, Use]]] = defaultdict(list)
    for origin, group in uses.items():
        if isinstance(origin, Origin):
            changed[origin.memory] += [(origin, use) for use in group if use.changed]
    for origin, group in uses.items():
        readers = [use for use in group if use.read]
        for memory in origin.sources if isinstance(origin, Derived) else [origin.memory]:
            for (written, writer), reader in itertools.product(changed.get(memory, ()), readers):
                start = f"{writer.entry} changes {writer.target}, but {reader.entry} reads {reader.target}, which is"
                if isinstance(origin, Derived):
                    raise ArchiveError(f"{start} a quantised copy of it. Export {reader.entry} without a precision.")
                known_apart = any(use.entry == writer.entry for use in readers)  # its export has checked that
                if not known_apart and max(origin.start, written.start) < min(origin.stop, written.stop):
                    raise ArchiveError(f"{start} another view of its memory. Keep one tensor, and take views in calls.")


def _require_state_in_tensors(
    uses: Mapping[Origin | Derived, list[Use]], writer: str, written: Traces, reader: str, read: Traces
) -> None:
    """What `writer` leaves in the model for `reader` must be in a tensor that its program overwrites."""

    def is_written(origin: Origin | Derived | None) -> bool:
        return origin is not None and any(use.entry == writer and use.changed for use in uses.get(origin, []))

    def is_lost(origin: Origin | Derived) -> bool:
        return not is_written(origin) and any(use.entry == reader and use.read for use in uses.get(origin, []))

    lost = [name for origin, name in written.left_out.items() if is_lost(origin)]
    lost += [
        label for label, replaced, values in written.assigned.values() if values and replaced and is_lost(replaced)
    ]
    if written.may_share_objects_with(read) and not _only_sets_up(written, read):
        for part, (label, replaced, values) in read.among_read(written.assigned).items():
            if (values or read.changes(part)) and not is_written(replaced):
                lost.append(label)
    if lost:
        problem = f"{writer} sets {lost[0]} and {reader} reads it, but their programs do not share it"
        raise ArchiveError(f"{problem}. Keep it in a registered buffer of a fixed shape.")


def _only_sets_up(written: Traces, read: Traces) -> bool:
    """Whether the writer leaves just what the reader itself does, which makes no difference to the reader's program."""
    theirs, own = (
        {part: each.values for part, each in read.among_read(traces.assigned).items() if each.values}
        for traces in (written, read)
    )
    return not read.has_phases and theirs == own
