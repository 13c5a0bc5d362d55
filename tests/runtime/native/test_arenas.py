"""Temporary memory: calls share it, give it back, and run out of it as eager does."""

import gc
import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from drypoint import runtime
from drypoint.runtime.native import arenas
from tests.graphs import NativeGraph
from tests.helpers import assert_compiles, assert_native, assert_same

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_arenas(monkeypatch):
    """The clock is stopped, so that only calls bring a review."""
    monkeypatch.setattr(arenas, "_SECONDS", 0.01)
    gc.collect()
    arenas.drop_all()
    watching = arenas._watching
    assert watching.acquire(timeout=60)
    with torch.no_grad():
        yield
    watching.release()


def held():
    return sum(arenas._sizes.values())


def block(inputs=4, width=2048):
    """Its temporary takes `4 * width` bytes for each row."""
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, inputs))


def exported(model, x):
    return drypoint.export(model, (x,), dynamic_shapes=({0: drypoint.Dim("rows")},))


def loaded(program, **options):
    drypoint.save(program, file := io.BytesIO(), targets="portable")
    file.seek(0)
    model = runtime.load(file, **options)
    return lambda x: torch.from_numpy(model(x.numpy()))


def compiled(model, x):
    return assert_compiles(model, x, options={"dynamic": True})


WAYS = {
    "compile": compiled,
    "module": lambda model, x: exported(model, x).module(),
    "runtime": lambda model, x: loaded(exported(model, x)),
}
every_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


@every_way
def test_callables_share_an_arena_and_give_it_back(make):
    models, small, large = [block() for _ in range(2)], torch.randn(5, 4), torch.randn(4096, 4)
    calls = [make(model, small) for model in models]
    calls[0](large)
    for_one = held()
    for model, call in zip(models, calls):
        assert_same(call(large), model(large))
    assert 32 * MIB <= held() == for_one
    for _ in range(2 * arenas._CALLS):
        calls[0](small)
    assert held() <= arenas._SPARE
    assert_same(calls[1](large), models[1](large))


def test_calls_that_never_enter_python_count_too():
    large, small = (assert_compiles(block(), torch.randn(rows, 4)) for rows in (4096, 5))
    assert held() >= 32 * MIB
    for _ in range(2 * arenas._CALLS):
        small(torch.ones(5, 4))
    assert held() <= arenas._SPARE
    assert_native(large)


def test_an_arena_in_steady_use_is_kept():
    fast = assert_compiles(block(), x := torch.randn(4096, 4))
    before = arenas._free.copy()
    for _ in range(3):
        arenas.review()
        fast(x)
    assert before and set(arenas._free) == set(before)


def test_an_idle_process_gives_its_arenas_back(monkeypatch):
    monkeypatch.setattr(arenas, "_watching", threading.Lock())
    fast = assert_compiles(block(), torch.randn(4096, 4))
    assert arenas._watching.acquire(timeout=60) and held() <= arenas._SPARE
    assert_native(fast)


def test_arenas_go_with_the_code():
    fast = assert_compiles(block(), torch.randn(4096, 4))
    assert held()
    del fast
    gc.collect()
    assert not held()


def test_a_call_inside_an_operator_has_an_arena_of_its_own():
    first, second, x = block(), block(), torch.randn(512, 4)
    inner, numpy_inner = assert_compiles(second, x), loaded(exported(second, x))

    @torch.library.custom_op("arenas::nested", mutates_args=())
    def nested(x: torch.Tensor) -> torch.Tensor:
        return numpy_inner(x) + inner(x)

    nested.register_fake(torch.empty_like)

    def outer(x):
        hidden = first[0](x).relu()
        return first[2](hidden * nested(first[2](hidden))[:, :1])

    assert_compiles(outer, x, native=False)
    operators = {"arenas::nested": lambda x: nested(torch.from_numpy(x)).numpy()}
    assert_same(loaded(drypoint.export(outer, (x,)), ops=operators)(x), outer(x))


