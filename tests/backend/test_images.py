"""Kernels that are compiled in parts, on several threads, and linked."""

import threading

import pytest
import torch

from drypoint.backend.images import build_image
from drypoint.codegen import build_objects, host_target, write_module
from drypoint.ir.parser import parse_graph
from drypoint.passes import make_plan
from tests.graphs import run_graph

GRAPH = """
graph g(x: f32[20, 33], w: f32[33, 40], v: f32[40, 7]):
  h = matmul x, w
  r = tanh h
  y = matmul r, v
  return y
"""


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr("drypoint.codegen.llvm.builder._PART_LINES", 200)
    kernels = make_plan(parse_graph(GRAPH), host_target()).kernels
    assert len(write_module(kernels, host_target())[0].parts()) > 4
    return kernels


def test_linked_parts_call_each_other(kernels):
    x, w, v = torch.randn(20, 33), torch.randn(33, 40), torch.randn(40, 7)
    torch.testing.assert_close(run_graph(GRAPH, x, w, v)[0], (x @ w).tanh() @ v)


def test_the_code_is_the_same_on_any_number_of_threads(kernels, monkeypatch):
    before, codes = threading.active_count(), set()
    for threads in (1, 2, 5):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        codes.add(build_image(kernels, host_target()).code)
    assert len(codes) == 1 and threading.active_count() == before


def test_it_compiles_where_no_thread_can_start(kernels, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = build_image(kernels, host_target()).code
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert build_image(kernels, host_target()).code == expected


def test_an_error_on_any_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    right = "define void @f() {\nret void\n}"
    for wrong in range(3):
        with pytest.raises(RuntimeError, match="parsing error"):
            build_objects([right.replace("ret", "rot") if n == wrong else right for n in range(3)], (), "")
