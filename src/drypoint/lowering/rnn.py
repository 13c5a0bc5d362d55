"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as loops over time. The inputs of all steps are projected first, by one matmul."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import FLOATS
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size
from drypoint.lowering.composites import composes, require
from drypoint.lowering.helpers import assume_filled, conform, full, insist, known, merge_axes, narrow, reshape
from drypoint.lowering.indexing import take
from drypoint.lowering.reductions import reduced
from drypoint.lowering.registry import lowers, only_if
from drypoint.lowering.views import cat, pad, select, stack, transpose, unsqueeze

Values = list[Value]


class RnnCell(NamedTuple):
    """`step` takes the projections of the input and of the hidden state, and the states. It gives the new states.

    `backward` takes the gradients of those first. It gives those of the projections, or one for both if they are only
    ever added; and those of the old states, but for what flows through the projection.
    """

    step: Callable[..., Values]
    backward: Callable[..., tuple[Values, list[Any]]]
    adds_projections: bool = True


def _gates(x: Value, number: int) -> Values:
    size = x.shape[-1] // number
    return [narrow(x, x.rank - 1, gate * size, size) for gate in range(number)]


def _lstm_gates(given: Value, recalled: Value, memory: Value) -> Values:
    admit, keep, news, emit = _gates(given + recalled, 4)
    admit, keep, news, emit = pw.sigmoid(admit), pw.sigmoid(keep), pw.tanh(news), pw.sigmoid(emit)
    return [admit, keep, news, emit, keep * memory + admit * news]


def _lstm(given: Value, recalled: Value, hidden: Value, memory: Value) -> Values:
    *_, emit, memory = _lstm_gates(given, recalled, memory)
    return [emit * pw.tanh(memory), memory]


def _lstm_backward(grads: Values, given: Value, recalled: Value, hidden: Value, memory: Value) -> Any:
    admit, keep, news, emit, new_memory = _lstm_gates(given, recalled, memory)
    level = pw.tanh(new_memory)
    of_memory = grads[1] + grads[0] * emit * (1 - level * level)
    slopes = [news * admit * (1 - admit), memory * keep * (1 - keep), admit * (1 - news * news)]
    of_gates = cat([*(of_memory * slope for slope in slopes), grads[0] * level * emit * (1 - emit)], -1)
    return [of_gates], [0, of_memory * keep]


def _gru_gates(given: Value, recalled: Value) -> Values:
    (reset, keep, news), (old_reset, old_keep, old_news) = _gates(given, 3), _gates(recalled, 3)
    reset = pw.sigmoid(reset + old_reset)
    return [reset, pw.sigmoid(keep + old_keep), pw.tanh(news + reset * old_news), old_news]


def _gru(given: Value, recalled: Value, hidden: Value) -> Values:
    _, keep, news, _ = _gru_gates(given, recalled)
    return [(hidden - news) * keep + news]


def _gru_backward(grads: Values, given: Value, recalled: Value, hidden: Value) -> Any:
    reset, keep, news, old_news = _gru_gates(given, recalled)
    of_news = grads[0] * (1 - keep) * (1 - news * news)
    shared = [of_news * old_news * reset * (1 - reset), grads[0] * (hidden - news) * keep * (1 - keep)]
    return [cat([*shared, of_news], -1), cat([*shared, of_news * reset], -1)], [grads[0] * keep]


def _plain_cell(activation: Callable[[Value], Value], backward: Callable[[Value, Value], Value]) -> RnnCell:
    return RnnCell(
        lambda given, recalled, hidden: [activation(given + recalled)],
        lambda grads, given, recalled, hidden: ([backward(grads[0], activation(given + recalled))], [0]),
    )


CELLS = {
    "lstm": RnnCell(_lstm, _lstm_backward),
    "gru": RnnCell(_gru, _gru_backward, adds_projections=False),
    "rnn_tanh": _plain_cell(pw.tanh, lambda grad, y: grad * (1 - y * y)),
    "rnn_relu": _plain_cell(pw.relu, lambda grad, y: pw.where(y <= 0, 0, grad)),
}


def _rows(x: Value) -> Value:
    return merge_axes(x, 0, x.rank - 1)


