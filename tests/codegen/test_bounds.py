"""Generated code stays inside its tensors: every input, output, constant and temporary ends at a protected page."""

import itertools
import random

import pytest
import torch

from drypoint.codegen.targets import TARGETS, runs_here
from drypoint.ir import ops, sizes
from drypoint.ir.dtypes import COMPUTED, HALVES, DType
from drypoint.ir.graph import Graph, Output, TensorType, building
from drypoint.passes.plan import memory, share_kernels
from drypoint.runtime.native import executable, frames
from tests.codegen.matmul.test_integers import product
from tests.graphs import NativeGraph, at_the_brink
from tests.helpers import run_python
from tests.passes.random_graphs import RandomGraph

DTYPES = sorted(COMPUTED | HALVES, key=str)
kept = []


def guarded_address(size):
    kept.append(at_the_brink((max(size, 1),), (1,), torch.uint8))
    return kept[-1].data_ptr()


def guard_all_memory():
    """From here on, each buffer of a plan has a region of its own, and each region a protected page."""
    memory._GAPS, share_kernels._FEWEST, occupy = (), 1 << 30, frames.Frame.occupy

    def occupy_guarded(frame, number):
        occupy(frame, number)
        values = frame._measured[number][0]
        for word, places in frame.layout.stages[number].regions.items():
            frame.words[word] = guarded_address(max(values[place] for place in places))

    def place_guarded(regions):
        addresses = {word: guarded_address(region.sizes[0]) for word, region in regions.items()}
        for region, block in zip(regions.values(), kept[len(kept) - len(regions) :]):
            block[: len(region.data)] = torch.tensor([*region.data], dtype=torch.uint8)
        return None, addresses

    frames.Frame.occupy, executable.place_constants = occupy_guarded, place_guarded


class Guarded(NativeGraph):
    def __call__(self, *inputs, **symbols):
        self.inputs = [at_the_brink(x.shape, x.stride(), x.dtype).copy_(x) for x in inputs]
        return super().__call__(*self.inputs, **symbols)

    def allocate(self, number, symbols):
        super().allocate(number, symbols)
        plain = self.outputs[number]
        self.outputs[number] = at_the_brink(plain.shape, plain.stride(), plain.dtype)
        return self.outputs[number].data_ptr()


def check_casts(target, rng):
    """Each dtype is stored from each of the widths that may be truncated, with a tail of one lane and with others."""
    pairs = [*itertools.product([DType.f32, DType.i32, DType.i64], DTYPES), *((dtype, DType.f32) for dtype in DTYPES)]
    pairs = [(old, new) for old, new in pairs if DType.f32 in (old, new) or new not in HALVES]
    varying = sizes.symbol("n", 1)
    cases = [(*pair, length) for pair in pairs for length in (17, rng.randrange(1, 33), varying)]
    with building(Graph("casts")) as graph:
        for old, new, length in cases:
            graph.outputs.append(Output(ops.cast(graph.add_input("", TensorType(old, (length,))), dtype=new)))
    run = Guarded(graph, target)
    for n in (1, 2, 15, 16, 17):
        inputs = [
            torch.randint(100, (n if size is varying else size,)).to(getattr(torch, old.long_name))
            for old, _, size in cases
        ]
        for x, found in zip(inputs, run(*inputs, n=n)):
            assert torch.equal(found, x.to(found.dtype))
        kept.clear()


def check_target(name, seed):
    guard_all_memory()
    target, rng = TARGETS[name], random.Random(seed)
    torch.manual_seed(seed)
    check_casts(target, rng)
    for case in (RandomGraph(rng.random()) for _ in range(4)):
        inputs, run = case.inputs(), Guarded(case.graph, target)
        expected = case.expected(inputs)
        torch.testing.assert_close([*run(*inputs, **case.numbers), *run.inputs], expected, rtol=1e-4, atol=1e-4)
    for bits, rows in ((16, 7), (8, 13), (4, 3), (4, 1)):
        x, w = torch.randn(rows, 65), torch.randn(81, 1, 65)
        found = Guarded(product(bits, rows, 81, 65, 128), target)(x, w)[0]
        assert (found - x @ w[:, 0].T).norm() < 0.1 * found.norm()


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if runs_here(target)])
def test_no_access_goes_past_a_tensor(name):
    """It runs in a process of its own, which a stray access kills."""
    assert run_python(f"from tests.codegen.test_bounds import *; check_target({name!r}, 0); print('done')") == "done\n"
