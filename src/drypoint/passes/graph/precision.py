"""Rewrite a graph for integer precision: matmuls, convolutions and table lookups read quantised weights.

The quantised weights become new inputs. A second graph computes them, once, from the float ones.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from drypoint.ir import control, integers, ops
from drypoint.ir import pointwise as pw
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.edit import (
    CONTROL_FLOW,
    blocks,
    drop_unused_operands,
    every_node,
    prune,
    replace_uses,
    sweep,
)
from drypoint.ir.graph import Graph, Location, Node, TensorType, Value, add_node, building, cursor, scalar
from drypoint.ir.integers import LONGEST_RUN, PANEL
from drypoint.ir.sizes import Shape, Size, hint, product
from drypoint.passes.graph.simplify import simplify
from drypoint.passes.graph.weights import Constants, Matrix, Weight

_NARROW = 64  # columns, or depth
_SMALL, _SMALL_TABLE = 1 << 15, 100_000  # elements; a convolution uses each of its own at many positions
_FEW_CHANNELS = 48  # with fewer, a convolution's whole window is one row
_WIDE = 8  # a matmul with so many times more columns than depth scores a vocabulary
_RUN_COST = 24  # what scaling a run's sums costs, in elements of depth
_LEAST_SPREAD = 0.02
_TRIVIAL = 64  # elements of a weight, below which no call needs looking into


class Layer(NamedTuple):
    """A use of weights. It has `bits`, or else stays in float for a `reason`."""

    names: tuple[str, ...]
    location: Location | None
    bits: int | None
    reason: str = ""


class Prepared(NamedTuple):
    """A new input of the quantised graph, and the value of the weights' graph that fills it.

    `key` is equal wherever the contents are. `name` is for a program's state.
    """

    input: Value
    value: Value
    key: Hashable
    name: str


class Quantised(NamedTuple):
    """`graph` has the old inputs, then `prepared` and `switches`. `weights` takes the old inputs at `positions`."""

    graph: Graph
    weights: Graph
    positions: list[int]
    prepared: list[Prepared]
    layers: list[Layer]
    switches: list[str]  # the name of the weight whose layer each one turns from float to integers


class _Packed(NamedTuple):
    """A weight's quantised parts. It was `(weight - centre) / spread` that was quantised, of those that there are."""

    bits: int
    run: int
    words: Value
    scales: Value
    spread: Value | None = None
    centre: Value | None = None


def quantise(graph: Graph, weights: Mapping[int, Weight], switched: bool = False) -> Quantised:
    """`weights` are by their positions among the inputs. `graph` stays as it is.

    If `switched`, each layer is computed in float too, and a bool input chooses between the two.
    """

    def constants(graph: Graph) -> Constants:
        return Constants(graph, {graph.inputs[position].value: weight for position, weight in weights.items()})

    def may_be_weight(x: Value) -> bool:
        is_large = x.rank > 1 and hint(product(x.shape)) > _TRIVIAL
        return is_large and (bool(before.origins(x)) or {*x.shape[-2:]} in stacked)

    def is_kept(call: Node) -> bool:
        return not any(map(may_be_weight, call.inputs))

    stacked = [{*value.shape[1:]} for at in weights if (value := graph.inputs[at].value).rank == 3]  # as experts are
    before = constants(graph)
    graph = simplify(graph, is_kept)
    rewriter = _Rewriter(graph, constants(graph), switched)
    rewriter.rewrite()
    rewriter.note_other_uses()
    graph.inputs.sort(key=lambda port: port.value in rewriter.switches)
    positions = {port.value: position for position, port in enumerate(graph.inputs)}
    needed = [positions[value] for value in rewriter.constants.inputs]
    layers, switches = [*dict.fromkeys(rewriter.layers)], [*rewriter.switches.values()]
    return Quantised(graph, rewriter.constants.graph, needed, rewriter.prepared, layers, switches)


