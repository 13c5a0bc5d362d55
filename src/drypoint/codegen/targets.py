"""The CPUs that code is generated for, and their tile sizes."""

import functools
import os

from drypoint.ir.kernels import Target
from drypoint.system.cpus import allowed_processors, forced_target
from drypoint.system.features import cpu_features
from drypoint.system.libraries import LoadError

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")

# A tile needs rows * vectors accumulators, `vectors` registers for operands, and one for the broadcast. Best first.
TARGETS = {
    "avx512bf16": Target("avx512bf16", (*_VNNI, "avx512bf16"), 64, rows=6, vectors=4, depth=384, pairs=True),
    "avx512vnni": Target("avx512vnni", _VNNI, 64, rows=6, vectors=4, depth=384),
    "avx512": Target("avx512", _AVX512, 64, rows=6, vectors=4, depth=384, rows8=4),
    "avxvnni": Target("avxvnni", (*_AVX2, "avxvnni"), 32, rows=6, vectors=2, depth=768),
    "avx2": Target("avx2", _AVX2, 32, rows=6, vectors=2, depth=768, rows8=4),
    "dotprod": Target("dotprod", ("neon", "dotprod"), 16, rows=6, vectors=4, depth=384, rows8=4, rows16=4),
    "neon": Target("neon", ("neon",), 16, rows=6, vectors=4, depth=384, rows8=2, rows16=4),
    "portable": Target("portable", (), 16, rows=4, vectors=2, rows8=2, rows16=2),
}


def triple_of(machine: str, system: str) -> str:
    """LLVM's name for a platform. Code for Windows has its calling convention and stack probes, but in an ELF file."""
    return f"{machine}-pc-windows-msvc-elf" if system == "windows" else f"{machine}-unknown-linux-gnu"


@functools.cache
def runs_here(target: Target) -> bool:
    try:
        return cpu_features() >= set(target.features)
    except LoadError:  # loading the code will say why
        return not target.features


@functools.cache
def _cores() -> int:
    return min(max(len(allowed_processors()), 2), 32)


def host_target() -> Target:
    """The one that `DRYPOINT_CPU` names, else the best that this CPU runs."""
    usable = {name: target for name, target in TARGETS.items() if runs_here(target)}
    name = forced_target() or next(iter(usable))
    if name not in usable:
        is_known = name in TARGETS or name in ("x86_64", "aarch64")
        problem = "needs instructions that this CPU lacks" if is_known else "is not a known CPU"
        raise ValueError(f"DRYPOINT_CPU={os.environ['DRYPOINT_CPU']} {problem}; choose from {', '.join(usable)}")
    return usable[name]._replace(cores=_cores())
