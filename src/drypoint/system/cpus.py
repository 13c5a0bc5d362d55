"""The names that users give to kinds of CPU and to systems, and the processors that this process may run on."""

import contextlib
import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator

from drypoint.system import windows

_OTHER_NAMES = {"arm64": "aarch64", "neon": "aarch64", "amd64": "x86_64", "x86-64": "x86_64"}
_BASELINES = {"x86_64": "portable", "aarch64": "neon"}
_SYSTEMS = ("linux", "windows")
_IDLE_WORDS = ("pc", "unknown", "gnu", "msvc")  # in LLVM's names for platforms
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def machine() -> str:
    """This machine's architecture, by Linux's name for it."""
    return _OTHER_NAMES.get(platform.machine().lower(), platform.machine())


def default_system() -> str:
    """The system that code is generated for unless another is named. Where none runs, as on macOS, it is Linux."""
    return "windows" if sys.platform == "win32" else "linux"


def machine_label(architecture: str, system: str) -> str:
    """The `machine` of an archive's code. A runtime takes only its own, so it never runs another system's."""
    return architecture if system == "linux" else f"{system}_{architecture}"


def split_name(name: str) -> tuple[str, str | None]:
    """The CPU, in its one spelling, and the system if any, in a name such as `arm64` or `windows-avx2`."""
    words = name.lower().split("-")
    cpu = "-".join(word for word in words if word not in (*_SYSTEMS, *_IDLE_WORDS)) or "default"
    return _OTHER_NAMES.get(cpu, cpu), next((word for word in words if word in _SYSTEMS), None)


def forced_target() -> str | None:
    """The name of the code generator's target that `DRYPOINT_CPU` asks for. None leaves the choice to us."""
    name, _ = split_name(os.environ.get("DRYPOINT_CPU", ""))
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


def default_threads() -> int:
    """`OMP_NUM_THREADS`, else one for each physical core that this process may use, within its CPU quotas."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    if sys.platform == "win32":
        return windows.physical_cores()
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({system_file(topology.format(cpu)) or cpu for cpu in allowed_processors()})
    return min([cores, *_quotas()])


def _quotas() -> Iterator[int]:
    """The limit, in whole CPUs, of each control group that this process is in, directly or through a subgroup."""
    for folder in _control_groups():
        version_1 = [system_file(f"{folder}/cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
        match system_file(f"{folder}/cpu.max").split() or version_1:
            case quota, period if quota.isdecimal() and period.isdecimal():  # no limit is "max" or "-1"
                yield math.ceil(int(quota) / int(period))


def _control_groups() -> Iterator[str]:
    """The folders of this process's groups for the CPU, in either version of cgroups, and those above them."""
    mounts = [line.split() for line in system_file("/proc/self/mountinfo").splitlines()]
    tops = {mount_point: top for _, _, _, top, mount_point, *_ in mounts}  # a container may see only its own part
    for line in system_file("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            for mount_point in {f"/sys/fs/cgroup/{name}".rstrip("/") for name in (controllers, "cpu")}:
                steps = group.removeprefix(tops.get(mount_point, "/")).strip("/").split("/")
                yield from ("/".join([mount_point, *filter(None, steps[:depth])]) for depth in range(len(steps) + 1))


def system_file(path: str) -> str:
    """The text of a file under /proc or /sys. It is empty if there is none."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""
