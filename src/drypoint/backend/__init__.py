"""Private. From a graph to a plan and its object code, through the disk cache. It needs LLVM, but not torch."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable

import llvmlite

from drypoint.backend import cache
from drypoint.backend.images import build_image
from drypoint.codegen import build_object
from drypoint.ir import graph as graphs
from drypoint.ir import kernels, plan, sizes
from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Target
from drypoint.ir.plan import Image, Plan
from drypoint.ir.printer import print_graph
from drypoint.passes import is_printing, make_plan
from drypoint.runtime.format import records
from drypoint.system import cpus, forks

__all__ = ["compiled", "compiled_text"]

RECORD_KINDS = records.kinds_in(sizes, graphs, kernels, plan)


def _compiler_version() -> bytes:
    """A digest of the source that code depends on, so that an edited checkout never reuses stale code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {cpus.machine()} {cpus.default_system()}".encode())
    root = os.path.dirname(os.path.dirname(__file__))
    for package in ("ir", "passes", "codegen", "backend", "jit/guards", "runtime/format"):
        for folder, _, names in sorted(os.walk(os.path.join(root, package))):
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(os.path.join(folder, name), "rb") as source:
                    digest.update(source.read())
    return digest.digest()


# Taken as the compiler is imported. Where its source is not in plain files, nothing is cached.
_VERSION = _compiler_version() if os.path.isfile(__file__) and __file__.endswith(".py") else None


def compiled_text(write: Callable[[], str]) -> bytes:
    """The object code for the LLVM text that `write`, a function of `codegen`, always gives."""
    key = _VERSION and hashlib.sha256(_VERSION + f"{write.__module__} {write.__name__}".encode()).hexdigest()
    if key and (entry := cache.read(key)):
        return entry
    with forks.excluded:
        code = build_object(write())
    if key:
        cache.write(key, code)
    return code


def compiled(graph: Graph, target: Target, triple: str = "") -> tuple[Plan, Image]:
    """`triple` is LLVM's name for a platform other than this one."""
    key = _VERSION and hashlib.sha256(_VERSION + f"{target} {triple}\n{print_graph(graph)}".encode()).hexdigest()
    if key and not is_printing() and (entry := cache.read(key)):
        with contextlib.suppress(ValueError, zlib.error):
            return records.decode(zlib.decompress(entry), RECORD_KINDS)
    made = make_plan(graph, target)
    with forks.excluded:
        result = made, build_image(made.kernels, target, triple)
    if key:
        with contextlib.suppress(TypeError):  # a plan that holds more than plain data is good for this process only
            cache.write(key, zlib.compress(records.encode(result, RECORD_KINDS), 1))
    return result
