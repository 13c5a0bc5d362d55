import os
import subprocess
import sys
import time

import pytest

from drypoint import backend
from drypoint.backend import cache
from drypoint.codegen.targets import TARGETS
from drypoint.ir.parser import parse_graph

TEXT = """
graph f(x: f32[n, 8], w: f32[8, 4]) where 1 <= n:
  y = matmul x, w
  c = full value=-0.0, shape=(), dtype=f32
  z = add y, c
  return z
"""
AVX2, PORTABLE = TARGETS["avx2"], TARGETS["portable"]
X86 = "x86_64-unknown-linux-gnu"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DRYPOINT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    made, make_plan = [], backend.make_plan
    monkeypatch.setattr(backend, "make_plan", lambda *args: made.append(args) or make_plan(*args))
    return made


def compiled(text=TEXT, target=PORTABLE):
    return backend.compiled(parse_graph(text), target, X86)


def test_a_hit_gives_the_same_plan_and_code(home, builds):
    assert compiled() == compiled()
    assert len(builds) == 1


def test_the_key_covers_graph_cpu_and_compiler(home, builds, monkeypatch):
    compiled()
    compiled(TEXT.replace("-0.0", "0.0"))
    compiled(TEXT.replace("w: f32[8, 4]", "w: frozen(f32[8, 4])"))
    compiled(target=AVX2)
    monkeypatch.setattr(backend, "_VERSION", b"edited")
    compiled()
    assert len(builds) == len(list(home.iterdir())) == 5


@pytest.mark.linux
def test_it_is_private_to_the_user(home, builds):
    compiled()
    (entry,) = home.iterdir()
    assert (home.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    compiled()
    assert len(builds) == 2


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:99] + bytes([d[99] ^ 1]) + d[100:]])
def test_a_damaged_entry_is_replaced(home, builds, damage):
    good = compiled()
    (entry,) = home.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiled() == compiled() == good
    assert len(builds) == 2


def test_an_entry_under_another_key_is_not_used(home):
    cache.write("a" * 64, b"code")
    (home / f"{'a' * 64}.code").rename(home / f"{'b' * 64}.code")
    assert cache.read("b" * 64) is None


def test_a_folder_that_cannot_be_written_only_misses(home, builds):
    home.write_text("a file stops root too, which permissions do not")
    assert compiled() == compiled()
    assert len(builds) == 2


def test_the_least_recently_used_go_and_other_files_stay(home, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 1 << 20)
    keys = [f"{number:064x}" for number in range(30)]
    cache.write(keys[0], b"kept in use")
    (home / "notes.txt").write_text("the user's")
    for age, key in enumerate(keys[1:]):
        cache.write(key, bytes(100_000))
        os.utime(home / f"{key}.code", (age, age))
        assert cache.read(keys[0]) == b"kept in use"
        assert sum(entry.stat().st_size for entry in home.iterdir()) <= cache.LIMIT
    assert cache.read(keys[1]) is None and cache.read(keys[-1]) and (home / "notes.txt").exists()


WRITER = """
import sys
from drypoint.backend import cache
print(flush=True)
while True:
    cache.write("c" * 64, sys.argv[1].encode() * 1_000_000)
"""


def test_two_writers_killed_in_mid_write_leave_a_whole_entry(home):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, mark], stdout=subprocess.PIPE) for mark in "ab"]
    try:
        for writer in writers:
            writer.stdout.readline()
        while not (home / f"{'c' * 64}.code").exists() and writers[0].poll() is None:
            time.sleep(0.01)
        found = {cache.read("c" * 64) for _ in range(50)}
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    if sys.platform == "win32":  # a file cannot be opened while it is being replaced, which is a miss
        found.discard(None)
    assert found | {cache.read("c" * 64)} <= {b"a" * 1_000_000, b"b" * 1_000_000}
    (home / f".{'d' * 64}.code.00.part").touch()
    for unfinished in home.glob(".*.part"):
        os.utime(unfinished, (0, 0))
    cache.write("e" * 64, b"")
    assert not list(home.glob(".*.part"))
