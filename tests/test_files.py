"""Whatever Drypoint writes keeps the old file's permissions, and a process that is ended leaves no part of it."""

import os
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import drypoint
from drypoint import _files
from drypoint.backend import cache
from drypoint.cli import main
from tests.runtime.programs import X, small_program


def export_command(path):
    Path("linear.py").write_text("import torch\nmodel = torch.nn.Linear(2, 2)")
    assert main(["export", "linear.py:model", "input=f32[2]", "--target", "portable", "-o", path]) == 0
    del sys.modules["linear"]


def report_page(path):
    drypoint.explain(drypoint.compile(torch.sin)).save_html(path)


WRITERS = {
    "save": lambda path: drypoint.save(small_program(), path, targets=[]),
    "export": export_command,
    "run": lambda path: main(["run", "model.dry", "x.npy", "-o", path]),
    "inspect": lambda path: main(["inspect", "model.dry", "--html", path]),
    "explain": report_page,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writing_through_a_link_keeps_it_and_the_files_mode(writer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    drypoint.save(small_program(), "model.dry", targets="portable")
    np.save("x.npy", X)
    Path("old").touch()
    os.chmod("old", 0o620)
    os.symlink("old", "out.npy")
    WRITERS[writer]("out.npy")
    assert os.path.islink("out.npy") and os.path.getsize("old") and stat.S_IMODE(os.stat("old").st_mode) == 0o620
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_private_file_is_never_readable_and_a_new_one_follows_the_umask(unnamed, tmp_path, monkeypatch):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE")
    (tmp_path / "plain").touch()
    (tmp_path / "old").touch(0o600)
    with _files.writing(tmp_path / "old") as old, _files.writing(tmp_path / ("é" * 120)):
        assert stat.S_IMODE(os.fstat(old.fileno()).st_mode) == 0o600
    assert (tmp_path / ("é" * 120)).stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_the_owner_and_the_access_list_are_kept(tmp_path):
    path, nobody = tmp_path / "shared", 0xFFFFFFFF
    entries = [(0x01, 6, nobody), (0x02, 4, 4321), (0x04, 0, nobody), (0x10, 4, nobody), (0x20, 0, nobody)]
    one_more_reader = struct.pack("<I", 2) + b"".join(struct.pack("<2HI", *entry) for entry in entries)
    path.touch()
    try:
        os.chown(path, 1234, 2345)
        os.setxattr(path, "system.posix_acl_access", one_more_reader)
    except OSError:
        pytest.skip("needs root, and a file system with access lists")
    with _files.writing(path) as file:
        file.write(b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 2345)
    assert os.getxattr(path, "system.posix_acl_access") == one_more_reader


def test_a_cache_entry_becomes_private_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DRYPOINT_CACHE_DIR", str(tmp_path))
    cache.write("a" * 64, b"old")
    next(tmp_path.iterdir()).chmod(0o666)
    cache.write("a" * 64, b"new")
    assert cache.read("a" * 64) == b"new"


ENDED = """
import os, signal, sys, threading, time
from drypoint._files import writing

def write():
    with writing("old") as file, writing("new"):
        file.write(b"half")
        os.kill(os.getpid(), int(sys.argv[1]))
        time.sleep(60)
"""


@pytest.mark.parametrize(
    ("number", "start"),
    [
        (signal.SIGTERM, "write()"),
        (signal.SIGTERM, "del os.O_TMPFILE; write()"),
        (signal.SIGTERM, "threading.Thread(target=write).start()"),
        (signal.SIGKILL, "write()"),
    ],
)
def test_a_signal_ends_the_process_and_leaves_only_the_old_file(number, start, tmp_path):
    if "del" not in start:
        with _files._open_unnamed(str(tmp_path), 0o600) or pytest.skip("needs a file system with unnamed files"):
            pass
    (tmp_path / "old").write_bytes(b"old")
    environment = os.environ | {"PYTHONPATH": str(Path(drypoint.__file__).parent.parent)}
    done = subprocess.run([sys.executable, "-c", ENDED + start, str(int(number))], cwd=tmp_path, env=environment)
    assert done.returncode == -number
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old"}
