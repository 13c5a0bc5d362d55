import pytest

from drypoint.codegen import host_target
from drypoint.codegen.targets import TARGETS, runs_here


@pytest.fixture(params=["avx512bf16", "avx2", "portable"])
def target(request, monkeypatch):
    """Each kind of CPU in turn. One that this CPU cannot run keeps its vectors and tiles, in the instructions here."""
    if not runs_here(wanted := TARGETS[request.param]):
        monkeypatch.delenv("DRYPOINT_CPU", raising=False)
        shared = tuple(feature for feature in wanted.features if feature in host_target().features)
        monkeypatch.setitem(TARGETS, request.param, wanted._replace(features=shared))
    monkeypatch.setenv("DRYPOINT_CPU", request.param)
    return host_target()
