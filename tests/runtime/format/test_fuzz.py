"""Seeded damage to archives and graphs. For a longer run, raise DRYPOINT_FUZZ_ROUNDS or set DRYPOINT_FUZZ_SEED."""

import copy
import io
import json
import os
import random
import re
from collections import Counter

import numpy as np
import pytest

import drypoint
from drypoint import runtime
from drypoint.cli import main
from drypoint.ir.graph import IRError
from drypoint.ir.parser import parse_graph
from drypoint.ir.printer import print_graph
from tests.runtime.programs import EXPECTED, X, members_of, resealed, saved, small_program

ROUNDS, SEED = int(os.environ.get("DRYPOINT_FUZZ_ROUNDS", 300)), int(os.environ.get("DRYPOINT_FUZZ_SEED", 0))
ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 1e308, "", "x", "../x", "\ud800", [], [[]], {}, {"is": 1}, [0, 0]]
ODD_WORDS = "0 -1 1 2 64 9223372036854775807 1e999 nan () ( ) , = : # @ ** * // % - None True 'x' b'' \\ \n".split(" ")


@pytest.fixture(scope="module")
def archive():
    return saved(small_program(), targets="portable")


@pytest.fixture
def chance():
    return random.Random(SEED)


def damage_bytes(data, chance):
    """Most of it lands in the zip's own structures, which no checksum covers."""
    headers = [match.start() for match in re.finditer(rb"PK[\1\3\5]", data)]
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        near_header = chance.choice(headers) + chance.randrange(60)
        place = (near_header if chance.random() < 0.6 else chance.randrange(1 << 30)) % max(len(data), 1)
        end = place + chance.choice([1, 2, 4, 8, 500])
        match chance.randrange(6):
            case 0:
                data[place : place + 1] = bytes(byte ^ 1 << chance.randrange(8) for byte in data[place : place + 1])
            case 1:
                data[place:end] = chance.choice([b"\0", b"\xff"]) * (end - place)
            case 2:
                data[place:end] = chance.randbytes(end - place)
            case 3:
                data[place:place] = data[place:end]
            case 4:
                del data[place:end]
            case 5:
                del data[place:]
    return bytes(data)


def damage_text(text, chance):
    words = re.findall(r"\w+|\W", text)
    for _ in range(chance.choice([1, 1, 2, 4])):
        place = chance.randrange(len(words))
        alike = [word for word in words if word.isdecimal() == words[place].isdecimal() and word.strip()]
        words[place] = chance.choice([chance.choice(alike), chance.choice(ODD_WORDS), "", words[place] * 2])
    return "".join(words)


def damage_json(text, chance):
    def places(item):
        for key in item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
            yield from ((item, key), *places(item[key]))

    document = json.loads(text)
    found = list(places(document))
    (owner, key), (other, other_key) = chance.choice(found), chance.choice(found)
    if chance.random() < 0.15:
        del owner[key]
    else:
        owner[key] = copy.deepcopy(chance.choice([chance.choice(ODD_VALUES), other[other_key]]))
    return json.dumps(document).encode()


def test_a_damaged_archive_is_refused_or_right(archive, chance):
    outcomes = Counter()
    for _ in range(10 * ROUNDS):
        try:
            model = runtime.load(io.BytesIO(damage_bytes(archive, chance)), threads=1)
        except drypoint.ArchiveError:
            outcomes["refused"] += 1
        else:
            np.testing.assert_allclose(model(X), EXPECTED, atol=1e-5)
            outcomes["right"] += 1
    assert outcomes["refused"] > outcomes["right"] > 0


def test_nonsense_under_sound_checksums_is_refused_or_read(archive, chance, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DRYPOINT_TRACEBACK", "1")
    members, refused = members_of(archive), 0
    for _ in range(2 * ROUNDS):
        damaged = {
            "manifest.json": lambda data: damage_json(data, chance),
            "graph.txt": lambda data: damage_text(data.decode(), chance).encode(),
        }
        name = chance.choice([*damaged, "manifest.json"])
        (tmp_path / "fuzzed.dry").write_bytes(resealed(members | {name: damaged[name](members[name])}))
        try:
            program = drypoint.load(tmp_path / "fuzzed.dry", verify=True)
        except drypoint.ArchiveError:
            refused += 1
        else:
            program.validate()
            assert main(["inspect", "--graph", str(tmp_path / "fuzzed.dry")]) == 0
    assert ROUNDS < refused < 2 * ROUNDS


GRAPH = """
symbols 1 <= n <= 9, 0 <= found

graph test(i: i64[()], x: f32[n, 4]):
  limit = full dtype=i64, shape=(), value=3
  more = lt i, limit
  return more

graph body(i: i64[()], x: f32[n, 4]):
  one = full dtype=i64, shape=(), value=1
  j = add i, one
  y = mul x, x  # model.py:3 in a.b
  return j, y

graph forward(w: frozen(f32[4, 2] @ (1, 4)), i: i64[()], x: f32[n, 4], image: f32[1, 2, 2 * n + 1]) where 1 <= n <= 9:
  j, y = while_loop i, x, body=graph.body, test=graph.test : i64[()], f32[n, 4]
  z = matmul y, w : f32[n, 2]
  flat = reshape z, shape=(2 * n,)
  part = slice flat, axis=0, size=min(n, 3), start=n // 2, step=1
  both = concat flat, part, axis=0
  bind j, size=found
  counted = iota size=found
  picked = gather both, counted
  seen = windows image, dilation=(1,), size=(3,), stride=(2,)
  most = reduce seen, axes=(3,), combine='maximum'
  data = constant data=b'\\x00\\x01', dtype=u8, shape=(2,)
  i <- j
  return picked, free(most), data
"""


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_a_damaged_graph_is_refused_or_prints_as_it_parses(chance):
    parse_graph(GRAPH)
    accepted = 0
    for _ in range(5 * ROUNDS):
        try:
            text = print_graph(parse_graph(damage_text(GRAPH, chance)))
        except IRError:
            continue
        accepted += 1
        assert print_graph(parse_graph(text)) == text
    assert 0 < accepted < 4 * ROUNDS
