"""Compile an archive's graph for this CPU. Only this imports the compiler, and only when it is called."""

import importlib.util
import os
from collections.abc import Collection

from drypoint._errors import ArchiveError
from drypoint.ir.signature import Interface
from drypoint.runtime.format.archive import EntryPoint
from drypoint.runtime.format.code import Code, why_unusable
from drypoint.system import cpus


def rebuilt(program: EntryPoint, interface: Interface, frozen: Collection[str], asked: bool) -> tuple[Code, bytes]:
    """The code, and the thread pool's. `frozen` are the targets of the weights to pack."""
    if not _has_llvmlite():
        problem = "rebuild=True compiles the graph, which needs llvmlite" if asked else _no_code(program)
        raise ArchiveError(f"{problem}. With `pip install llvmlite`, the code is rebuilt as the file is loaded.")
    from drypoint.backend.cross_compile import code_for, pool_for, this_platform
    from drypoint.passes.graph.bounds_checks import check_bounds

    graph, where = program.graph(interface), this_platform()
    program.weights(graph, interface)  # before the slow part
    try:
        return code_for(check_bounds(graph), interface, where, frozen), pool_for(where)
    except Exception as error:
        raise ArchiveError(f"the graph cannot be compiled: {type(error).__name__}: {str(error)[:400]}") from error


def _has_llvmlite() -> bool:
    try:
        return importlib.util.find_spec("llvmlite") is not None
    except (ImportError, ValueError):
        return False


def _no_code(program: EntryPoint) -> str:
    held = ", ".join(f"{entry} {why_unusable(program, entry)}".strip() for entry in program.code) or "none"
    forced = os.environ.get("DRYPOINT_CPU")
    system = cpus.default_system()
    here = cpus.machine_label(cpus.machine(), system) + (f" with DRYPOINT_CPU={forced}" if forced else "")
    return (
        f"the archive has no code for this CPU ({here}); it has {held}. "
        f'Save it again with targets=["default", "{system}-{forced or cpus.machine()}"], or let it be compiled here'
    )
