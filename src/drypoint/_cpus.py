"""The names that users give to kinds of CPU, and the processors that this process may run on."""

import ctypes
import os
import platform
import re

_OTHER_NAMES = {"arm64": "aarch64", "neon": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}
_BASELINES = {"x86_64": "portable", "aarch64": "neon"}
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def machine() -> str:
    """This machine's architecture, by Linux's name for it."""
    return _OTHER_NAMES.get(platform.machine().lower(), platform.machine())


def usual_name(name: str) -> str:
    """The one spelling of a name that `save` takes: `aarch64` for `arm64` or `aarch64-linux-gnu`."""
    short = name.lower().removesuffix("-gnu").removesuffix("-linux").removesuffix("-unknown")
    return _OTHER_NAMES.get(short, short)


def forced_target() -> str | None:
    """The name of the code generator's target that `DRYPOINT_CPU` asks for. None leaves the choice to us."""
    name = usual_name(os.environ.get("DRYPOINT_CPU") or "default")
    if name == "default":
        return None
    return _BASELINES.get(name, "portable") if name == machine() else name


def allowed_processors() -> set[int]:
    """The processors for this process's threads.

    Under `OMP_PROC_BIND`, merely loading OpenMP binds the thread to one of its places, and new threads inherit that.
    Such a thread's own affinity says nothing of the process, but the places together do.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    places = _openmp_places() if any(name in os.environ for name in _BINDING) else []
    return own.union(*places) if own in places else own


def _openmp_places() -> list[set[int]]:
    """The places of each OpenMP library that is loaded. Packages such as scikit-learn bring a copy of their own."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            paths = set(re.findall(r" (/.*/lib[gi]?omp[^/\n]*\.so[.\d]*)$", maps.read(), re.MULTILINE))
    except OSError:
        return []
    places = []
    for library in map(ctypes.CDLL, paths):
        for place in range(library.omp_get_num_places() if hasattr(library, "omp_get_num_places") else 0):
            processors = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, processors)
            places.append(set(processors))
    return places
