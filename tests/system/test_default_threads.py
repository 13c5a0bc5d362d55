"""The default number of threads, under CPU quotas and OpenMP's binding."""

import os

import pytest

from drypoint.system import cpus
from tests.helpers import run_python


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


CONTAINER = "33 32 0:30 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
SYSTEMS = [
    ("", "", {}, 16),
    ("0::/", "", {"cpu.max": "max 100000"}, 16),
    ("0::/", "", {"cpu.max": "250000 100000"}, 3),
    ("0::/a/b/c", "", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "600000 100000", "a/b/c/cpu.max": "max 1"}, 4),
    ("0::/a/b", "", {"a/b/cpu.max": "1000 100000", "other/cpu.max": "200000 100000"}, 1),
    ("3:cpuset:/x\n1:cpu:/a/b\n0::/", "", version_1("cpu/a", 500000) | version_1("cpu/a/b", -1), 5),
    ("3:cpuset:/x\n1:cpu:/", "", version_1("cpu/x", 100000) | version_1("cpu", -1), 16),
    ("4:cpu,cpuacct:/docker/a", CONTAINER, version_1("cpu,cpuacct", 200000), 2),
    ("4:cpu,cpuacct:/docker/a/job", CONTAINER, version_1("cpu,cpuacct/job", 700000), 7),
]


@pytest.mark.parametrize(("groups", "mounts", "limits", "expected"), SYSTEMS)
def test_the_least_quota_above_the_process_counts(groups, mounts, limits, expected, monkeypatch):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in limits.items()}
    files |= {"/proc/self/cgroup": groups, "/proc/self/mountinfo": mounts}
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cpus, "system_file", lambda path: files.get(path, ""))
    monkeypatch.setattr(cpus, "allowed_processors", lambda: set(range(16)))
    assert cpus.default_threads() == expected


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_openmps_binding_narrows_neither_the_default_nor_our_workers(monkeypatch):
    code = """
        import ctypes, importlib.util, os, pathlib, platform
        from drypoint.codegen import build_object
        from drypoint.codegen.pool import pool_text
        from drypoint.runtime.native.threads import Pool
        from drypoint.system.cpus import default_threads

        processors, before = os.sched_getaffinity(0), default_threads()
        torch = pathlib.Path(importlib.util.find_spec("torch").origin).parent
        ctypes.CDLL(next(torch.parent.glob("torch*/**/libgomp*")))
        assert os.sched_getaffinity(0) < processors
        assert default_threads() == before
        others = set(os.listdir("/proc/self/task"))
        Pool(lambda: build_object(pool_text(platform.machine())), 0).reserve(2)
        [worker] = set(os.listdir("/proc/self/task")) - others
        assert os.sched_getaffinity(int(worker)) == processors
    """
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run_python(code, OMP_PROC_BIND="true")
