"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as loops over time. The inputs of all steps are projected first, by one matmul."""

from collections.abc import Callable, Sequence
from typing import Any

from drypoint.capture.lowering.indexing import take
from drypoint.capture.lowering.loops import repeat
from drypoint.capture.lowering.shapes import cat, select, transpose, unsqueeze
from drypoint.capture.lowering.table import (
    Scalar,
    assume_filled,
    conform,
    full,
    known,
    lowers,
    merge_axes,
    narrow,
    only_if,
    reshape,
)
from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import FLOATS
from drypoint.ir.graph import Value

# From the projections of the input and of the hidden state, and from the states, to the new states.
Cell = Callable[..., list[Value]]


def gates(x: Value, number: int) -> list[Value]:
    size = x.shape[-1] // number
    return [narrow(x, x.rank - 1, gate * size, size) for gate in range(number)]


def _lstm(given: Value, recalled: Value, hidden: Value, memory: Value) -> list[Value]:
    admit, keep, news, emit = gates(given + recalled, 4)
    memory = pw.sigmoid(keep) * memory + pw.sigmoid(admit) * pw.tanh(news)
    return [pw.sigmoid(emit) * pw.tanh(memory), memory]


def _gru(given: Value, recalled: Value, hidden: Value) -> list[Value]:
    (reset, keep, news), (old_reset, old_keep, old_news) = gates(given, 3), gates(recalled, 3)
    news = pw.tanh(news + pw.sigmoid(reset + old_reset) * old_news)
    return [(hidden - news) * pw.sigmoid(keep + old_keep) + news]


def _times_transposed(x: Value, weight: Value) -> Value:
    return ops.matmul(x, transpose(weight))


def _direction(cell: Cell, x: Value, states: list[Value], weights: Sequence[Value], backward: bool) -> list[Value]:
    """The hidden state after each step of `x`, and then the last states."""
    (length, batch, _), biased = x.shape, len(weights) >= 4
    given = _times_transposed(merge_axes(conform(x, (length, batch, weights[0].shape[1])), 0), weights[0])
    given = reshape(given + weights[2] if biased else given, (length, batch, given.shape[1]))

    def step(i: Value, outputs: Value, *rest: Value) -> list[Value]:
        old, (given, recall, *others) = rest[: len(states)], rest[len(states) :]
        time = -i + (length - 1) if backward else i
        recalled = _times_transposed(old[0], recall)
        new = cell(take(given, 0, time), recalled + others[0] if biased else recalled, *old)
        if len(weights) % 2:  # an LSTM with a projection
            new[0] = _times_transposed(new[0], others[-1])
        return [ops.scatter(outputs, new[0], time, combine=None), *new]

    outputs = full((length, *states[0].shape), 0, x.dtype)
    return repeat(length, step, [outputs, *states], [given, weights[1], *weights[2 + biased :]])


def _network(name: str, cell: Cell) -> None:
    @lowers(name)
    def run(x: Value, first: Any, weights: Any, biased: Any, layers: int, dropout: Scalar, *flags: Any) -> list[Value]:
        only_if(isinstance(biased, bool) and x.dtype in FLOATS)  # a packed sequence has one more argument
        training, both_ways, batch_first = flags
        only_if(not (training and layers > 1 and known(dropout)))
        x, directions = transpose(x, 0, 1) if batch_first else x, 1 + both_ways
        assume_filled(x.shape[:1])
        first = [first] if isinstance(first, Value) else first
        first = [conform(state, (layers * directions, x.shape[1], state.shape[2])) for state in first]
        each, last = len(weights) // (layers * directions), []
        for layer in range(layers):
            outputs = []
            for number in range(layer * directions, (layer + 1) * directions):
                states, own = [select(state, 0, number) for state in first], weights[number * each :][:each]
                output, *states = _direction(cell, x, states, own, backward=number % directions == 1)
                outputs.append(output)
                last.append([unsqueeze(state, 0) for state in states])
            x = cat(outputs, 2)
        return [transpose(x, 0, 1) if batch_first else x, *map(cat, zip(*last))]


_network("lstm", _lstm)
_network("gru", _gru)
_network("rnn_tanh", lambda given, recalled, hidden: [pw.tanh(given + recalled)])
_network("rnn_relu", lambda given, recalled, hidden: [pw.relu(given + recalled)])