class Direction:
    """One layer, run one way through time.

    `x` is `[time, batch, features]`. Or it is packed, with `sizes[t]` rows for the sequences that last until step `t`.
    """

    def __init__(
        self, cell: RnnCell, x: Value, sizes: Value | None, first: Values, weights: Values, back: bool
    ) -> None:
        only_if(x.dtype in FLOATS)
        self.cell, self.weights, self.back, self.biased = cell, weights, back, len(weights) >= 4
        self.length, self.batch = (sizes or x).shape[0], x.shape[1] if sizes is None else first[0].shape[0]
        assume_filled([self.length, x.shape[0]])
        self.x = conform(x, (*x.shape[:-1], weights[0].shape[1]))
        self.first = [conform(state, (self.batch, state.shape[1])) for state in first]
        self.packing = [] if sizes is None else [self._starts(sizes), sizes]
        given = ops.matmul(_rows(self.x), transpose(weights[0]))
        self.given = reshape(given + weights[2] if self.biased else given, (*x.shape[:-1], given.shape[1]))
        self.history: Values = []

    def _starts(self, sizes: Value) -> Value:
        ends, later = ops.scan(sizes, combine="add", axis=0), pad(sizes, [-1], [1])
        fits = pw.eq(select(sizes, 0, 0), self.batch) & pw.eq(select(ends, 0, -1), self.x.shape[0])
        insist(fits & (sizes > 0) & (sizes >= later), "the sizes of a packed sequence do not fit its data")
        return ends - sizes

    def _scan(
        self, step: Callable[..., Any], states: Values, read: Values, fixed: Values, widths: Sequence[Size], back: bool
    ) -> tuple[Values, Values]:
        """`step(states, parts of read, fixed)` gives parts of results of `widths`, and new states. Both at the end."""
        rows, spare = self.x.shape[0], bool(self.packing)

        def body(i: Value, *operands: Value) -> Values:
            rest = iter(operands)
            results, old, sources, constants, packing = (
                [next(rest) for _ in group] for group in (widths, states, read, fixed, self.packing)
            )
            place = -i + (self.length - 1) if back else i
            if packing:  # a sequence that is over writes to a spare row, and keeps its state
                start, size = (take(vector, 0, place) for vector in packing)
                present = ops.iota(size=self.batch) < size
                place = pw.where(present, start + ops.iota(size=self.batch), rows)
            parts, new = step(old, [take(source, 0, place) for source in sources], constants)
            new = [pw.where(unsqueeze(present, 1), *pair) for pair in zip(new, old)] if packing else new
            return [*(ops.scatter(result, part, place, combine=None) for result, part in zip(results, parts)), *new]

        blanks = [full((rows + spare, *self.x.shape[1:-1], width), 0, self.x.dtype) for width in widths]
        ends = repeat(self.length, body, [*blanks, *states], [*read, *fixed, *self.packing])
        return [narrow(result, 0, 0, rows) for result in ends[: len(widths)]], ends[len(widths) :]

    def forward(self, for_backward: bool = False) -> Values:
        """The hidden state after each step, and then the last states."""

        def step(old: Values, given: Values, weights: Values) -> tuple[Values, Values]:
            recalled = ops.matmul(old[0], transpose(weights[0]))
            recalled = recalled + weights[1] if self.biased else recalled
            new = self.cell.step(given[0], recalled, *old)
            if len(self.weights) % 2:  # an LSTM with a projection
                new[0] = ops.matmul(new[0], transpose(weights[-1]))
            return [new[0], recalled, *old], new

        kept = [self.first[0], self.given, *self.first] if for_backward else self.first[:1]
        weights, widths = [self.weights[1], *self.weights[2 + self.biased :]], [x.shape[-1] for x in kept]
        (outputs, *self.history), last = self._scan(step, self.first, [self.given], weights, widths, self.back)
        return [outputs, *last]

    def backward(self, of_outputs: Value, *of_last: Value) -> Values:
        """The gradients of `x`, of the first states and of the weights, of which none may be a projection."""

        def step(of_new: Values, parts: Values, weights: Values) -> tuple[Values, Values]:
            of_gates, of_old = self.cell.backward([of_new[0] + parts[0], *of_new[1:]], *parts[1:])
            return of_gates, [ops.matmul(of_gates[-1], weights[0]) + of_old[0], *of_old[1:]]

        read, widths = (
            [of_outputs, self.given, *self.history],
            [self.given.shape[-1]] * (2 - self.cell.adds_projections),
        )
        of_gates, of_first = self._scan(step, list(of_last), read, self.weights[1:2], widths, not self.back)
        of_given, of_recalled = _rows(of_gates[0]), _rows(of_gates[-1])
        pairs = [(of_given, self.x), (of_recalled, self.history[1])]
        of_weights = [ops.matmul(transpose(grad), _rows(x)) for grad, x in pairs]
        of_biases = [reduced(grad, "add", 0) for grad, _ in pairs if self.biased]
        return [reshape(ops.matmul(of_given, self.weights[0]), self.x.shape), *of_first, *of_weights, *of_biases]


