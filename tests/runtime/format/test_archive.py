"""The file itself: what other tools see in it, how it is written, and what a bad one gives."""

import hashlib
import io
import json
import os
import platform
import struct
import threading
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

import drypoint
from drypoint import runtime
from drypoint.runtime.format import zip
from tests.helpers import run_python
from tests.runtime import programs
from tests.runtime.programs import EXPECTED, X, members_of, resealed, saved, small_program, with_manifest, zipped

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the default targets are those of x86-64")


@pytest.fixture(scope="module")
def archive():
    return saved(small_program())


def assert_right(archive, **options):
    np.testing.assert_allclose(runtime.load(io.BytesIO(archive), **options)(X), EXPECTED, atol=1e-5)


def test_ordinary_tools_read_it(archive):
    assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
    members = members_of(archive)
    sums = dict(line.split("  ")[::-1] for line in members.pop("SHA256SUMS").decode().splitlines())
    assert sums == {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    assert json.loads(members["manifest.json"])["version"] == 1
    weights = safetensors.numpy.load(members["weights.safetensors"])
    np.testing.assert_equal(weights, {"weight": programs.WEIGHT, "bias": programs.BIAS})


def test_another_process_writes_the_same_bytes(archive, tmp_path):
    code = """
        import sys, drypoint
        from tests.runtime.programs import small_program
        drypoint.save(small_program(), sys.argv[1])
    """
    run_python(code, tmp_path / "model.dry", PYTHONHASHSEED="7", DRYPOINT_CACHE_DIR=str(tmp_path / "cache"))
    assert (tmp_path / "model.dry").read_bytes() == archive


def test_loading_and_saving_gives_the_same_bytes(archive):
    assert saved(drypoint.load(io.BytesIO(archive))) == archive


def test_streams_need_not_seek(archive):
    reading, writing = os.pipe()

    def write():
        with open(writing, "wb", buffering=0) as file:
            drypoint.save(small_program(), file)

    writer = threading.Thread(target=write)
    writer.start()
    with open(reading, "rb", buffering=0) as file:
        model = runtime.load(file)
    writer.join()
    np.testing.assert_allclose(model(X), EXPECTED, atol=1e-5)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, data):
        file.write(data)
        raise OSError(28, "No space left on device")

    (tmp_path / "model.dry").write_bytes(b"old")
    monkeypatch.setattr(zip, "_write_all", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        drypoint.save(small_program(), tmp_path / "model.dry")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.dry": b"old"}


@pytest.mark.linux
def test_saving_over_a_loaded_archive_leaves_its_model_alone(tmp_path):
    program, path = small_program(), tmp_path / "model.dry"
    drypoint.save(program, path)
    model = runtime.load(path, mmap=True)
    program.load_state_dict({name: torch.zeros_like(value) for name, value in program.state_dict.items()})
    drypoint.save(program, path)
    np.testing.assert_allclose(model(X), EXPECTED, atol=1e-5)
    assert not runtime.load(path)(X).any()


@pytest.mark.linux
def test_weights_are_mapped_from_the_file_on_request(archive, tmp_path):
    (tmp_path / "model.dry").write_bytes(archive)
    weights = runtime.load(tmp_path / "model.dry", mmap=True).state_dict()
    with open("/proc/self/maps") as maps:
        [(span, mode)] = [line.split()[:2] for line in maps if str(tmp_path) in line]
    start, end = (int(part, 16) for part in span.split("-"))
    assert mode == "r--s" and all(start <= array.ctypes.data < end for array in weights.values())
    assert min(array.ctypes.data for array in weights.values()) % 64 == 0


class SparseFile(io.FileIO):
    def write(self, data):
        if len(data) < 1 << 20:
            return super().write(data)
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


@pytest.mark.linux
def test_members_past_four_gigabytes(tmp_path):
    zeros, path = memoryview(bytes(1 << 26)), tmp_path / "large.zip"
    with SparseFile(path, "w") as file:
        zip.write_zip(file, {"a": [b"first"], "large": [b"<", *[zeros] * 65, b">"], "z": [b"last"]}, "large")
    with zipfile.ZipFile(path) as theirs:
        assert theirs.read("z") == b"last" and theirs.getinfo("large").file_size == 2 + (65 << 26)
    ours = zip.read_zip(memoryview(np.memmap(path, mode="r")))
    assert ours["z"].read(9) == b"last" and (ours["large"].stored[0], ours["large"].stored[-1]) == (60, 62)


def test_an_archive_that_was_zipped_again_still_runs(archive):
    members = dict(reversed(members_of(archive).items()))
    deflated = [name for name in members if not name.endswith("tensors")]
    assert_right(zipped({"__MACOSX/._x": b"?", "code/": b""} | members, deflated), verify=True)


@on_x86
def test_targets(archive):
    def cpus(archive):
        return [
            f"{entry['machine']}-{entry['cpu']}" for entry in json.loads(members_of(archive)["manifest.json"])["code"]
        ]

    assert cpus(archive) == ["x86_64-avx512", "x86_64-avx2"]
    assert cpus(saved(small_program(), targets="avx2")) == ["x86_64-avx2"]
    assert cpus(saved(small_program(), targets=["aarch64-linux", "default"]))[-1].startswith("aarch64-")
    with pytest.raises(ValueError, match=r"'sparc' is not a known target; choose from .*avx2"):
        saved(small_program(), targets=["sparc"])


@on_x86
@pytest.mark.parametrize("pack", [False, True])
def test_each_cpu_runs_its_own_code(target, pack, monkeypatch):
    everywhere = saved(small_program(), targets=["default", "x86_64"])
    monkeypatch.setattr("drypoint.runtime.rebuild.rebuilt", None)
    assert_right(everywhere, pack=pack)


def test_without_code_for_this_cpu_it_rebuilds_or_says_what_to_do(archive, monkeypatch):
    def from_another_release(manifest):
        for entry in manifest["code"]:
            entry["abi"] = 0

    others = [saved(small_program(), targets=[]), with_manifest(archive, from_another_release)]
    for other in others:
        assert_right(other)
    monkeypatch.setattr("drypoint.runtime.rebuild._has_llvmlite", lambda: False)
    for other in others:
        with pytest.raises(drypoint.ArchiveError, match=r"no code for this CPU.*targets=.*pip install llvmlite"):
            assert_right(other)


def test_rebuild_and_load_use_none_of_the_code(archive):
    members = {name: b"junk" if name.startswith("code/") else data for name, data in members_of(archive).items()}
    assert_right(resealed(members), rebuild=True)
    assert str(drypoint.load(io.BytesIO(resealed(members))).graph) == str(small_program().graph)
    with pytest.raises(drypoint.ArchiveError):
        assert_right(resealed(members))


@pytest.mark.parametrize(
    "line",
    [
        "y = slice table, axis=0, size=n, start=2, step=1",
        "y = slice table, axis=0, size=n, start=3, step=-1",
        "y = strided table, offset=0, shape=(2,), strides=(n + 1,)",
        "y = update table, x, offset=2, strides=(1,)",
        "y = pad x, high=(4 - n,), low=(0,), value=0",
        "y = iota size=4 - n",
    ],
)
def test_rebuilt_code_stays_inside_its_tensors(line):
    text = f"graph f(table: f32[6], x: f32[n]) where 1 <= n:\n {line}\n return y"
    edited = saved(programs.program_of(text, {"table": torch.arange(6.0)}), targets=[])
    model, x = runtime.load(io.BytesIO(edited), rebuild=True), np.ones(4, np.float32)
    np.testing.assert_equal(model(x), runtime.load(io.BytesIO(edited))(x))
    with pytest.raises((RuntimeError, ValueError), match=r"reaches outside a tensor|negative dimensions"):
        model(np.ones(5, np.float32))


def changed(name, change, seal=zipped, **options):
    def damage(archive):
        members = members_of(archive)
        found = next(member for member in members if member.endswith(name))
        return seal(members | {found: change(members[found])}, **options)

    return damage


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


def torch_file(archive):
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, file)
    return file.getvalue()


