"""Symbolic sizes, control flow, sorting and half floats: one compilation of a graph's text, run at many sizes."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import CheckFailed, NativeGraph, run_graph
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("target")
SIZES = [3, 1, 0, 17, 64, 2, 131, 16]


def pairs():
    return zip(SIZES * 2, SIZES[1:] + SIZES[::-1] + [7])


def test_pointwise_ops_and_reductions():
    graph = NativeGraph("""
        graph g(x: f32[m, n], y: f32[m, n] @ (1, m), b: f32[n]) where 0 <= m, 0 <= n:
          s = add x, b
          h = mul s, y
          rows = reduce h, combine='add', axes=(1,)
          columns = reduce h, combine='add', axes=(0,)
          square = mul x, x
          whole = reduce square, combine='add', axes=(0, 1)
          centred = sub h, rows
          running = scan x, combine='add', axis=1
          return centred, columns, whole, running
    """)
    for m, n in pairs():
        x, y, b = torch.randn(m, n), torch.randn(n, m).t(), torch.randn(n)
        h = (x + b) * y
        expected = [h - h.sum(1, True), h.sum(0, True), x.square().sum((0, 1), True), x.cumsum(1)]
        assert_same(graph(x, y, b, m=m, n=n), expected)


def test_rearrangements():
    graph = NativeGraph("""
        graph g(x: i64[m, n]) where 1 <= m, 1 <= n:
          turned = permute x, axes=(1, 0)
          flat = reshape turned, shape=(m * n,)
          odd = slice flat, axis=0, start=1, size=m * n // 2, step=2
          back = slice x, axis=1, start=n - 1, size=n, step=-1
          both = concat x, back, axis=1
          framed = pad x, low=(1, m), high=(0, 2), value=-1
          count = iota size=m + n
          area = full value=m * n, shape=(), dtype=i64
          return odd, both, framed, count, area
    """)
    for m, n in pairs():
        x = torch.randint(100, (m + 1, n + 1))
        expected = [x.t().flatten()[1::2], torch.cat([x, x.flip(1)], 1), F.pad(x, (m + 1, 2, 1, 0), value=-1)]
        assert_same(graph(x, m=m + 1, n=n + 1), [*expected, torch.arange(m + n + 2), torch.tensor(x.numel())])


@pytest.mark.parametrize("weight", ["f32[70, 45]", "f32[70, 45] @ (1, 70)", "frozen(f32[70, 45] @ (1, 70))"])
@pytest.mark.parametrize("usual", [1, 24, 300])
def test_a_linear_layer_at_any_number_of_rows(weight, usual):
    graph = NativeGraph(f"""
        graph g(x: f32[m, 70], w: {weight}, b: f32[45]) where 0 <= m near {usual}:
          h = matmul x, w
          s = add h, b
          y = relu s
          return y
    """)
    w, b = torch.randn(45, 70).t() if "@" in weight else torch.randn(70, 45), torch.randn(45)
    for m in [*SIZES, 401]:
        x = torch.randn(m, 70)
        assert_same(graph(x, w, b, m=m), [(x @ w + b).relu()])


@pytest.mark.parametrize("layout", ["", "@ (k * n, 1, k)"])
def test_a_matmul_whose_every_size_is_symbolic(layout):
    graph = NativeGraph(f"""
        graph g(x: f32[b, m, k], y: f32[b, k, n] {layout}) where 0 <= b, 0 <= m, 0 <= k, 0 <= n:
          z = matmul x, y
          return z
    """)
    for (m, n), k, b in zip(pairs(), [5, 1, 9, 900, 0, 33, 64, 2] * 2, [1, 2, 3, 2, 1, 0, 4] * 3):
        x, y = torch.randn(b, m, k), torch.randn(b, n, k).mT if layout else torch.randn(b, k, n)
        assert_same(graph(x, y, b=b, m=m, k=k, n=n), [x @ y])


@pytest.mark.parametrize(("rows", "name"), [(1, "f32"), (3, "bf16"), ("m", "f32")])
def test_few_rows_by_a_large_row_major_matrix(rows, name):
    graph = NativeGraph(f"""
        graph g(x: f32[{rows}, 203], w: {name}[203, 1001]){" where 1 <= m" * (rows == "m")}:
          wide = cast w, dtype=f32
          y = matmul x, wide
          return y
    """)
    w = torch.randn(203, 1001).to(torch.float32 if name == "f32" else torch.bfloat16)
    for m in [1, 3, 4, 290] if rows == "m" else [rows]:
        x = torch.randn(m, 203)
        assert_same(graph(x, w, m=m), [x @ w.float()])


def test_a_convolution_at_any_size():
    graph = NativeGraph("""
        graph g(x: f32[b, 5, h, w], weight: f32[18, 5, 3, 3]) where 1 <= b, 1 <= h, 1 <= w:
          framed = pad x, low=(0, 0, 1, 1), high=(0, 0, 1, 1), value=0.0
          plain = conv framed, weight, stride=(1, 1), dilation=(1, 1), groups=1
          strided = conv framed, weight, stride=(2, 2), dilation=(1, 1), groups=1
          return plain, strided
    """)
    weight = torch.randn(18, 5, 3, 3)
    for b, h, w in [(2, 9, 8), (1, 1, 1), (3, 2, 37), (1, 40, 3)]:
        x = torch.randn(b, 5, h, w)
        assert_same(graph(x, weight, b=b, h=h, w=w), [F.conv2d(x, weight, None, step, 1) for step in (1, 2)])


@pytest.mark.parametrize("causal", [False, True])
def test_attention_at_any_length(causal):
    graph = NativeGraph(f"""
        graph g(q: f32[b, m, 24], k: f32[b, n, 24], v: f32[b, n, 10], bias: f32[b, m, n]) where 1 <= b, 0 <= m, 1 <= n:
          y = attention q, k, v, bias, scale=0.25, causal={causal}
          return y
    """)
    for b, (m, n) in zip([1, 3] * 9, [*pairs(), (300, 520)]):
        q, k, v = torch.randn(b, m, 24), torch.randn(b, n + 1, 24), torch.randn(b, n + 1, 10)
        bias = torch.randn(b, m, n + 1).masked_fill(torch.rand(b, m, n + 1) < 0.3, -math.inf)
        seen = bias.masked_fill(torch.ones(m, n + 1).triu(1).bool(), -math.inf) if causal else bias
        expected = (q @ k.mT * 0.25 + seen).softmax(-1).nan_to_num() @ v
        assert_same(graph(q, k, v, bias, b=b, m=m, n=n + 1), [expected])


def test_indexing():
    graph = NativeGraph("""
        graph g(table: f32[m, 5], i: i64[n]) where 1 <= m, 0 <= n:
          rows = gather table, i
          summed = scatter table, rows, i, combine='add'
          return rows, summed
    """)
    for m, n in pairs():
        table, i = torch.randn(m + 1, 5), torch.randint(m + 1, (n,))
        assert_same(graph(table, i, m=m + 1, n=n), [table[i], table.index_add(0, i, table[i])])


BRANCHES = """
    symbols 0 <= n

    graph up(x: f32[n], y: f32[n]):
      e = exp x
      s = add e, y
      return s, x

    graph down(x: f32[n], y: f32[n]):
      s = neg y
      return y, s
