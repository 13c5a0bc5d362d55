"""The printer, the parser and the verifier."""

import math

import pytest

from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, IRError, Location, Output, TensorType, Value, building, cursor
from drypoint.ir.parser import parse_graph
from drypoint.ir.verifier import verify

PLAIN = """\
graph net(x: f32[batch, 4] @ (1, batch), w: frozen(f32[4, 2]), seen: i64[()]) where 1 <= batch <= 512:
  h = matmul x, w : f32[batch, 2]  # model.py:12 in layers.0
  y = silu h : f32[batch, 2]  # model.py:14
  rows = full dtype=i64, shape=(), value=2 * batch + 1 : i64[()]
  total = add seen, rows : i64[()]
  seen <- total
  return y @ (1, batch), free(h)"""

NESTED = """\
symbols 0 <= n

graph up(x: f32[n]):
  y = exp x : f32[n]
  return y

graph down(x: f32[n]):
  y = neg x : f32[n]
  return y

graph main(p: bool[()], x: f32[n]) where 0 <= n:
  y = cond p, x, otherwise=graph.down, then=graph.up : f32[n]
  return y"""


def test_text_reads_back_as_it_was_written():
    assert str(parse_graph(PLAIN)) == PLAIN
    nested = str(parse_graph(NESTED))
    assert str(parse_graph(nested)) == nested and all(line in nested for line in NESTED.splitlines())


@pytest.mark.parametrize("text", ["a: b # c", 'it\'s "so"\n', "\\x3a", "naïve ☃", " ", "return", "0"])
def test_any_name_message_or_path_survives(text):
    with building(Graph(text)) as graph:
        cursor.location = Location(text, 3, text)
        flag = graph.add_input(text, TensorType(DType.bool, ()))
        control.check(pw.bit_and(flag, graph.add_input(text, flag.type)), error=True, message=text)
    parsed = parse_graph(str(graph))
    assert str(parsed) == str(graph)
    assert parsed.nodes[-1].attrs["message"] == text and parsed.nodes[-1].location == (text, 3, text)
    assert len(set(parsed.nodes[0].inputs)) == 2


@pytest.mark.parametrize("number", [-0.0, math.inf, -math.inf, math.nan, 5e-324, 0.1 + 0.2])
def test_floats_survive_exactly(number):
    with building(Graph("g")) as graph:
        graph.outputs.append(Output(ops.full(value=number, shape=(), dtype=DType.f64)))
    assert repr(parse_graph(str(graph)).nodes[0].attrs["value"]) == repr(number)


def test_sizes_survive():
    n = sizes.symbol("n", 2)
    size = sizes.minimum((n + 1) // 2, 7) * (n % 3) + 3 * n - 1
    with building(Graph("g")) as graph:
        graph.add_input("x", TensorType(DType.f32, (n,)))
        graph.outputs.append(Output(ops.iota(size=size)))
    assert parse_graph(str(graph)).outputs[0].value.shape == (size,)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("y = exp z", "not defined"),
        ("y = frobnicate x", "not defined"),
        ("x = exp x", "defined twice"),
        ("y = exp i", "not defined for i64"),
        ("y = add x, i", "dtypes differ"),
        ("y = exp x : f32[3, 2]", "gives"),
        ("y, z = exp x", "1 results"),
        ("y = matmul x, x", "sizes 3 and 2 differ"),
        ("y = reshape x, shape=(4,)", "cannot become"),
        ("y = permute x, axes=(0, 0)", "not a permutation"),
        ("y = slice x, axis=1, start=2, size=2, step=1", "out of range"),
        ("y = strided x, shape=(7,), strides=(1,), offset=0", "out of range"),
        ("y = constant data=b'1', shape=(2,), dtype=u8", "does not fill"),
        ("y = iota size=-1", "bad sizes"),
        ("y = iota size=print(1)", "cannot read"),
        ("y = exp x) + (x", "brackets"),
    ],
)
def test_a_bad_line_is_named(line, complaint):
    with pytest.raises(IRError, match=f"line 2: .*{complaint}"):
        parse_graph(f"graph g(x: f32[2, 3], i: i64[2, 3]):\n  {line}\n  return x")


def test_a_symbolic_size_never_broadcasts():
    with pytest.raises(IRError, match="sizes n and 3 differ"):
        parse_graph("graph g(x: f32[n], y: f32[3]) where 1 <= n:\n  z = add x, y\n  return z")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda g: g.nodes.reverse(), "used before it is defined"),
        (lambda g: g.nodes.append(g.nodes[0]), "defined twice"),
        (lambda g: g.outputs.append(Output(Value(g.inputs[0].value.type))), "used before it is defined"),
        (lambda g: g.outputs.append(Output(g.inputs[0].value, (1,))), "strides do not match"),
        (lambda g: g.nodes[2].attrs.update(shape=(2,)), "wrong type"),
        (lambda g: g.nodes[2].attrs.update(value=sizes.symbol("stray")), "nothing defines"),
        (lambda g: g.mutations.update({g.inputs[1].value: g.inputs[1].value}), "not frozen"),
        (lambda g: g.mutations.update({g.inputs[0].value: g.outputs[0].value}), "changes a type"),
    ],
)
def test_the_verifier_finds_damage(damage, complaint):
    graph = parse_graph(PLAIN)
    damage(graph)
    with pytest.raises(IRError, match=complaint):
        verify(graph)
