"""Code for an archive: for any of the CPUs that it may carry, with the weights read in place or packed."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from drypoint.backend import RECORD_KINDS, compiled
from drypoint.codegen import build_object, host_target
from drypoint.codegen.pool import pool_text
from drypoint.codegen.targets import TARGETS, runs_here, triple_of
from drypoint.ir import control, kernels
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, Input, Output
from drypoint.ir.integers import is_quantised
from drypoint.ir.kernels import Target
from drypoint.ir.rewrite import rewrite
from drypoint.ir.signature import Interface
from drypoint.runtime.format import records
from drypoint.runtime.format.archive import CodeEntry, is_weight
from drypoint.runtime.format.code import ABI, POOL, REVISION, Code
from drypoint.system.cpus import default_system, machine, machine_label, split_name
from drypoint.system.libraries import runs_native_code


class Platform(NamedTuple):
    machine: str
    target: Target
    system: str = "linux"

    @property
    def triple(self) -> str:
        return triple_of(self.machine, self.system)

    @property
    def label(self) -> str:
        """The `machine` of its code in an archive."""
        return machine_label(self.machine, self.system)

    @property
    def runs_here(self) -> bool:
        return (self.machine, self.system) == (machine(), default_system()) and runs_here(self.target)


PLATFORMS = {
    **{name: Platform("x86_64", target) for name, target in TARGETS.items() if name.startswith("avx")},
    "x86_64": Platform("x86_64", TARGETS["portable"]),
    "aarch64": Platform("aarch64", TARGETS["neon"]),
    "dotprod": Platform("aarch64", TARGETS["dotprod"]),
}
# A quantised program that has code for one of these has code for its successor too.
_WITH_DOT_PRODUCTS = {"avx512": "avx512vnni", "avx2": "avxvnni", "aarch64": "dotprod"}


def this_platform() -> Platform:
    return Platform(machine(), host_target(), default_system())


def platforms(names: str | Iterable[str] | None, graph: Graph) -> list[Platform]:
    """Those that `save`'s `targets` asks for, in an order that does not depend on the caller's."""
    names = ["default"] if names is None else [names] if isinstance(names, str) else names
    chosen = {pair for name in names for pair in _named(str(name), graph)}
    if is_quantised(graph):
        chosen |= {(_WITH_DOT_PRODUCTS[cpu], system) for cpu, system in chosen if cpu in _WITH_DOT_PRODUCTS}
    ordered = sorted(chosen, key=lambda pair: (pair[1], list(PLATFORMS).index(pair[0])))
    return [PLATFORMS[cpu]._replace(system=system) for cpu, system in ordered]


def _named(name: str, graph: Graph) -> list[tuple[str, str]]:
    """The CPUs that a name stands for, each with its system."""
    cpu, system = split_name(name)
    is_arm = machine() == "aarch64" and (system or default_system()) == "linux"
    if cpu == "portable":
        cpu = "aarch64" if is_arm else "x86_64"
    if name and cpu == "default":
        is_for_here = system is None and runs_native_code()
        cpus = [] if is_arm and is_for_here else ["avx512", "avx2", *_with_bfloat16(graph)]
        if is_arm:
            cpus.append("aarch64")
        return [(cpu, system or default_system()) for cpu in cpus]
    if cpu in PLATFORMS and PLATFORMS[cpu].machine == "x86_64":
        return [(cpu, system or default_system())]
    if cpu in PLATFORMS and system != "windows":
        return [(cpu, "linux")]
    systems = "linux or windows; or name both, as in windows-avx2. Arm code is for Linux only"
    raise ValueError(f"{name!r} is not a known target; choose from default, {', '.join(PLATFORMS)}, {systems}")


def _with_bfloat16(graph: Graph) -> list[str]:
    used = any(value.dtype is DType.bf16 for node in every_node(graph) for value in node.inputs)
    return [name for name in PLATFORMS if used and name.endswith("bf16")]


def code_for(graph: Graph, interface: Interface, where: Platform, frozen: Collection[str]) -> Code:
    """Code that packs the weights whose targets are in `frozen`, and reads the others in place.

    Every input and output is row-major. Equal elements stay in their order: there is no torch to ask for its own.
    """
    graph = rewrite(graph, {control.check: [lambda node: [] if node.attrs["message"] == control.TIES else None]})
    inputs = [
        Input(port.value, None, is_weight(spec) and spec.target in frozen)
        for spec, port in zip(interface.signature.ports, graph.inputs)
    ]
    graph = dataclasses.replace(graph, inputs=inputs, outputs=[Output(port.value) for port in graph.outputs])
    plan, image = compiled(graph, where.target, where.triple)
    return Code(graph, plan, image, {step.kernel: _summary(plan.kernels[step.kernel]) for step in plan.setup})


def _summary(kernel: kernels.Kernel) -> tuple[str, tuple[int, ...]]:
    """A digest of a kernel of a plan, and the positions of the addresses that it writes."""
    targets: list[Any] = kernels.written(kernel)
    written = sorted({target.number for target in targets if target.role == "memory"})
    return hashlib.sha256(records.encode(kernel, RECORD_KINDS)).hexdigest(), tuple(written)


def pool_for(where: Platform) -> bytes:
    return build_object(pool_text(where.machine, where.system), (), where.triple)


def entry_for(
    graph: Graph, interface: Interface, where: Platform, frozen: Collection[str], shares: bool
) -> tuple[CodeEntry, dict[str, bytes]]:
    """What the manifest says of a platform's code, and its members. Code that `shares` has others beside it."""
    plain, packed = (code_for(graph, interface, where, targets) for targets in ((), frozen))
    if not shares:
        plain, packed = plain._replace(setup_kernels={}), packed._replace(setup_kernels={})
    differs = plain.plan.setup != packed.plan.setup
    entry = CodeEntry(where.label, where.target.name, where.target.features, ABI, differs, REVISION)
    return entry, plain.files("plain") | (packed.files("packed") if differs else {}) | {POOL: pool_for(where)}
