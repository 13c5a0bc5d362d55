"""The ops of integer precision, and the formats of their operands.

The depth of a product is cut into equal *runs*, the last filled up with zeros. Every operand is stored in 32-bit words.

- A row of activations has a scale for each run. A run is its integers, then the scale, then the number that its sums
  start from.
- A column of weights has one scale. Matmuls read 16 columns side by side, a *panel*, so one layout serves every CPU.

With 16 bits, a run's norm is at most `NORM`, so by Cauchy and Schwarz no sum can leave 32 bits.

With 8 and 4 bits, both operands are first *rotated*: each block of 64 is multiplied by `SIGNS` and by a Hadamard
matrix. That leaves products as they are, and spreads outliers over the block. A weight is stored as a byte from 0 to
twice `WEIGHT`. Among 8 neighbouring activations, those at 0, 1, 4 and 5 have positive and negative sums within `GROUP`,
and so do the other four. So AVX2 can add four products in 16 bits, and gives the same sums as every other CPU.

With 4 bits, each group of 32 weights has a step and a base, and `nibble * step + base` is such a byte. A block is nine
words: the step and the base of its two groups, then the nibbles, with weights 0 to 3 of every 8 in the low ones.
"""

from drypoint.ir.dtypes import DType
from drypoint.ir.edit import every_node
from drypoint.ir.graph import Graph, op, require, require_equal
from drypoint.ir.graph import TensorType as Type
from drypoint.ir.sizes import Size, ceil_div, product

BITS = {"int16": 16, "int8": 8, "int4": 4}
PANEL, BLOCK, NIBBLE_GROUP = 16, 64, 32
TRAILER = 2  # words after each run of activations
LONGEST_RUN = 512
NORM = 46_300  # its square fits 32 bits, even after rounding has added half the root of `LONGEST_RUN` to it
LEAST_STEP = 2.0**-125  # the least scale, whose reciprocal is still finite
WEIGHT = 100
GROUP = 32_767 // (2 * WEIGHT)
# A bent function: the rotation spreads a constant block, and any other row of the Hadamard matrix, quite evenly.
SIGNS = tuple((-1) ** (place & place >> 3 & 7).bit_count() for place in range(BLOCK))
SHRINK = 4 * BLOCK  # a rotation divides by this, so that neither it nor a sum of four results can overflow


def grain(bits: int) -> int:
    """What the length of a run is a multiple of."""
    return 16 if bits == 16 else BLOCK


def row_words(bits: int, run: int) -> int:
    """The words in a run of activations that are to meet weights of `bits`."""
    return run * max(bits, 8) // 32 + TRAILER


def weight_words(bits: int, run: int) -> int:
    """The words in a run of one column."""
    return run // BLOCK * 9 if bits == 4 else run * bits // 32


def _runs(depth: Size, bits: int, run: int) -> Size:
    require(bits in BITS.values() and 0 < run <= LONGEST_RUN and run % grain(bits) == 0, "bad bits or run")
    require(isinstance(depth, int) and depth > 0, "the depth must be fixed")
    return ceil_div(depth, run)


@op
def quantise_rows(x: Type, *, bits: int, run: int) -> Type:
    """`[..., depth]` as `[..., runs, words]`, in 16 or 8 bits. A run that is not finite gets a scale of NaN."""
    require(x.dtype is DType.f32 and bits != 4, "bad operand")
    return Type(DType.i32, (*x.shape[:-1], _runs(x.shape[-1], bits, run), row_words(bits, run)))


@op
def quantise_weights(weight: Type, *, bits: int, run: int, panel: int) -> list[Type]:
    """`[..., columns, taps, depth]` as `[..., panels, words, panel]`, and each column's scale. A tap starts a run."""
    *batch, columns, taps, depth = weight.shape
    require(weight.dtype is DType.f32 and panel in (1, PANEL) and isinstance(columns * taps, int), "bad operand")
    words = taps * _runs(depth, bits, run) * weight_words(bits, run)
    return [Type(DType.i32, (*batch, ceil_div(columns, panel), words, panel)), Type(DType.f32, (*batch, columns))]


@op
def dequantise_weights(words: Type, *, bits: int, run: int, depth: int) -> Type:
    """The `[..., depth]` weights in some columns' `[..., words]`, but for their scales."""
    require(words.dtype is DType.i32 and bits != 4, "bad operand")
    require_equal(words.shape[-1:], (_runs(depth, bits, run) * weight_words(bits, run),))
    return Type(DType.f32, (*words.shape[:-1], depth))


@op
def integer_product(rows: Type, weights: Type, *, bits: int, run: int, axes: int, columns: int) -> Type:
    """`[*batch, *rows, *runs, words]` by `[*batch, panels, words, 16]`, but for the columns' scales.

    `runs` is `axes` axes. Each run's sum is exact. They are scaled, and added in order, in float32.
    """
    batch, split = weights.shape[:-3], len(rows.shape) - 1 - axes
    require(rows.dtype is weights.dtype is DType.i32 and axes > 0 and split >= len(batch), "bad operands")
    words = product(rows.shape[split:-1]) * _runs(run, bits, run) * weight_words(bits, run)
    require(isinstance(words, int) and words > 0 and columns > 0, "the depth must be fixed")
    require_equal(rows.shape[: len(batch)] + rows.shape[-1:], (*batch, row_words(bits, run)))
    require_equal(weights.shape[-3:], (ceil_div(columns, PANEL), words, PANEL))
    return Type(DType.f32, (*rows.shape[:split], columns))


def precisions(graph: Graph) -> list[str]:
    """The names of those that `graph` computes in."""
    used = {node.attrs["bits"] for node in every_node(graph) if node.op in (integer_product, dequantise_weights)}
    return [name for name, bits in BITS.items() if bits in used]


def is_quantised(graph: Graph) -> bool:
    return bool(precisions(graph))
