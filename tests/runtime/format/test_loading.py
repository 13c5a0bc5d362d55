"""What a load copies and checks, which stored code it takes, and the forms in which archives and tensors arrive."""

import functools
import gc
import io
import platform
import shutil
import weakref

import numpy as np
import pytest
import torch

import drypoint
from drypoint import runtime
from drypoint.runtime import dlpack
from drypoint.runtime.format import code, contents
from drypoint.runtime.format.archive import WEIGHTS, Archive
from drypoint.system import features
from tests.runtime.programs import members_of, program_of, resealed, saved, with_manifest, zipped

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="chooses among code for x86-64")
COUNT = 5 * contents.BLOCK // 16  # each of the two weights is longer than a block
ENDS = np.array([0, COUNT // 2, COUNT - 1])
TABLES = f"""
graph forward(a: f32[{COUNT}], b: f32[{COUNT}], places: i64[3]):
  total = add a, b
  y = gather total, places
  return y
"""


@pytest.fixture(scope="module")
def archive():
    return saved(program_of(TABLES, {"a": torch.ones(COUNT), "b": torch.full((COUNT,), 2.0)}), targets="portable")


def as_first_released(archive):
    def strip(manifest):
        del manifest["tensor_blocks"]
        for entry in manifest["code"]:
            del entry["revision"]

    return with_manifest(archive, strip)


def assert_loads(path, **options):
    assert runtime.load(path, **options)(ENDS).tolist() == [3, 3, 3]
    assert [weight.unique().tolist() for weight in drypoint.load(path).state_dict.values()] == [[1], [2]]


@pytest.mark.parametrize("new", [b"", b"\xff" * (12 << 20)], ids=["truncated", "overwritten"])
def test_a_model_outlives_a_change_to_its_file(archive, new, tmp_path):
    (tmp_path / "model.dry").write_bytes(archive)
    model = runtime.load(tmp_path / "model.dry")
    (tmp_path / "model.dry").write_bytes(new)
    assert model(ENDS).tolist() == [3, 3, 3]


@pytest.mark.parametrize("age", [bytes, as_first_released])
@pytest.mark.parametrize("place", [1000, contents.BLOCK, -1])
def test_damaged_weights_are_refused_unless_mapped_unchecked(archive, age, place, tmp_path):
    path, members = tmp_path / "model.dry", members_of(age(archive))
    weights = bytearray(members[WEIGHTS])
    weights[place] ^= 1
    path.write_bytes(zipped(members | {WEIGHTS: bytes(weights)}))
    runtime.load(path, mmap=True)
    loads = [runtime.load, drypoint.load, functools.partial(runtime.load, mmap=True, verify=True)]
    for load in [*loads, lambda path: runtime.load(io.BytesIO(path.read_bytes()), mmap=True)]:
        with pytest.raises(drypoint.ArchiveError, match=r"weights.safetensors' is corrupted"):
            load(path)


def test_weights_that_were_edited_and_given_a_new_checksum_load(archive):
    members = members_of(archive)
    edited = resealed(members | {WEIGHTS: members[WEIGHTS][:-4] + bytes(4)})
    assert runtime.load(io.BytesIO(edited))(ENDS).tolist() == [3, 3, 1]


@pytest.mark.parametrize("folder", [None, "parts"])
def test_an_archive_zipped_again_with_default_settings_loads(archive, folder, tmp_path):
    (tmp_path / "model.dry").write_bytes(archive)
    assert_loads(tmp_path / "model.dry")
    shutil.unpack_archive(tmp_path / "model.dry", tmp_path / "parts", "zip")
    again = shutil.make_archive(str(tmp_path / "again"), "zip", tmp_path if folder else tmp_path / "parts", folder)
    assert_loads(again)
    assert_loads(again, mmap=True)


def cast_to(dtype):
    return program_of(f"graph f(x: f32[17]):\n  y = cast x, dtype={dtype}\n  return y", {})


@pytest.fixture
def avx512_cpu(monkeypatch):
    named = {name for bits in features.FEATURES.values() for name in bits}
    monkeypatch.setattr(code, "cpu_features", lambda: named)
    monkeypatch.delenv("DRYPOINT_CPU", raising=False)


@on_x86
@pytest.mark.parametrize("dtype", ["bf16", "f16", "i16", "i8", "u8", "i32", "bool", "i64", "f64"])
def test_old_avx512_code_is_passed_over_where_it_could_write_past_a_row(dtype, avx512_cpu):
    new = saved(cast_to(dtype))
    assert code.best_entry(Archive(io.BytesIO(new)).entry_points()["forward"]).cpu.startswith("avx512")
    expected = "avx512" if dtype in ("bool", "i64", "f64") else "avx2"
    assert code.best_entry(Archive(io.BytesIO(as_first_released(new))).entry_points()["forward"]).cpu == expected


@on_x86
def test_with_only_old_avx512_code_it_rebuilds_or_says_why(avx512_cpu, monkeypatch):
    old = io.BytesIO(as_first_released(saved(cast_to("i16"), targets="avx512")))
    assert runtime.load(old)(np.arange(17, dtype=np.float32)).tolist() == list(range(17))
    monkeypatch.setattr("drypoint.runtime.rebuild._has_llvmlite", lambda: False)
    with pytest.raises(drypoint.ArchiveError, match=r"could write past a tensor.*Save it again"):
        runtime.load(old)


@on_x86
@pytest.mark.parametrize("name", ["x86_64", "AMD64", "x86_64-unknown-linux-gnu", "portable", "default"])
def test_drypoint_cpu_takes_the_names_that_save_takes(name, monkeypatch):
    file = io.BytesIO(saved(cast_to("i64"), targets=name))
    monkeypatch.setenv("DRYPOINT_CPU", name)
    assert code.best_entry(Archive(file).entry_points()["forward"])
    assert runtime.load(file, rebuild=True)(np.ones(17, np.float32)).sum() == 17


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tensor_is_read_and_changed_through_dlpack(dtype, shape):
    x = torch.randn(shape).to(dtype)
    model = runtime.load(io.BytesIO(saved(drypoint.export(lambda x: x.mul_(2) + 0, (x,)), targets="portable")))
    for given in (x.clone(), x.t().contiguous().t().clone(), x.float().numpy().copy()):
        np.testing.assert_equal(model(given), 2 * x.float().numpy())
        assert torch.equal(torch.as_tensor(given).to(dtype), 2 * x)


def test_a_view_through_unversioned_dlpack_is_read_only_and_holds_its_tensor():
    class Source:
        def __dlpack__(self, stream=None):
            memory = np.array([0, 0x3F80, 0, 0x4000], np.uint16)
            self.memory = weakref.ref(memory)
            return torch.from_numpy(memory).view(torch.bfloat16)[1::2].__dlpack__()

    array = dlpack.view(source := Source())
    assert array.view(np.uint16).tolist() == [0x3F80, 0x4000] and not array.flags.writeable
    assert source.memory() is not None
    del array
    gc.collect()
    assert source.memory() is None
