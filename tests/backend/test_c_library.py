"""`drypoint build`. Libraries are linked with the system's compiler, and compared with the Python runtime."""

import copy
import ctypes
import itertools
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from drypoint import Dim, runtime
from drypoint.cli import main
from drypoint.codegen import host_target
from tests.helpers import ROOT
from tests.runtime.programs import X, small_program
from tests.runtime.test_entry_points import Pair, exported

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a linker for Linux")
DTYPES = {0: np.bool_, 4: np.int32, 5: np.int64, 6: np.float32, 7: np.float64}
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, array):
        [dtype] = [number for number, each in DTYPES.items() if each == array.dtype]
        return cls(array.ctypes.data, dtype, array.ndim, (ctypes.c_int64 * array.ndim)(*array.shape))

    def view(self):
        dtype, shape = np.dtype(DTYPES[self.dtype]), self.shape[: self.rank]
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.data)
        return np.frombuffer(memory, dtype).reshape(shape)


class Handle:
    def __init__(self, folder, threads=2):
        self.library = ctypes.CDLL(str(folder / "libnet.so"))
        self.library.net_open.restype = ctypes.c_void_p
        self.library.net_error.restype = self.library.net_state_name.restype = ctypes.c_char_p
        self.model = ctypes.c_void_p(self.library.net_open(threads))
        assert self.model

    def __getattr__(self, name):
        return lambda *args: getattr(self.library, f"net_{name}")(self.model, *args)

    def __call__(self, *inputs, entry="forward"):
        given = (Tensor * 8)(*(x if isinstance(x, Tensor) else Tensor.of(x) for x in inputs))
        if getattr(self, entry)(given, results := (Tensor * 8)()):
            raise RuntimeError(self.error().decode())
        return [tensor.view() for tensor in results if tensor.data]

    def read(self, name):
        tensor = Tensor()
        assert self.state(name.encode(), ctypes.byref(tensor)) == 0
        return tensor.view()


def build(program, folder, *options, name="net"):
    drypoint.save(program, folder / f"{name}.dry", targets=host_target().name)
    assert main(["build", str(folder / f"{name}.dry"), "--name", name, "-o", str(folder), *options]) == 0


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Gives a program's C handle and its Python model."""
    handles = []

    def load(program, *options):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            build(program, tmp_path, *options)
        whole = ["-Wl,--whole-archive", "libnet.a", "-Wl,--no-whole-archive,-z,defs,--fatal-warnings"]
        subprocess.run(["cc", "-shared", "-o", "libnet.so", *whole, "-lm", "-lpthread"], cwd=tmp_path, check=True)
        subprocess.run(["cc", *STRICT, "-fsyntax-only", "-xc", "net.h"], cwd=tmp_path, check=True)
        handles.append(Handle(tmp_path))
        return handles[-1], runtime.load(tmp_path / "net.dry", pack="--pack" in options)

    yield load
    for handle in handles:
        handle.close()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_sizes_that_vary(both):
    model = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).eval().requires_grad_(False)
    handle, python = both(drypoint.export(model, (torch.ones(2, 9, 64),), dynamic_shapes=[[Dim("b"), Dim("n"), None]]))
    for shape in [(2, 9), (8, 200), (1, 1), (3, 17)]:
        x = torch.randn(*shape, 64).numpy()
        assert_same(handle(x), python(x))
    assert_same(handle(*handle(x)), python(python(x)))  # an output may be the next input


def test_sizes_that_depend_on_data_loops_and_ints(both):
    def f(x, n, fixed):
        picked = x[x > 0]
        _, total = torch.while_loop(lambda i, s: i < 5, lambda i, s: (i + 1, s * 2), (torch.tensor(0), picked.sum()))
        return picked * fixed, picked[picked > 1], total, torch.arange(n).cumsum(0)

    shapes = ({0: Dim("rows")}, Dim.DYNAMIC, None)
    handle, python = both(drypoint.export(f, (torch.randn(9), 4, 3.0), dynamic_shapes=shapes))
    for rows, n in [(9, 4), (200_000, 70), (2, 2)]:
        x = torch.randn(rows).numpy()
        assert_same(handle(x, np.array(n)), python(x, n, 3.0))
    for n in (1 << 43, 1 << 62):
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            handle(x, np.array(n))
    assert_same(handle(x, np.array(3)), python(x, 3, 3.0))


