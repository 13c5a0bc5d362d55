import os
import tempfile

import pytest

# Before torch is imported: spinning OpenMP threads starve the tests' own threads and child processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
_cache = tempfile.TemporaryDirectory(prefix="drypoint-tests-")
os.environ["DRYPOINT_CACHE_DIR"] = _cache.name
os.environ.pop("DRYPOINT_DISABLE", None)

pytest.register_assert_rewrite("tests.helpers")


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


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
