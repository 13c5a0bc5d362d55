"""Seeded matmuls and convolutions in every form, on operands that end where their memory does, on many threads."""

import random

import pytest
import torch
import torch.nn.functional as F

from drypoint.codegen import host_target
from drypoint.ir import ops, sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, TensorType, building
from drypoint.ir.strides import dense
from tests.graphs import NativeGraph, at_the_brink
from tests.helpers import assert_same

LENGTHS = [1, 2, 3, 7, 8, 13, 16, 31, 32, 49, 64, 97, 128, 197, 290, 400]


class Case:
    def __init__(self, seed):
        self.rng, self.graph, self.numbers, self.inputs = random.Random(seed), Graph("case"), {}, []
        self.dtype = self.rng.choice([DType.f32] * 5 + [DType.f64])

    def size(self, choices, symbolic=0.2):
        number, name = self.rng.choice(choices), f"s{len(self.numbers)}"
        if self.rng.random() >= symbolic:
            return number
        self.numbers[name] = number
        return sizes.symbol(name, min(choices), hint=self.rng.choice(choices))

    def operand(self, *shape):
        strides = dense(shape, self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.6 else None)
        frozen = self.rng.random() < 0.25 and not any(sizes.symbols(shape))
        known = (sizes.evaluator(part)(self.numbers) for part in (shape, strides))
        self.inputs.append(at_the_brink(*known, getattr(torch, self.dtype.long_name)).normal_())
        return self.graph.add_input("", TensorType(self.dtype, shape), strides, frozen)

    def check(self, results, expected):
        self.graph.outputs = [Output(value) for value in results]
        graph = NativeGraph(self.graph, host_target()._replace(cores=self.rng.choice([2, 32])))
        graph.threads = 1
        alone = graph(*self.inputs, **self.numbers)
        assert_same(alone, expected, tolerance=2e-5)
        graph.threads = self.rng.choice([2, 3, 17])
        assert_same(graph(*self.inputs, **self.numbers), alone, tolerance=0)


@pytest.mark.parametrize("seed", range(8))
def test_a_matmul(target, seed):
    case = Case(f"{target.name} {seed}")
    batch, m, n, k = case.size([1, 1, 3]), case.size(LENGTHS), case.size(LENGTHS), case.size([*LENGTHS, 800, 4608])
    with building(case.graph):
        result = ops.matmul(case.operand(batch, m, k), case.operand(batch, k, n)) + case.operand(n)
    a, b, bias = case.inputs
    case.check([result], [a @ b + bias])


@pytest.mark.parametrize("seed", range(5))
def test_a_convolution_and_the_gradient_of_its_weight(target, seed):
    case = Case(f"{target.name} {seed}")
    rng, groups = case.rng, case.rng.choice([1, 1, 1, 2, 24])
    inputs, outputs = rng.choices([1, 3] if groups > 2 else [3, 32, 48, 64, 70], k=2)
    window, stride = rng.choice([(3, 3), (3, 3), (1, 1), (2, 5)]), rng.choice([(1, 1), (1, 1), (2, 1)])
    shape = case.size([1, 2, 16]), inputs * groups, case.size([3, 8, 17]), case.size([5, 9, 22])
    check_convolution(case, shape, groups, inputs, outputs, window, stride)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "window"),
    [(40, 1, 1, (3, 3)), (19, 1, 1, (5, 5)), (16, 1, 1, (2, 13)), (5, 8, 8, (3, 3)), (1, 16, 16, (3, 3))],
)
def test_a_convolution_of_narrow_groups_or_few_channels(target, groups, inputs, outputs, window):
    case = Case(f"{target.name} {groups}")
    shape = case.size([1, 6]), inputs * groups, case.size([8, 26]), case.size([15, 30])
    check_convolution(case, shape, groups, inputs, outputs, window, case.rng.choice([(1, 1), (1, 1), (2, 2)]))


@pytest.mark.parametrize("breadth", [3, 8, 9, 21, 25])
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_depthwise_convolution_of_a_breadth_that_no_patch_divides(breadth, symbolic):
    case = Case(breadth)
    case.numbers["breadth"] = breadth
    size = sizes.symbol("breadth", 3, hint=20) if symbolic else breadth
    check_convolution(case, (2, 19, 5, size), 19, 1, 1, (3, 3), (1, 1))


@pytest.mark.parametrize(("inputs", "outputs", "window"), [(32, 3, (3, 3)), (37, 1, (1, 1)), (13, 2, (2, 5))])
def test_a_convolution_with_very_few_filters(target, inputs, outputs, window):
    case = Case(f"{target.name} {inputs}")
    groups = case.rng.choice([1, 1, 2])
    shape = case.size([1, 3]), inputs * groups, case.size([8, 11]), case.size([15, 30])
    check_convolution(case, shape, groups, inputs, outputs, window, case.rng.choice([(1, 1), (1, 1), (2, 2)]))


def check_convolution(case, shape, groups, inputs, outputs, window, stride):
    options = {"stride": stride, "dilation": (1, 1), "groups": groups}
    with building(case.graph):
        x = case.operand(*shape)
        y = ops.conv(x, case.operand(outputs * groups, inputs, *window), **options)
        results = [y, ops.conv_weight(x, case.operand(*y.shape), size=window, **options)]
    x, weight, gradient = (tensor.double() for tensor in case.inputs)
    expected = F.conv2d(x, weight, **options), torch.nn.grad.conv2d_weight(x, weight.shape, gradient, **options)
    case.check(results, [tensor.to(case.inputs[0].dtype) for tensor in expected])