def test_errors_name_the_input_and_change_nothing(both):
    def f(total, rows, index):
        total += rows[index].sum()
        return total * 2

    n = Dim("n", min=2, max=8)
    total, rows, index = np.zeros(6, np.float32), np.ones(3, np.float32), np.array([0, 2])
    handle, _ = both(
        drypoint.export(f, tuple(map(torch.tensor, (total, rows, index))), dynamic_shapes=([2 * n], [n], None))
    )
    missing, crooked = Tensor.of(rows), Tensor.of(rows)
    missing.data, crooked.data = None, crooked.data + 1
    for inputs, message in [
        ((total, rows.astype(np.float64), index), "rows: expected dtype float32, but got float64"),
        ((total, rows[None], index), r"rows: expected rank 1 \(shape \[n\]\), but got rank 2"),
        ((total[:5], rows, index), r"total.shape\[0\]: expected 2 \* n with 2 <= n <= 8, but got 5"),
        ((total, rows[:2], index), r"rows.shape\[0\]: expected 3 \(n, with n = 3 from total.shape\[0\]\), but got 2"),
        ((total, rows, index[:1]), r"index.shape\[0\]: expected 2, but got 1"),
        ((total, missing, index), "rows: its data is NULL"),
        ((total, crooked, index), "rows: its data is not aligned"),
        ((total, total[3:], index), "total: the program changes it in place, so it may not share memory with rows"),
        ((total, rows, np.array([0, 3])), "out of .* # .*test_c_library.py"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            handle(*inputs)
    assert handle.forward(None, None) and b"inputs is NULL" in handle.error() and not total.any()
    assert handle(total, rows, index)[0].tolist() == [4] * 6 and total.tolist() == [2] * 6 and handle.error() == b""
    assert not handle.library.net_open(-1) and b"negative" in handle.library.net_error(None)


def test_a_training_step_with_random_numbers(both):
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    handle, python = both(drypoint.export(step, (torch.tensor(X),)))
    for restart in range(3):
        for _ in range(3):
            assert_same(handle(X), python(X))
        names = itertools.takewhile(bool, map(handle.library.net_state_name, itertools.count()))
        found = {name.decode(): handle.read(name.decode()) for name in names}
        np.testing.assert_equal(found, python.state_dict())
        if restart:
            handle.reset(), python.reset()
        else:
            handle.seed(ctypes.c_uint64(1 << 40 | 7)), python.manual_seed(1 << 40 | 7)
    assert handle.state(b"other", ctypes.byref(Tensor())) and b"other: the model has no such" in handle.error()


def test_entry_points_share_state_and_handles_do_not(both, tmp_path):
    handle, python = both(exported(Pair().requires_grad_(False)), "--pack")
    x, other, fresh = torch.randn(16, 128).numpy(), Handle(tmp_path, 1), copy.copy(python)
    assert_same(handle(x, entry="encode"), python["encode"](x))
    assert_same(handle(x, entry="decode"), python["decode"](x)["scores"])
    assert_same(other(x, entry="decode"), fresh["decode"](x)["scores"])
    other.close()
    assert handle.state(b"spare.weight", ctypes.byref(Tensor()))  # nothing reads it


def test_names_stay_text(both):
    odd = "*/ #error %s%n ??/\n/* é\\"
    program = drypoint.export(lambda x: {odd: x[odd] + 1}, ({odd: torch.ones(2)},))
    handle, _ = both({odd: program, "close": program})
    assert handle(np.ones(2, np.float32), entry="close_")[0].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="#error %s%n"):
        handle(np.ones(3, np.float32), entry="close_")


def test_what_cannot_be_built_is_refused(tmp_path, capsys):
    @torch.library.custom_op("c_library_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    drypoint.save(drypoint.export(lambda x: double(x), (torch.ones(2),)), tmp_path / "python.dry", targets=[])
    drypoint.save(small_program(), tmp_path / "small.dry", targets=[])
    for file, options, message in [
        ("python.dry", [], "needs Python to run c_library_test::double"),
        ("small.dry", ["--name", "a-b"], "cannot start the names of C functions"),
        ("small.dry", ["--target", "avx2,aarch64"], "one machine"),
        ("small.dry", ["--target", "windows"], "only for Linux"),
    ]:
        assert main(["build", str(tmp_path / file), "-o", str(tmp_path / "out"), *options]) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


TWO_LIBRARIES = """
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include "one.h"
#include "two.h"

static _Thread_local int mappings;
void *__real_mmap(void *, size_t, int, int, int, long);
void *__wrap_mmap(void *a, size_t n, int p, int f, int d, long o) { return mappings++, __real_mmap(a, n, p, f, d, o); }

static float x[256 * 256];
static const int64_t shape[] = {256, 256};
static const dry_tensor input = {x, DRY_F32, 2, shape};

static void *serve(void *result) {
  one_model *one = one_open(2);
  two_model *two = two_open(0);
  dry_tensor middle, out;
  for (int call = 0, first = 0; call < 20; call++) {
    if (one_forward(one, &input, &middle) || two_forward(two, &middle, &out) || (call && mappings != first)) return 0;
    first = mappings;
  }
  *(float *)result = ((float *)out.data)[256 * 256 - 1];
  one_close(one);
  two_close(two);
  return 0;
}

int main(void) {
  pthread_t threads[2];
  float results[2] = {0, 0};
  for (int i = 0; i < 256 * 256; i++) x[i] = 1;
  for (int i = 0; i < 2; i++) pthread_create(threads + i, 0, serve, results + i);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], 0);
  printf("%g %g", results[0], results[1]);
}
"""


def test_two_libraries_and_two_handles_run_at_once_and_steady_calls_map_nothing(tmp_path):
    for name, function in {"one": lambda x: x @ x, "two": lambda x: x + 1}.items():
        build(drypoint.export(function, (torch.ones(256, 256),)), tmp_path, name=name)
    (tmp_path / "main.c").write_text(TWO_LIBRARIES)
    command = ["cc", "main.c", "-Wl,--wrap=mmap", "-L.", "-lone", "-ltwo", "-lm", "-lpthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60) == "257 257"


def test_the_c_example_gives_the_policys_action(tmp_path):
    model, example = runpy.run_path(str(ROOT / "examples/policy.py"))["policy"]()
    build(drypoint.export(model, example), tmp_path, "--target", "default,portable", name="policy")
    command = ["cc", *STRICT, ROOT / "examples/policy.c", "-I.", "-L.", "-lpolicy", "-lm", "-lpthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    action = np.loadtxt(subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60).split())
    np.testing.assert_allclose(action, model(*example)[0].detach(), atol=2e-6)
    assert (tmp_path / "a.out").stat().st_size < 200_000