def test_threads_never_share_an_arena_in_use():
    model, wrong = block(), []
    fast = compiled(model, torch.randn(5, 4))

    @torch.no_grad()
    def work(x):
        expected = model(x)
        for _ in range(30):
            wrong.append(not torch.allclose(fast(x), expected, atol=1e-4))
            arenas.review()

    workers = [threading.Thread(target=work, args=(torch.randn(rows, 4),)) for rows in (100, 300, 500)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert wrong == [False] * 90 and drypoint.explain(fast).compiled_calls > 90


def test_sizes_that_depend_on_data_reuse_the_arenas_of_earlier_ones():
    layer = block()

    def chain(x):
        for _ in range(5):
            x = layer(x[x[:, 0] > -100])
        return x

    fast = assert_compiles(chain, torch.randn(1024, 4))
    assert 8 * MIB <= held() < 32 * MIB
    assert_native(fast)


def test_what_a_loop_reads_outlasts_the_sizes_that_it_finds():
    graph = NativeGraph("""
        symbols 0 <= count <= 100000

        graph more(i: i64[()], total: i64[1], sums: i64[100000]):
          limit = full value=3, shape=(), dtype=i64
          go = lt i, limit
          return go

        graph turn(i: i64[()], total: i64[1], sums: i64[100000]):
          last = reduce sums, combine='maximum', axes=(0,)
          found = reshape last, shape=()
          bind found, size=count
          ramp = iota size=count
          junk = scan ramp, combine='add', axis=0
          most = reduce junk, combine='maximum', axes=(0,)
          new = add total, most
          one = full value=1, shape=(), dtype=i64
          next = add i, one
          return next, new

        graph g(x: i64[100000]):
          sums = scan x, combine='add', axis=0
          zero = full value=0, shape=(), dtype=i64
          none = full value=0, shape=(1,), dtype=i64
          i, total = while_loop zero, none, sums, test=graph.more, body=graph.turn
          return total
    """)
    assert graph(torch.ones(100_000, dtype=torch.int64))[0] == 3 * sum(range(100_000))


@pytest.mark.parametrize(
    "select",
    [
        lambda x, mask: mask.nonzero(),
        lambda x, mask: x.nonzero(),
        lambda x, mask: x.T.nonzero(as_tuple=True),
        lambda x, mask: torch.nonzero_static(mask, size=5),
        lambda x, mask: x[mask],
        lambda x, mask: x.masked_select(mask),
        lambda x, mask: x.masked_scatter(mask, x[0]),
        lambda x, mask: x.index_put((mask,), x[mask] * 2),
    ],
)
def test_a_sparse_mask_needs_little_memory(select):
    x = torch.zeros(2000, 2000)
    x[::50, ::70] = torch.randn(40, 29)
    fast = assert_compiles(select, x, x != 0)
    assert held() <= 2 * MIB
    assert_native(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool])
@pytest.mark.parametrize("spare", [0, 40])
def test_masked_scatter_keeps_each_bit_and_leaves_spare_values(dtype, spare):
    x, source = torch.tensor([-0.0, 0.0, 1.0, 2.0]).to(dtype), torch.tensor([-0.0, 0.0, 5.0, 6.0, 7.0]).to(dtype)
    x = torch.cat([x, x.new_zeros(spare)])
    fast = assert_compiles(torch.masked_scatter, x, x > 0, source)
    for mask in torch.tensor([[0, 0, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1], [1, 1, 1, 1]]).bool():
        mask = torch.cat([mask, mask.new_zeros(spare)])
        assert fast(x, mask, source).numpy().tobytes() == x.masked_scatter(mask, source).numpy().tobytes()


def outer_product(x):
    """For 2**24 rows it takes more than any address space has."""
    return (x @ x.T).relu() @ x


@pytest.mark.parametrize("function", [outer_product, lambda x: x @ x.T, lambda x: outer_product(x[x[:, 0] > 0])])
@every_way
def test_running_out_of_memory_raises_a_runtime_error(make, function):
    call = make(function, small := torch.rand(5, 1) + 1)
    with pytest.raises(RuntimeError, match="allocate"):
        call(torch.from_numpy(np.ones((1 << 24, 1), np.float32)))
    assert_same(call(small), function(small))


def test_effects_before_running_out_of_memory_are_eagers():
    log, total = [], torch.zeros(())

    def step(x):
        log.append(total.add_(1).item())
        result = outer_product(x)
        total.add_(10)
        return result

    fast = drypoint.compile(step, dynamic=True, fullgraph=True)
    for _ in range(2):
        fast(torch.ones(5, 1))
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        fast(torch.ones(1 << 24, 1))
    assert (log, total) == ([1, 12, 23], 23)
    assert_native(fast)
