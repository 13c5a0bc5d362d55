import _thread
import functools
import gc
import os
import tempfile

import pytest

# Before torch is imported: spinning OpenMP threads starve the other workers, and the tests' own threads and children.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
_cache = tempfile.TemporaryDirectory(prefix="drypoint-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share the cache of the process that starts them
    os.environ["DRYPOINT_CACHE_DIR"] = _cache.name
os.environ.pop("DRYPOINT_DISABLE", None)

# A worker has a thread of its own for its messages. Were that counted, no test would take the path that a compiled call
# takes in a program with one thread. The new count has no Python frame, which a recording would refuse.
if "PYTEST_XDIST_WORKER" in os.environ:
    _thread._count = functools.partial(next, map(_thread._count().__rsub__, iter(_thread._count, None)))

pytest.register_assert_rewrite("tests.helpers")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking, again and again, all that torch and transformers import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(autouse=True, scope="session")
def _every_pass_is_verified():
    from drypoint import passes
    from tests.stages import verify_after

    passes.observers.append(verify_after)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _programs_run_natively(request, monkeypatch):
    """Fails a test in which an exported program gave all of its results through torch's kernels."""
    from drypoint.execution.runner import Runner
    from drypoint.host import internals

    interpreted, interpret = set(), Runner.interpret

    def noted(runner, *args):
        outputs = interpret(runner, *args)
        if not internals.is_intercepted():  # a mode, such as the recorder's, must see each operator
            interpreted.add(runner)
        return outputs

    monkeypatch.setattr(Runner, "interpret", noted)
    yield
    never_native = [runner.graph.name for runner in interpreted if not runner.native_runs]
    assert not never_native or request.node.get_closest_marker("interpreted"), (
        f"no native code ran for {never_native}; if that is meant, mark the test with `pytest.mark.interpreted`"
    )


@pytest.fixture(params=["avx512", "avx2", "portable"])
def target(request, monkeypatch):
    """Each kind of CPU in turn. What is compiled during the test is compiled for it."""
    from drypoint.codegen import host_target

    monkeypatch.setenv("DRYPOINT_CPU", request.param)
    try:
        return host_target()
    except ValueError as error:
        if "lacks" not in str(error):
            raise
        pytest.skip(str(error))
