"""The entry points of an archive, each with the code that is to run it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from drypoint.ir.signature import Foreign, Interface, OutputKind
from drypoint.runtime.format.archive import Archive, EntryPoint, is_weight
from drypoint.runtime.format.code import POOL, Code, best_entry, read_code


class Program(NamedTuple):
    """An entry point, its code for one CPU, and the object code of the thread pool."""

    stored: EntryPoint
    interface: Interface
    code: Code
    pool: bytes

    @property
    def names(self) -> list[str | None]:
        """For each input of the graph, its name in the file if it is a stored tensor."""
        ports = self.interface.signature.ports
        return [self.stored.stored_name(str(spec.target)) if is_weight(spec) else None for spec in ports]


def changing_tensors(entries: Mapping[EntryPoint, Interface]) -> set[str]:
    """The names, in the file, of the tensors that some entry point overwrites."""
    return {
        stored.stored_name(str(spec.target))
        for stored, interface in entries.items()
        for spec in interface.signature.output_specs
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    }


def fixed_targets(stored: EntryPoint, interface: Interface, changing: set[str]) -> set[str]:
    """The targets of an entry point's weights that stay as they are, and so may be packed."""
    targets = (str(spec.target) for spec in interface.signature.ports if is_weight(spec))
    return {target for target in targets if stored.stored_name(target) not in changing}


def choose_code(archive: Archive, pack: bool, rebuild: bool, revive: Callable[[Foreign], Any]) -> dict[str, Program]:
    """The best stored code for this CPU, or else code that is compiled now."""
    entries, programs = archive.entry_points(), {}
    interfaces = {stored: stored.interface(revive) for stored in entries.values()}
    for name, stored in entries.items():
        interface = interfaces[stored]
        if not rebuild and (cpu := best_entry(stored)):
            code, pool = read_code(stored, cpu, pack), stored.read(cpu.member(POOL))
        else:
            from drypoint.runtime.rebuild import rebuilt

            frozen = fixed_targets(stored, interface, changing_tensors(interfaces)) if pack else ()
            code, pool = rebuilt(stored, interface, frozen, asked=rebuild)
        programs[name] = Program(stored, interface, code, pool)
    return programs
