"""An archive's code: what is stored beside the object file, and which CPU's code to use."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from drypoint._errors import ArchiveError
from drypoint.ir import graph as graphs
from drypoint.ir import plan as plans
from drypoint.ir import sizes
from drypoint.ir.graph import Graph
from drypoint.ir.plan import Image, Plan
from drypoint.runtime.format import records
from drypoint.runtime.format.archive import GRAPH, CodeEntry, EntryPoint
from drypoint.system.cpus import default_system, forced_target, machine, machine_label
from drypoint.system.features import cpu_features

# Counts the changes to how code is called: the frame, the table of steps, the pool, and the meaning of a plan's
# records. Stored code with another number is not run, but rebuilt from the graph.
ABI = 1
# Counts the faults in generated code that have been mended. Older code is still run where they cannot touch it.
REVISION = 1
POOL = "pool.o"
# In the AVX-512 code of revision 0, a value that was truncated and stored to the last element of a row could be
# stored at its width before the truncation, past the row's end. These are the types that values are truncated to.
_TRUNCATED_TYPE = re.compile(rb"\b(?:b?f16|[iu](?:8|16|32))\s*\[")
_KINDS = records.kinds_in(sizes, graphs, plans)


class Code(NamedTuple):
    """`ports` has the graph's inputs and symbols, and as keys its mutations. It need not have the nodes.

    `setup_kernels` has, for each kernel of the plan's setup, a digest of it and the positions of the addresses that it
    writes. Only a file with several entry points stores that.
    """

    ports: Graph
    plan: Plan
    image: Image
    setup_kernels: Mapping[int, tuple[str, tuple[int, ...]]] = {}

    def files(self, build: str) -> dict[str, bytes]:
        inputs = [(port.value.name, port.value.type, port.value in self.ports.mutations) for port in self.ports.inputs]
        described = (inputs, self.ports.symbols, dataclasses.replace(self.plan, kernels=[]), self.image.launches)
        text = records.encode((*described, self.setup_kernels) if self.setup_kernels else described, _KINDS)
        return {f"{build}.o": self.image.code, f"{build}.json": text}

    def inputs_read(self) -> set[int]:
        """The positions of the inputs that some step reads or writes."""
        steps = (*self.plan.setup, *self.plan.steps)
        words = {address.word for step in steps for address in plans.addresses_of(step)}
        return {number for number in range(len(self.ports.inputs)) if plans.HEADER + number in words}


def read_code(program: EntryPoint, entry: CodeEntry, pack: bool) -> Code:
    build = "packed" if pack and entry.packed else "plain"
    name = entry.member(f"{build}.json")
    text = program.read(name)
    try:
        inputs, symbols, plan, launches, *rest = records.decode(text, _KINDS)
    except (ValueError, TypeError) as error:
        raise ArchiveError(f"{name} is not valid: {error}") from None
    ports = Graph("", symbols=symbols)
    for name, type, mutated in inputs:
        value = ports.add_input(name, type)
        if mutated:
            ports.mutations[value] = value
    return Code(ports, plan, Image(program.read(entry.member(f"{build}.o")), launches), *rest[:1])


def why_unusable(program: EntryPoint, entry: CodeEntry) -> str:
    """Why this release runs that code on no CPU, as words to follow its name. Empty if it does run it."""
    if entry.abi != ABI:
        return "from another release"
    if entry.revision < 1 and "avx512f" in entry.features and _TRUNCATED_TYPE.search(program.read(GRAPH)):
        return "from a release whose AVX-512 code could write past a tensor"
    return ""


def best_entry(program: EntryPoint) -> CodeEntry | None:
    """The one that `DRYPOINT_CPU` names, else the one that uses the most of this CPU."""
    usable = [
        entry
        for entry in program.code
        if entry.machine == machine_label(machine(), default_system()) and cpu_features() >= set(entry.features)
        if forced_target() in (None, entry.cpu) and not why_unusable(program, entry)
    ]
    return max(usable, key=lambda entry: len(entry.features), default=None)
