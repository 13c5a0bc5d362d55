import pytest

from drypoint.ir.graph import IRError
from drypoint.ir.parser import parse_graph

NAMES = [f"s{i}" for i in range(60)]
RANGES = ", ".join(f"0 <= {name}" for name in NAMES)
SUMS = [f"({a} + {b})" for a, b in zip(NAMES[::2], NAMES[1::2])]
LEAST = [f"min({name}, {limit})" for name in NAMES for limit in range(1, 7)]


def calls(levels, uses):
    blocks = ["graph g0():\n return"]
    for level in range(1, levels):
        call = f" call arguments=((), (), (), '', False), body=graph.g{level - 1}, results=(), strides=(), target='t'\n"
        blocks.append(f"graph g{level}():\n{call * uses} return")
    return "\n".join(blocks)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"graph f(x: f32[{' * '.join(SUMS)}]) where {RANGES}:\n return x", "too (intricate|large)"),
        (f"graph f(x: f32[{', '.join(SUMS)}]) where {RANGES}:\n return x", "too intricate"),
        (
            f"graph f(x: f32[{' + '.join(LEAST)}]) where {RANGES}:\n return x",
            "too intricate",
        ),
        (f"graph f(x: f32[{10**30}]):\n return x", "too large"),
        ("graph f():\n y = full dtype=f32, shape=(), value='x'\n return y", "no such `value`"),
        ("graph f(x: f32[4]):\n y = slice x, axis=0, size=2, start=0, step=1.5\n return y", "no such `step`"),
        (calls(40, 2), "more than 5000000 nodes"),
        (calls(120, 1), "nested more than"),
        ("graph f():\n" + "a" * 200_000 + "#\n return", "expected a node"),
    ],
    ids=lambda text: text[:20],
)
def test_hostile_text_is_refused(text, message):
    with pytest.raises(IRError, match=message):
        parse_graph(text)
