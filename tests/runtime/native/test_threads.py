import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest

from drypoint.codegen import build_object
from drypoint.codegen.pool import host_pool_text
from drypoint.codegen.targets import TARGETS
from drypoint.runtime.native.elf import Library
from drypoint.runtime.native.threads import Pool
from drypoint.system import features
from drypoint.system.cpus import default_threads, machine

# Each thread counts itself in, waits for `expected` to have come, and counts itself out: [in, out, expected].
MEET = """
declare i32 @sched_yield()
define void @meet(ptr %in) {
entry:
  %out = getelementptr i64, ptr %in, i64 1
  %limit = getelementptr i64, ptr %in, i64 2
  %expected = load i64, ptr %limit
  atomicrmw add ptr %in, i64 1 seq_cst
  br label %wait
wait:
  %turn = phi i64 [0, %entry], [%next, %spin]
  %come = load atomic i64, ptr %in seq_cst, align 8
  %few = icmp slt i64 %come, %expected
  %patient = icmp slt i64 %turn, 20000000
  %again = and i1 %few, %patient
  br i1 %again, label %spin, label %exit
spin:
  call i32 @sched_yield()
  %next = add i64 %turn, 1
  br label %wait
exit:
  atomicrmw add ptr %out, i64 1 seq_cst
  ret void
}
"""


@pytest.fixture(scope="module")
def meet():
    pool, library = Pool(lambda: build_object(host_pool_text()), 0), Library(build_object(MEET))
    pool.reserve(4)
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)(pool.parallel)

    def run(threads, expected):
        counts = (ctypes.c_int64 * 3)(0, 0, expected)
        parallel(library.symbols["meet"], counts, threads, 0)
        return counts[0], counts[1]

    return run


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_workers_wake_and_no_more_join_than_were_asked_for(meet, threads):
    for _ in range(3):
        time.sleep(0.02)  # long enough for them to fall asleep
        assert meet(threads, threads) == (threads, threads)


def test_a_region_ends_only_when_all_who_joined_have_left_it(meet):
    with ThreadPoolExecutor(3) as callers:
        counts = [pair for part in callers.map(lambda _: [meet(3, 1) for _ in range(3000)], range(3)) for pair in part]
    assert all(1 <= came == left <= 3 for came, left in counts)


def test_the_default_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert default_threads() == 5
    monkeypatch.setenv("OMP_NUM_THREADS", "none")
    assert default_threads() >= 1


@pytest.mark.skipif(machine() != "x86_64", reason="asks an x86 CPU")
def test_features_are_those_that_llvm_finds():
    known = {name for bits in features.FEATURES.values() for name in bits}
    assert known >= {feature for target in TARGETS.values() for feature in target.features} - {"neon", "dotprod"}
    assert features.cpu_features() == {name for name in known if llvm.get_host_cpu_features()[name]}
