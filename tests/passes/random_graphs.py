"""Seeded graphs that give fusion, copy elision and the memory planner every chance to go wrong."""

import random

import torch

from drypoint.host.equivalents import EQUIVALENTS
from drypoint.ir import ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, IRError, Output, TensorType, building
from drypoint.ir.strides import dense


class RandomGraph:
    """Its values stay near 1 in size, so that any of them can be compared with one tolerance."""

    def __init__(self, seed, length=30):
        self.rng = rng = random.Random(seed)
        large = rng.random() < 0.3  # enough for threads
        self.numbers = {"m": rng.choice([1, 3, 8, 40]), "n": rng.choice([1, 5, 16, 33])}
        self.numbers = {name: size + 250 * large for name, size in self.numbers.items()}
        self.dims = [sizes.symbol(name, 1, hint=n) if rng.random() < 0.3 else n for name, n in self.numbers.items()]
        self.values = []
        with building(Graph("random")) as self.graph:
            for shape in [self.dims, self.dims, self.dims[::-1], self.dims[1:], (2, *self.dims), ()]:
                frozen = rng.random() < 0.2 and all(type(size) is int for size in shape)
                strides = dense(tuple(shape), rng.sample(range(len(shape)), len(shape))) if rng.random() < 0.3 else None
                self.values.append(self.graph.add_input("", TensorType(DType.f32, tuple(shape)), strides, frozen))
            while len(self.values) < length:
                self.grow()
        self.graph.outputs = [
            Output(x, None, rng.random() < 0.5) for x in [self.values[-1], *rng.sample(self.values, 3)]
        ]
        for target, _, frozen in self.graph.inputs:
            if not frozen and rng.random() < 0.4:
                self.graph.mutations[target] = rng.choice([x for x in self.values if x.type == target.type])

    def pick(self):
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.6 else self.values)

    def grow(self):
        rules = [self.pointwise] * 5 + [self.reduce] * 2 + [self.view, self.matmul, self.join, self.index]
        rules += [self.update, self.overwrite]
        try:
            value = self.rng.choice(rules)(self.pick())
        except (IRError, IndexError, ValueError):  # the operands do not suit the op
            return
        if self.number(sizes.product(value.shape)) < 400_000:
            self.values.append(value)

    def pointwise(self, x):
        y = self.pick()
        return self.rng.choice([lambda: (x + y) * 0.7, lambda: pw.tanh(x * y), lambda: pw.maximum(x, -y), lambda: -x])()

    def reduce(self, x):
        axes = tuple(sorted(self.rng.sample(range(x.rank), self.rng.randint(1, x.rank))))
        if self.rng.random() < 0.3:
            return ops.reduce(x, combine="maximum", axes=axes)
        return ops.reduce(x, combine="add", axes=axes) / sizes.product(x.shape[axis] for axis in axes)

    def view(self, x):
        axis, kind = self.rng.randrange(x.rank), self.rng.randrange(5)
        size = x.shape[axis]
        if kind == 0:
            return ops.permute(x, axes=tuple(self.rng.sample(range(x.rank), x.rank)))
        if kind == 1:
            return ops.reshape(x, shape=tuple(self.rng.sample(x.shape, x.rank)))
        if kind == 2:
            return ops.slice_(x, axis=axis, start=size - 1, size=size, step=-1)
        if kind == 3:
            return ops.expand(ops.slice_(x, axis=axis, start=size // 2, size=1, step=1), shape=x.shape)
        return ops.scan(x, combine="maximum", axis=axis)

    def matmul(self, x):
        y = self.rng.choice([y for y in self.values if y.rank == x.rank > 1])
        y = y if y.shape[-2] == x.shape[-1] else ops.permute(y, axes=(*range(y.rank - 2), y.rank - 1, y.rank - 2))
        return ops.matmul(x, y) / x.shape[-1]

    def update(self, x):
        part = self.rng.choice([y for y in self.values if x.rank and y.shape[1:] == x.shape[1:] and y.rank == x.rank])
        part, strides = ops.slice_(part, axis=0, start=0, size=1, step=1), dense(x.shape)
        return ops.update(x, part, strides=strides, offset=strides[0] * self.rng.choice([0, x.shape[0] - 1]))

    def overwrite(self, x):
        """Every element, in another order."""
        part = self.rng.choice([y for y in self.values if sizes.product(y.shape) == sizes.product(x.shape)])
        strides = dense(part.shape, self.rng.sample(range(part.rank), part.rank))
        return ops.update(x, part, strides=strides, offset=0)

    def index(self, x):
        places = pw.fmod(ops.iota(size=x.shape[0]) * self.rng.choice([1, 2]), x.shape[0])
        rows = ops.gather(self.rng.choice([y for y in self.values if y.type == x.type]), places)
        return rows if self.rng.random() < 0.5 else ops.scatter(x, rows, places, combine="maximum")

    def join(self, x):
        """Shifted along an axis, with padding or a part of another value coming in."""
        axis = self.rng.randrange(x.rank)
        one = tuple(int(other == axis) for other in range(x.rank))
        if self.rng.random() < 0.5:
            longer = ops.pad(x, low=one, high=one, value=self.rng.choice([0.0, 1.0]))
        else:
            longer = ops.concat(x, self.rng.choice([y for y in self.values if y.type == x.type]), axis=axis)
        return ops.slice_(longer, axis=axis, start=self.rng.randint(0, 1), size=x.shape[axis], step=1)

    def number(self, item):
        if type(item) is tuple:
            return tuple(map(self.number, item))
        return sizes.evaluate(item, lambda symbol: self.numbers[symbol.name]) if type(item) is sizes.Sym else item

    def inputs(self):
        layouts = [(x.shape, dense(x.shape) if strides is None else strides) for x, strides, _ in self.graph.inputs]
        return [torch.empty_strided(*self.number(layout)).normal_() for layout in layouts]

    def expected(self, inputs):
        """By torch: the outputs, and the inputs as the run leaves them."""
        known = {port.value: x.clone() for port, x in zip(self.graph.inputs, inputs)}
        for node in self.graph.nodes:
            attrs = {name: self.number(attr) for name, attr in node.attrs.items()}
            known[node.outputs[0]] = EQUIVALENTS[node.op](*map(known.get, node.inputs), **attrs)
        after = [known[self.graph.mutations.get(port.value, port.value)] for port in self.graph.inputs]
        return [known[port.value] for port in self.graph.outputs] + after