class Network(NamedTuple):
    """The arguments of `lstm` and its kind, as tensors or as values."""

    x: Any
    sizes: Any
    first: Any
    weights: Any
    biased: bool
    layers: int
    dropout: Any
    training: bool
    both_ways: bool
    batch_first: bool = False

    @classmethod
    def of(cls, x: Any, *args: Any) -> "Network":
        network = cls(x, *args) if len(x.shape) == 2 else cls(x, None, *args)
        return network if isinstance(network.first, list | tuple) else network._replace(first=[network.first])

    def directions(self, layer: int) -> list[tuple[int, Any, bool]]:
        """For each: the number of its states, its weights, and whether it runs back in time."""
        count = 1 + self.both_ways
        each, numbers = len(self.weights) // (self.layers * count), range(layer * count, (layer + 1) * count)
        return [(number, list(self.weights[number * each :][:each]), number % count == 1) for number in numbers]


def _network(cell: RnnCell, *args: Any) -> Values:
    net, last = Network.of(*args), []
    only_if(not (net.training and net.layers > 1 and known(net.dropout)))
    x = transpose(net.x, 0, 1) if net.batch_first else net.x
    first = [conform(state, (net.layers * (1 + net.both_ways), *state.shape[1:])) for state in net.first]
    for layer in range(net.layers):
        results = [
            Direction(cell, x, net.sizes, [select(state, 0, number) for state in first], weights, back).forward()
            for number, weights, back in net.directions(layer)
        ]
        x = cat([outputs for outputs, *_ in results], -1)
        last += [states for _, *states in results]
    return [transpose(x, 0, 1) if net.batch_first else x, *map(stack, zip(*last))]


for _name, _cell in CELLS.items():
    lowers(_name)(functools.partial(_network, _cell))


@composes("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.dtype is not torch.int64 or lengths.shape != x.shape[1:2] or x.numel() == 0:
        return NotImplemented
    valid = (lengths[1:] <= lengths[:-1]).all() & (lengths[-1] > 0) & (lengths[0] <= x.shape[0])
    require(valid, "the lengths of sequences are out of order or out of range")
    present = torch.arange(x.shape[0])[:, None] < lengths
    sizes = present.sum(1)
    return x[present], sizes[sizes > 0]


@composes("_pad_packed_sequence")
def _unpack(rows: Tensor, sizes: Tensor, batch_first: bool, fill: Any, length: int) -> Any:
    if sizes.dtype is not torch.int64 or sizes.dim() != 1 or 0 < length < sizes.shape[0]:
        return NotImplemented
    if sizes.shape[0] == 0:
        raise RuntimeError("a packed sequence has no steps")
    require((sizes[1:] <= sizes[:-1]).all() & (sizes[-1] > 0), "the sizes of a packed sequence are out of order")
    sizes = functional.pad(sizes, (0, length - sizes.shape[0])) if length > 0 else sizes
    sequences = torch.arange(sizes[0].item())
    present, places = sequences < sizes[:, None], (sizes.cumsum(0) - sizes)[:, None] + sequences
    padded = rows[places * present].masked_fill(~present.view(*present.shape, *[1] * (rows.dim() - 1)), fill)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)