def _run_length(depth: int, bits: int) -> int:
    """The one that wastes the least, on padding and on scaling."""
    lengths = range(LONGEST_RUN, 0, -integers.grain(bits))
    return min(lengths, key=lambda run: -(-depth // run) * (run + _RUN_COST))


def _float(x: Value) -> Value:
    return ops.cast(x, dtype=DType.f32) if x.dtype in HALVES else x


def _transposed(x: Value) -> Value:
    return ops.permute(x, axes=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _source(x: Value) -> Value:
    """What `x` was made from by views, casts and other steps that have one operand."""
    while x.node and len(x.node.inputs) == 1:
        x = x.node.inputs[0]
    return x


def _is_table(node: Node) -> bool:
    return node.op is ops.gather and len(node.inputs) == 2 and node.inputs[0].rank == 2


def _why_float(dtype: DType, columns: int, depth: int, least: int) -> str:
    if dtype is not DType.f32 and dtype not in HALVES:
        return f"it is {dtype.long_name}"
    if min(columns, depth) < _NARROW:
        return f"it is {columns} by {depth}, too narrow to gain"
    return f"it has {columns * depth} elements, too few to gain" if columns * depth < least else ""


class _Rewriter:
    def __init__(self, graph: Graph, constants: Constants, switched: bool) -> None:
        self.graph, self.constants, self.switched = graph, constants, switched
        self.switches: dict[Value, str] = {}
        self.prepared: list[Prepared] = []
        self.layers: list[Layer] = []
        self._decided: set[Weight] = set()
        self._packed: dict[Hashable, _Packed] = {}
        tables = [
            node.inputs[0] for node in every_node(graph) if _is_table(node) and self._may_be_table(node.inputs[0])
        ]
        self._table_rows = {table.shape[0] for table in tables if hint(product(table.shape)) >= _SMALL_TABLE}
        factors = (
            x for node in every_node(graph) if node.op is ops.matmul for x in node.inputs if constants.origins(x)
        )
        self._matmuls_of = Counter(_source(node.inputs[0]) for node in every_node(graph) if node.op is ops.matmul)
        self._factors = {constants.key(constants.matrix(x, False).source) for x in factors}

    def rewrite(self) -> None:
        """Uses change only after the sweep, since `constants` knows the values of the graph as it was."""
        new: dict[Value, Value] = {}

        def add_quantised(node: Node) -> None:
            if result := self._replacement(node):
                new[node.outputs[0]] = self._switch(node, result) if self.switched else result

        def finish(graph: Graph) -> None:
            replace_uses(graph, new)
            for node in graph.nodes:
                if node.op in CONTROL_FLOW:
                    for block in blocks(node):
                        finish(block)
                    drop_unused_operands(node)  # the float weights
            prune(graph)

        sweep(self.graph, add_quantised)
        finish(self.graph)

    def note_other_uses(self) -> None:
        """List the large weights that are read, but by nothing that has an integer form."""
        for node in every_node(self.graph):
            is_constant = bool(node.outputs and self.constants.origins(node.outputs[0]))
            if node.op in CONTROL_FLOW or (is_constant and node.op is not control.call):
                continue
            reader = node.attrs["target"] if node.op is control.call else node.op.name
            for x in node.inputs:
                if x.dtype in (DType.f32, DType.f64, *HALVES) and hint(product(x.shape)) >= _SMALL_TABLE:
                    if names := sorted(weight.factor.name for weight in self.constants.origins(x) - self._decided):
                        reason = f"its use in {reader} has no integer form"
                        self.layers.append(Layer(tuple(names), node.location, None, reason))
                        self._decided |= self.constants.origins(x)

    def _switch(self, node: Node, quantised: Value) -> Value:
        switch = self.graph.add_input("", TensorType(DType.bool, ()))
        self.switches[switch] = self.layers[-1].names[0]
        return pw.where(switch, quantised, add_node(node.op, node.inputs, node.attrs).outputs[0])

    def _replacement(self, node: Node) -> Value | None:
        origins = [self.constants.origins(x) for x in node.inputs]
        if node.op is ops.matmul and not all(origins):
            left, right = node.inputs
            if self.constants.origins((matrix := self.constants.matrix(right, True)).source):
                return self._matmul(left, matrix)
            if self.constants.origins((matrix := self.constants.matrix(left, False)).source):
                result = self._matmul(_transposed(right), matrix)
                return result and _transposed(result)
        if node.op is ops.conv and origins[1] and not origins[0]:
            return self._conv(node.inputs[0], node.inputs[1], **node.attrs)
        if _is_table(node) and self._may_be_table(node.inputs[0]):
            result = self._lookup(self.constants.unwidened(node.inputs[0]), node.inputs[1])
            return result and ops.cast(result, dtype=node.outputs[0].dtype)
        return None

    def _may_be_table(self, value: Value) -> bool:
        origins = self.constants.origins(value)
        return any(weight.is_parameter for weight in origins) and self.constants.unwidened(value).node is None

    def _choose(self, weight: Value, reason: str, least: int = 4, is_table: bool = False) -> int | None:
        """The bits for a use of `weight`, unless there is a `reason` against any. The decision is noted."""
        roles = [origin.table if is_table else origin.factor for origin in self.constants.origins(weight)]
        self._decided |= self.constants.origins(weight)
        asked = [role.bits for role in roles]
        if None in asked:
            reason = "no precision was asked for it"
        elif not self.constants.is_fixed(weight):
            reason = "it depends on a size that varies"
        bits = None if reason else max(least, *filter(None, asked))
        self.layers.append(Layer(tuple(sorted(role.name for role in roles)), cursor.location, bits, reason))
        return bits

    def _matmul(self, x: Value, matrix: Matrix) -> Value | None:
        *batch, columns, depth = matrix.shape
        least = 8 if columns in self._table_rows else 4
        reason = _why_float(x.dtype, columns, depth, _SMALL)
        if not (bits := self._choose(matrix.source, reason, least)):
            return None
        packed = self._pack_matrix(matrix, bits, PANEL, self._matmuls_of[_source(x)] > 1)
        if math.prod(batch) > 1:
            packed = packed if matrix.picked is None else _picked(packed, matrix.picked, x.shape[:-2])
            return _multiply(x, packed, columns) * ops.reshape(packed.scales, shape=(*x.shape[:-2], 1, columns))
        result = _multiply(x * packed.spread if packed.spread else x, packed, columns) * packed.scales
        return result + ops.reduce(x * packed.centre, combine="add", axes=(x.rank - 1,)) if packed.centre else result

    def _lookup(self, table: Value, index: Value) -> Value | None:
        rows, depth = (matrix := Matrix(table, False)).shape
        reason = _why_float(table.dtype, rows, depth, _SMALL_TABLE)
        if not (bits := self._choose(table, reason, 8, is_table=True)):
            return None
        panel = PANEL if self.constants.key(table) in self._factors else 1  # a tied table is stored once
        packed, index = self._pack_matrix(matrix, bits, panel), pw.minimum(pw.maximum(index, 0), rows - 1)
        words = ops.gather(_transposed(packed.words), pw.quotient(index, panel), pw.fmod(index, panel))
        scales = ops.reshape(ops.gather(packed.scales, index), shape=(*index.shape, 1))
        result = integers.dequantise_weights(words, bits=bits, run=packed.run, depth=depth) * scales
        return result * packed.spread + packed.centre if packed.centre else result

    def _conv(self, x: Value, weight: Value, stride: ops.Ints, dilation: ops.Ints, groups: int) -> Value | None:
        """Each pixel's channels are a row of their own, or with few channels, each window is."""
        filters, channels, *window = map(hint, weight.shape)
        each, taps, rank, count = filters // groups, math.prod(window), len(window), x.shape[0]
        reason = _why_float(x.dtype, each, channels * taps, _SMALL if channels < _FEW_CHANNELS else 0)
        if not (bits := self._choose(weight, reason)):
            return None
        by_windows, spatial = channels < _FEW_CHANNELS or taps == 1, range(3, 3 + rank)

        def arranged(weight: Value) -> Value:
            if by_windows:
                return ops.reshape(weight, shape=(groups, each, 1, channels * taps))
            return _transposed(ops.reshape(weight, shape=(groups, each, channels, taps)))

        packed = self._pack(weight, ("conv", groups), arranged, bits, PANEL)
        x, options = (
            ops.reshape(x, shape=(count, groups, channels, *x.shape[2:])),
            {"stride": stride, "dilation": dilation},
        )
        if by_windows:
            x = ops.windows(x, size=tuple(window), **options)
            x = ops.permute(x, axes=(1, 0, *spatial, 2, *range(3 + rank, x.rank)))
            sums = _multiply(ops.reshape(x, shape=(*x.shape[: 2 + rank], channels * taps)), packed, each)
        else:
            rows = _rows(ops.permute(x, axes=(1, 0, *spatial, 2)), packed)  # [group, image, *pixel, run, word]
            rows = ops.permute(rows, axes=(0, 1, rank + 2, rank + 3, *range(2, rank + 2)))
            rows = ops.windows(rows, size=tuple(window), **options)
            sums = _product(ops.permute(rows, axes=(0, 1, *range(4, rows.rank), 2, 3)), packed, rank, each)
        result = sums * ops.reshape(packed.scales, shape=(groups, *[1] * (rank + 1), each))
        result = ops.permute(result, axes=(1, 0, rank + 2, *range(2, rank + 2)))
        return ops.reshape(result, shape=(count, filters, *result.shape[3:]))

    def _pack_matrix(self, matrix: Matrix, bits: int, panel: int, shares_rows: bool = True) -> _Packed:
        """If it `shares_rows` with other matmuls, those are quantised once for all, which levelling would prevent."""
        *batch, columns, depth = matrix.shape
        batch = batch if math.prod(batch) > 1 else []

        def arranged(weight: Value) -> Value:
            return ops.reshape(_transposed(weight) if matrix.transposed else weight, shape=(*batch, columns, 1, depth))

        is_levelled = bits == 4 or (bits == 8 and not shares_rows and columns not in self._table_rows)
        balance = _centred if columns >= _WIDE * depth else _levelled if is_levelled else None
        balance = balance if panel == PANEL and not batch else None
        return self._pack(matrix.source, matrix.transposed, arranged, bits, panel, balance)

    def _pack(
        self,
        source: Value,
        arrangement: Hashable,
        arranged: Callable[[Value], Value],
        bits: int,
        panel: int,
        balance: Callable[[Value, int], dict[str, Value]] | None = None,
    ) -> _Packed:
        """Quantise `arranged(source)`, which is `[..., columns, taps, depth]`, unless that has been done."""
        if (key := (self.constants.key(source), arrangement, bits, panel, balance)) in self._packed:
            return self._packed[key]
        copy, location = self.constants.copy(source), cursor.location
        with building(self.constants.graph):
            cursor.location, weight = None, arranged(_float(copy))
            taken_out = balance(weight, bits) if balance else {}
            weight = weight - taken_out["centre"] if "centre" in taken_out else weight
            weight = weight / taken_out["spread"] if taken_out else weight
            run = _run_length(hint(weight.shape[-1]), bits)
            words, scales = integers.quantise_weights(weight, bits=bits, run=run, panel=panel)
        name, cursor.location = min(origin.table.name for origin in self.constants.origins(source)), location
        parts = {"words": words, "scales": scales, **taken_out}
        inputs = [self._prepare(value, (key, part), f"{name}_int{bits}_{part}") for part, value in parts.items()]
        self._packed[key] = _Packed(bits, run, *inputs)
        return self._packed[key]

    def _prepare(self, value: Value, key: Hashable, name: str) -> Value:
        self.prepared.append(Prepared(self.graph.add_input("", value.type, frozen=True), value, key, name))
        return self.prepared[-1].input


def _mean(x: Value, axis: int) -> Value:
    return ops.reduce(x, combine="add", axes=(axis,)) / hint(x.shape[axis])


def _centred(weight: Value, bits: int) -> dict[str, Value]:
    """The mean of a vocabulary's columns, and the root of their relative spread, at each depth.

    A language model's largest activations meet weights that are nearly the same for every word. Their product is then
    summed in float, and little of them is left to set the scale of the rest.
    """
    centre = _mean(weight, 0)
    deviation = centre - weight  # spelled unlike its other use, so that it is not kept in memory
    spread = pw.sqrt(_mean(deviation * deviation, 0)) + integers.LEAST_STEP
    relative = pw.sqrt(pw.maximum(spread / _mean(spread, 2), 0.01))
    return {
        "spread": ops.reshape(relative, shape=weight.shape[-1:]),
        "centre": ops.reshape(centre, shape=weight.shape[-1:]),
    }


def _levelled(weight: Value, bits: int) -> dict[str, Value]:
    """The size of a typical weight at each depth, relative to the others, and at most 1.

    Training makes the weights small where the activations are huge, and there the rounding of a weight counts most. So
    those weights are enlarged, and their activations shrunk. Means are of roots, so that a few outliers do not decide.
    In 8 bits the activations are rounded as coarsely as the weights, so it is the root of that size.
    """
    roots = pw.sqrt(pw.absolute(weight) / (_mean(pw.absolute(-weight), 2) + integers.LEAST_STEP))
    typical = _mean(roots, 0)
    relative = typical / _mean(typical, 2)
    spread = pw.where(relative < 1, pw.maximum(relative * relative if bits == 4 else relative, _LEAST_SPREAD), 1)
    return {"spread": ops.reshape(spread, shape=weight.shape[-1:])}


def _picked(stack: _Packed, index: Value | Size, batch: Shape) -> _Packed:
    """The matrices that `index` picks, one for each place in `batch`."""
    index = index if isinstance(index, Value) else scalar(index, DType.i64)
    index = (ops.expand if product(index.shape) == 1 and index.rank <= len(batch) else ops.reshape)(index, shape=batch)
    return stack._replace(words=ops.gather(stack.words, index), scales=ops.gather(stack.scales, index))


def _rows(x: Value, packed: _Packed) -> Value:
    return integers.quantise_rows(x, bits=max(packed.bits, 8), run=packed.run)


def _product(rows: Value, packed: _Packed, tap_axes: int, columns: int) -> Value:
    options = {"bits": packed.bits, "run": packed.run}
    return integers.integer_product(rows, packed.words, **options, axes=tap_axes + 1, columns=columns)


def _multiply(x: Value, packed: _Packed, columns: int) -> Value:
    return _product(_rows(x, packed), packed, 0, columns)
