"""What each system must do in its own way for generated code. These are the first to run under Wine."""

import contextlib
import ctypes
import sys
import threading

import numpy as np
import pytest
import torch

import drypoint
from drypoint import runtime
from drypoint.codegen import build_object
from drypoint.codegen.targets import triple_of
from drypoint.execution import native
from drypoint.host.dtypes import TO_TORCH
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Graph, IRError, Output, TensorType, building
from drypoint.ir.pointwise import Pointwise
from drypoint.runtime.native.elf import Library
from tests.graphs import NativeGraph
from tests.helpers import run_python
from tests.runtime.native.test_threads import MEET
from tests.runtime.programs import EXPECTED, X, small_program

# It touches the far end of a large frame first, past any guard page.
DEEP = """
define i64 @deep(i64 %x) {
  %frame = alloca i8, i32 200000
  store volatile i64 %x, ptr %frame
  %same = load volatile i64, ptr %frame
  ret i64 %same
}
"""


def test_a_large_frame_grows_a_new_threads_stack():
    library, results = Library(build_object(DEEP)), []
    deep = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.symbols["deep"])
    (thread := threading.Thread(target=lambda: results.append(deep(7)))).start()
    thread.join()
    assert results == [7]


def test_windows_code_probes_its_stack():
    assert b"__chkstk" in build_object(DEEP, (), triple_of("x86_64", "windows"))


def test_compiled_code_runs_on_torchs_own_threads():
    library, counts = Library(build_object(MEET)), (ctypes.c_int64 * 3)(0, 0, 3)
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)(native._openmp())
    parallel(library.symbols["meet"], counts, 3, 0)
    assert counts[:2] == [3, 3] and native.threads() == torch.get_num_threads()


def test_the_runtime_starts_threads_of_its_own_without_torch(tmp_path):
    drypoint.save(drypoint.export(torch.matmul, (x := torch.ones(300, 300), x.clone())), tmp_path / "a.dry")
    code = """
        import sys, numpy as np
        sys.modules.update(torch=None, llvmlite=None)
        from drypoint import runtime
        from drypoint.runtime.native import threads

        model, x = runtime.load(sys.argv[1], threads=3), np.ones((300, 300), np.float32)
        print({value for _ in range(20) for value in np.unique(model(x, x)).tolist()}, threads.pool(None).threads)
    """
    assert run_python(code, tmp_path / "a.dry").split() == ["{300.0}", "3"]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_every_function_that_a_pointwise_op_calls_is_here(dtype, monkeypatch):
    """Plain x86-64 leaves the most to the C library."""
    monkeypatch.setenv("DRYPOINT_CPU", "portable")
    graph = Graph("f")
    x = graph.add_input("x", TensorType(DType[dtype], (9,)))
    with building(graph):
        for op in OPS.values():
            if isinstance(op, Pointwise):
                with contextlib.suppress(IRError):  # it is not for floats
                    graph.outputs.append(Output(op(*[x] * op.arity)))
    assert len(graph.outputs) > 30
    assert len(NativeGraph(graph)(torch.rand(9, dtype=TO_TORCH[x.dtype]))) == len(graph.outputs)


def test_saving_over_a_loaded_file_changes_no_result(tmp_path):
    drypoint.save(small_program(), path := tmp_path / "a.dry")
    copied = runtime.load(path)
    drypoint.save(other := drypoint.export(torch.neg, (torch.ones(2),)), path, targets=[])
    np.testing.assert_allclose(copied(X), EXPECTED, rtol=1e-5)

    drypoint.save(small_program(), path)
    mapped, before = runtime.load(path, mmap=True), path.read_bytes()
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="mmap=True"):
            drypoint.save(other, path, targets=[])
        assert path.read_bytes() == before
    else:
        drypoint.save(other, path, targets=[])
    np.testing.assert_allclose(mapped(X), EXPECTED, rtol=1e-5)
    assert list(tmp_path.iterdir()) == [path]