BAD = {
    "it is empty": lambda archive: b"",
    "it is not a zip": lambda archive: b"\x08\x07\x12\x07pytorch" * 9,
    "git lfs pull": lambda archive: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "the zip has no manifest.json": torch_file,
    "truncated": lambda archive: archive[:-100],
    "too new; upgrade": lambda archive: with_manifest(archive, lambda manifest: manifest.update(version=3)),
    "names another format": lambda archive: with_manifest(archive, lambda manifest: manifest.update(format="x")),
    "signature is malformed": lambda archive: with_manifest(archive, lambda m: m["interface"].pop("call_spec")),
    "more than letters": lambda archive: with_manifest(archive, lambda m: m["code"][0].update(cpu="../../x")),
    "'graph.txt' is corrupted": changed("graph.txt", flip(9)),
    "plain.o' is corrupted": changed("plain.o", flip(200)),
    "'weights.safetensors' is corrupted": changed("weights.safetensors", flip(12)),
    "do not fill it": changed("weights.safetensors", lambda data: data[:-4], resealed),
    "tensors do not fill it": changed(
        "weights.safetensors", lambda data: data + bytes(20 << 20), deflate=["weights.safetensors"]
    ),
    "past the limit of 64 MiB": changed("graph.txt", lambda data: bytes(65 << 20), deflate=["graph.txt"]),
    "past the limit of 256 levels": changed("manifest.json", lambda data: b"[" * 10**6, resealed),
    "past the limit of 1024": lambda archive: zipped({str(number): b"" for number in range(1025)}),
    "header is past the limit": changed("weights.safetensors", lambda data: struct.pack("<Q", 1 << 60), resealed),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_its_cause(archive, cause, tmp_path):
    (tmp_path / "bad.dry").write_bytes(BAD[cause](archive))
    for load in (runtime.load, drypoint.load):
        with pytest.raises(drypoint.ArchiveError, match=f"bad.dry: .*{cause}"):
            load(tmp_path / "bad.dry")


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        drypoint.save(torch.nn.Linear(1, 1), tmp_path / "model.dry")
    with pytest.raises(TypeError, match="binary mode"):
        drypoint.save(small_program(), io.StringIO())
    with pytest.raises(FileNotFoundError, match=r"nowhere/model.dry"):
        drypoint.save(small_program(), tmp_path / "nowhere" / "model.dry")
    with pytest.raises(FileNotFoundError):
        runtime.load(tmp_path / "model.dry")
    with pytest.raises(ValueError, match="threads must be"):
        runtime.load(tmp_path / "model.dry", threads=0)
