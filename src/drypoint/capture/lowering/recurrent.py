"""`nn.RNN`, `nn.GRU` and `nn.LSTM`, as loops over time. The inputs of all steps are projected first, by one matmul."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.capture.lowering.composites import composes
from drypoint.capture.lowering.indexing import take
from drypoint.capture.lowering.loops import repeat
from drypoint.capture.lowering.shapes import cat, pad, select, stack, transpose, unsqueeze
from drypoint.capture.lowering.table import (
    assume_filled,
    conform,
    expect,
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
from drypoint.ir.sizes import Size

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


def _projected(x: Value, weights: Sequence[Value]) -> Value:
    """What the input adds to the gates, for all steps at once."""
    rows = merge_axes(conform(x, (*x.shape[:-1], weights[0].shape[1])), 0, x.rank - 1)
    given = _times_transposed(rows, weights[0])
    return reshape(given + weights[2] if len(weights) >= 4 else given, (*x.shape[:-1], given.shape[1]))


def _direction(
    cell: Cell, x: Value, states: list[Value], weights: Sequence[Value], backward: bool, packing: list[Value]
) -> list[Value]:
    """The hidden state after each step of `x`, and then the last states.

    `x` is `[time, batch, features]`; or, packed, it has a row for each step of each sequence that lasts so long.
    Then `packing` holds the first row of each step, and the number of its rows.
    """
    length, biased = (packing[0] if packing else x).shape[0], len(weights) >= 4
    others = list(weights[2 + biased :])

    def step(i: Value, outputs: Value, *rest: Value) -> list[Value]:
        old, (given, recall, *extra) = rest[: len(states)], rest[len(states) :]
        place = -i + (length - 1) if backward else i
        if packing:  # a sequence that is over writes to a spare row, and keeps its state
            start, size = (take(vector, 0, place) for vector in extra[len(others) :])
            sequences = ops.iota(size=old[0].shape[0])
            place = pw.where(sequences < size, start + sequences, x.shape[0])
        recalled = _times_transposed(old[0], recall)
        new = cell(take(given, 0, place), recalled + extra[0] if biased else recalled, *old)
        if len(weights) % 2:  # an LSTM with a projection
            new[0] = _times_transposed(new[0], extra[len(others) - 1])
        if packing:
            new = [pw.where(unsqueeze(sequences < size, 1), *pair) for pair in zip(new, old)]
        return [ops.scatter(outputs, new[0], place, combine=None), *new]

    outputs = full((x.shape[0] + bool(packing), *x.shape[1:-1], states[0].shape[1]), 0, x.dtype)
    outputs, *last = repeat(length, step, [outputs, *states], [_projected(x, weights), weights[1], *others, *packing])
    return [narrow(outputs, 0, 0, x.shape[0]), *last]


def _packing(x: Value, sizes: Value, batch: Size) -> list[Value]:
    assume_filled([x.shape[0], sizes.shape[0]])
    ends, later = ops.scan(sizes, combine="add", axis=0), pad(sizes, [-1], [1])
    fits = pw.eq(select(sizes, 0, 0), batch) & pw.eq(select(ends, 0, -1), x.shape[0])
    expect(fits & (sizes > 0) & (sizes >= later), "the sizes of a packed sequence do not fit its data")
    return [ends - sizes, sizes]


def _network(name: str, cell: Cell) -> None:
    @lowers(name)
    def run(x: Value, *args: Any) -> list[Value]:
        # A packed sequence brings its batch sizes in front, and has no `batch_first`.
        args = (*args, False) if x.rank == 2 else (None, *args)
        sizes, first, weights, _, layers, dropout, training, both_ways, batch_first = list[Any](args)
        only_if(x.dtype in FLOATS and not (training and layers > 1 and known(dropout)))
        x, directions = transpose(x, 0, 1) if batch_first else x, 1 + both_ways
        assume_filled(x.shape[:1])
        first = [first] if isinstance(first, Value) else first
        batch = (x if sizes is None else first[0]).shape[1]
        first = [conform(state, (layers * directions, batch, state.shape[2])) for state in first]
        packing = [] if sizes is None else _packing(x, sizes, batch)
        each, last = len(weights) // (layers * directions), []
        for layer in range(layers):
            outputs = []
            for number in range(layer * directions, (layer + 1) * directions):
                states, own = [select(state, 0, number) for state in first], weights[number * each :][:each]
                output, *states = _direction(cell, x, states, own, number % directions == 1, packing)
                outputs.append(output)
                last.append(states)
            x = cat(outputs, -1)
        return [transpose(x, 0, 1) if batch_first else x, *map(stack, zip(*last))]


_network("lstm", _lstm)
_network("gru", _gru)
_network("rnn_tanh", lambda given, recalled, hidden: [pw.tanh(given + recalled)])
_network("rnn_relu", lambda given, recalled, hidden: [pw.relu(given + recalled)])


@composes("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.dtype is not torch.int64 or lengths.shape != x.shape[1:2] or x.numel() == 0:
        return NotImplemented
    if not (lengths[1:] <= lengths[:-1]).all() & (lengths[-1] > 0) & (lengths[0] <= x.shape[0]):
        return NotImplemented
    present = torch.arange(x.shape[0])[:, None] < lengths
    sizes = present.sum(1)
    return x[present], sizes[sizes > 0]


@composes("_pad_packed_sequence")
def _unpack(rows: Tensor, sizes: Tensor, batch_first: bool, fill: Any, length: int) -> Any:
    if sizes.dtype is not torch.int64 or sizes.dim() != 1 or sizes.shape[0] == 0 or 0 < length < sizes.shape[0]:
        return NotImplemented
    sizes = functional.pad(sizes, (0, length - sizes.shape[0])) if length > 0 else sizes
    sequences = torch.arange(sizes[0].item())
    present, places = sequences < sizes[:, None], (sizes.cumsum(0) - sizes)[:, None] + sequences
    padded = rows[places * present].masked_fill(~present.view(*present.shape, *[1] * (rows.dim() - 1)), fill)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)
