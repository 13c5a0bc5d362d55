"""The one thread pool of a process: the OpenMP that it has already (torch's), or else a generated one."""

import contextlib
import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator

from drypoint._cpus import allowed_processors
from drypoint.runtime.native.elf import Library, c_library

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that the kernel keeps for a process


def default_threads() -> int:
    """`OMP_NUM_THREADS`, else one for each physical core that this process may use, within its CPU quotas."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_contents(topology.format(cpu)) or cpu for cpu in allowed_processors()})
    return min([cores, *_quotas()])


def _quotas() -> Iterator[int]:
    """The limit, in whole CPUs, of each control group that this process is in, directly or through a subgroup."""
    for folder in _control_groups():
        version_1 = [_contents(f"{folder}/cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
        match _contents(f"{folder}/cpu.max").split() or version_1:
            case quota, period if quota.isdecimal() and period.isdecimal():  # no limit is "max" or "-1"
                yield math.ceil(int(quota) / int(period))


def _control_groups() -> Iterator[str]:
    """The folders of this process's groups for the CPU, in either version of cgroups, and those above them."""
    mounts = [line.split() for line in _contents("/proc/self/mountinfo").splitlines()]
    tops = {mount_point: top for _, _, _, top, mount_point, *_ in mounts}  # a container may see only its own part
    for line in _contents("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            for mount_point in {f"/sys/fs/cgroup/{name}".rstrip("/") for name in (controllers, "cpu")}:
                steps = group.removeprefix(tops.get(mount_point, "/")).strip("/").split("/")
                yield from ("/".join([mount_point, *filter(None, steps[:depth])]) for depth in range(len(steps) + 1))


def _contents(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read().decode("ascii", "replace")
    return ""


def may_be_forked() -> bool:
    """Whether this process is a child of `fork` that has run no other program since, or the system does not say."""
    flags = _contents("/proc/self/stat").rpartition(")")[2].split()[6:7]
    return not flags or bool(int(flags[0]) & _FORKED_WITHOUT_EXEC)


def _openmp() -> int:
    """OpenMP's threads do not survive a fork, and a child that asks for them hangs."""
    if may_be_forked() or not hasattr(c_library(), "GOMP_parallel"):
        return 0
    return ctypes.cast(c_library().GOMP_parallel, ctypes.c_void_p).value or 0


class Pool:
    """`parallel` is the address to give to an `Executable`. Workers start when they are first needed, and never end."""

    def __init__(self, code: Callable[[], bytes], openmp: int) -> None:
        self._lock, self._worker, self.threads = threading.Lock(), 0, 1
        self.parallel = openmp
        if not openmp:
            library = Library(code())
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers are in this code as the interpreter ends
            self.parallel, self._worker = library.symbols["parallel"], library.symbols["worker"]

    @property
    def is_current(self) -> bool:
        """False in a forked child, for its parent's pool."""
        return self is _Process.pool

    def reserve(self, threads: int) -> None:
        """If the system has no more threads to give, those that there are do the work."""
        if self._worker and self.threads < threads:
            with self._lock:
                mask = sum(1 << cpu for cpu in allowed_processors())  # the caller may be bound to one core
                affinity = mask.to_bytes(8 * (mask.bit_length() // 64 + 1), "little")
                for _ in range(self.threads, threads):
                    worker = ctypes.c_ulong()
                    if c_library().pthread_create(ctypes.byref(worker), None, ctypes.c_void_p(self._worker), None) == 0:
                        c_library().pthread_setaffinity_np(worker, ctypes.c_size_t(len(affinity)), affinity)
                    self.threads += 1


class _Process:
    pool: Pool | None = None
    forked = False
    lock = threading.RLock()

    @classmethod
    def after_fork(cls) -> None:
        cls.pool, cls.forked, cls.lock = None, True, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.after_fork)


def lock() -> "threading.RLock":
    """One that no thread of a parent process can be holding."""
    return _Process.lock


def pool(code: Callable[[], bytes]) -> Pool:
    """`code` gives the object code of `codegen.pool`, if it is needed. A forked child has a pool of its own."""
    if _Process.pool is None:
        with _Process.lock:
            _Process.pool = _Process.pool or Pool(code, 0 if _Process.forked else _openmp())
    return _Process.pool