"""


def test_cond_takes_each_branch_and_leaves_its_operands():
    graph = NativeGraph(f"""{BRANCHES}
    graph g(p: bool[()], x: f32[n]) where 0 <= n:
      y = mul x, x
      a, b = cond p, x, y, then=graph.up, otherwise=graph.down
      c = sub a, y
      return c, b, a
    """)
    for n in SIZES:
        x = torch.randn(n)
        y = x * x
        assert_same(graph(torch.tensor(True), x, n=n), [x.exp() + y - y, x, x.exp() + y])
        assert_same(graph(torch.tensor(False), x, n=n), [y - y, -y, y])


def test_a_loop_swaps_what_it_carries_and_may_hold_a_branch():
    graph = NativeGraph(f"""{BRANCHES}
    graph more(i: i64[()], a: f32[n], b: f32[n], limit: i64[()]):
      go = lt i, limit
      return go

    graph turn(i: i64[()], a: f32[n], b: f32[n], limit: i64[()]):
      one = full value=1, shape=(), dtype=i64
      next = add i, one
      first = lt i, one
      c, d = cond first, a, b, then=graph.up, otherwise=graph.down
      e = add c, d
      f = add e, b
      return next, f, a

    graph g(a: f32[n], b: f32[n], limit: i64[()]) where 0 <= n:
      zero = full value=0, shape=(), dtype=i64
      i, c, d = while_loop zero, a, b, limit, test=graph.more, body=graph.turn
      e = add d, a
      return i, c, e
    """)
    for n, limit in zip(SIZES, [0, 1, 2, 3, 4, 7, 1, 2]):
        a, b = c, d = torch.randn(n), torch.randn(n)
        for i in range(limit):
            c, d = (c.exp() + d + c if i == 0 else d - d) + d, c
        assert_same(graph(a, b, torch.tensor(limit), n=n), [torch.tensor(limit), c, d + a])


def test_a_size_that_depends_on_data():
    graph = NativeGraph("""
        symbols 0 <= count <= 40

        graph g(x: f32[40], k: i64[()]):
          e = exp x
          bind k, size=count
          head = slice e, axis=0, start=0, size=count, step=1
          total = reduce head, combine='add', axes=(0,)
          share = div head, total
          later = add e, total
          return share, later
    """)
    x = torch.randn(40)
    for k in (3, 0, 40, 1, 17):
        assert_same(graph(x, torch.tensor(k)), [x[:k].softmax(0), x.exp() + x[:k].exp().sum()])
    for k in (-1, 41):
        with pytest.raises(CheckFailed, match="out of range"):
            graph(x, torch.tensor(k))


def test_a_failed_check_leaves_the_inputs_as_they_were():
    graph = NativeGraph("""
        graph g(x: f32[50], limit: f32[1]):
          y = add x, x
          top = reduce y, combine='maximum', axes=(0,)
          under = lt top, limit
          fits = reshape under, shape=()
          check fits, error=False, message='too large'
          x <- y
          return
    """)
    x = torch.ones(50)
    graph(x, torch.tensor([3.0]))
    with pytest.raises(CheckFailed, match="too large"):
        graph(x, torch.tensor([3.0]))
    assert x.tolist() == [2.0] * 50


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("f32", torch.float32), ("i64", torch.int64), ("u8", torch.uint8)])
def test_argsort_is_stable_and_puts_nan_last(name, dtype, descending):
    graph = NativeGraph(f"""
        graph g(x: {name}[m, n]) where 0 <= m, 0 <= n:
          order = argsort x, descending={descending}
          return order
    """)
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.0] if name == "f32" else [0, 1, 2, 3, 127, 128, 255]
    for m, n in [*pairs(), (2, 3000)]:
        x = torch.tensor(values, dtype=dtype)[torch.randint(7, (m, n))]
        assert_same(graph(x, m=m, n=n), [x.argsort(dim=1, descending=descending, stable=True)])


@pytest.mark.parametrize("length", [127, 128, 129, 700])
@pytest.mark.parametrize(
    ("name", "dtype"), [("f32", torch.float32), ("f64", torch.float64), ("i16", torch.int16), ("i64", torch.int64)]
)
def test_argsort_orders_every_pattern_of_bits(name, dtype, length):
    graph = NativeGraph(f"""
        graph g(x: {name}[9, {length}]):
          up = argsort x, descending=False
          down = argsort x, descending=True
          return up, down
    """)
    x = torch.randint(256, (9, length * dtype.itemsize), dtype=torch.uint8).view(dtype)
    x[:, 5], x[:, 50] = (-math.nan, math.nan) if dtype.is_floating_point else (torch.iinfo(dtype).min, -1)
    assert_same(graph(x), [x.argsort(dim=1, descending=descending, stable=True) for descending in (False, True)])


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_floats_are_cast_exactly(name, dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    between = (halves.double() + halves.double().roll(1)).div(2).float()  # ties
    floats = torch.cat(
        [between, between.nextafter(torch.tensor(0.0)), torch.randint(2**31, (999,)).int().view(torch.float32)]
    )
    text = f"""
        graph g(h: {name}[{len(halves)}], f: f32[{len(floats)}]):
          wide = cast h, dtype=f32
          narrow = cast f, dtype={name}
          return wide, narrow
    """
    found, expected = run_graph(text, halves, floats), [halves.float(), floats.to(dtype)]
    assert_same(found, expected, tolerance=0)
    assert all(torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan()) for a, b in zip(found, expected))


@pytest.mark.parametrize(("name", "dtype"), [("f32", torch.float32), ("i64", torch.int64)])
def test_a_transposed_operand_and_scans_along_each_axis(name, dtype):
    graph = NativeGraph(f"""
        graph g(x: {name}[2, m, n], y: {name}[2, m, n] @ (m * n, 1, m)) where 0 <= m, 0 <= n:
          s = add x, y
          down = scan x, combine='add', axis=1
          along = scan x, combine='maximum', axis=2
          return s, down, along
    """)
    for m, n in pairs():
        x, y = (torch.randn(2, m, n) * 9).to(dtype), (torch.randn(2, n, m) * 9).to(dtype).mT
        assert_same(graph(x, y, m=m, n=n), [x + y, x.cumsum(1), x.cummax(2)[0]])


@pytest.mark.parametrize(("size", "stride", "width"), [(3, 1, 14), (5, 2, 21), (7, 1, "w")])
def test_a_depthwise_convolution_with_uneven_padding(size, stride, width):
    graph = NativeGraph(f"""
        graph g(x: f32[2, 21, 9, {width}], weight: f32[21, 1, {size}, {size}]){" where 4 <= w" * (width == "w")}:
          framed = pad x, low=(0, 0, 1, 1), high=(0, 0, 2, 2), value=0.5
          y = conv framed, weight, stride=({stride}, {stride}), dilation=(1, 1), groups=21
          z = relu y
          return z
    """)
    x, weight = torch.randn(2, 21, 9, 11 if width == "w" else width), torch.randn(21, 1, size, size)
    expected = F.conv2d(F.pad(x, (1, 2, 1, 2), value=0.5), weight, stride=stride, groups=21).relu()
    assert_same(graph(x, weight, w=11), [expected])
