"""torch's CPU generator, the Mersenne Twister MT19937, as a graph.

Its output is a sequence of 32-bit words, each worked out from the words 624, 623 and 227 places before it, and then
tempered. The generator keeps one block of 624 words, and its place in that block.
"""

import functools
import random
import struct

import torch

from drypoint.ir import ops
from drypoint.ir import pointwise as pw
from drypoint.ir.build import repeat
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import flattened, full, narrow, reshape, to
from drypoint.lowering.indexing import take

STATE_SIZE = 632
# Places in the state. The low half of `_LEFT` counts down to the next block; `_NEXT` counts up through this one.
_LEFT, _NEXT, _WORDS = 1, 2, 3
SPARE_NORMAL, HAS_SPARE_NORMAL = 628, 630
_BLOCK, _LAG = 624, 397
_STRETCH = _BLOCK // 3  # so many words follow from earlier ones alone, and are worked out at once
_LOW = 0xFFFFFFFF


def _each_word(x: Value, mask: int) -> int:
    """An i32 holds one word, and an i64 two, the earlier in its high half. Both are worked on together."""
    return mask if x.dtype is DType.i32 else mask << 32 | mask


def _right(x: Value, places: int) -> Value:
    return (x >> places) & _each_word(x, _LOW >> places)


def _next_block(block: Value) -> Value:
    per = block.dtype.itemsize // 4
    size = _STRETCH // per

    def words(start: int) -> Value:
        part = narrow(block, 0, start // per, size)
        return (part << 32) | ((narrow(block, 0, start // per + 1, size) >> 32) & _LOW) if start % per else part

    for _ in range(_BLOCK // _STRETCH):
        mixed = (words(0) & _each_word(block, 0x80000000)) | (words(1) & _each_word(block, 0x7FFFFFFF))
        odd = mixed & _each_word(block, 1)
        ones = -odd if per == 1 else (odd << 32) - odd
        new = words(_LAG) ^ _right(mixed, 1) ^ (ones & _each_word(block, 0x9908B0DF))
        block = ops.concat(narrow(block, 0, size, 2 * size), new, axis=0)
    return block


def _tempered(x: Value) -> Value:
    x = x ^ _right(x, 11)
    x = x ^ ((x << 7) & _each_word(x, 0x9D2C5680))
    x = x ^ ((x << 15) & _each_word(x, 0xEFC60000))
    return x ^ _right(x, 18)


def field(state: Value, place: int) -> Value:
    return reshape(narrow(state, 0, place, 1), ())


def draw(state: Value, size: Size, dtype: DType, used: Value | None = None) -> tuple[Value, Value]:
    """The next `size` draws of 32 or 64 bits, as `dtype` says, and the state after them (or after `used` of them)."""
    per, block = dtype.itemsize // 4, narrow(state, 0, _WORDS, _BLOCK)
    place = _BLOCK + 1 - (field(state, _LEFT) & _LOW)
    # The rule is the same at every place. So blocks are counted from the next word, and all offsets below are fixed.
    near = ops.concat(to(block, DType.i32), _next_block(to(block, DType.i32)), axis=0)
    starts = ops.iota(size=_BLOCK // per) * per + place
    first = to(take(near, 0, starts), dtype)
    if per == 2:
        first = (first << 32) | (to(take(near, 0, starts + 1), dtype) & _LOW)

    def step(i: Value, current: Value, blocks: Value) -> list[Value]:
        return [_next_block(current), ops.scatter(blocks, current, i, combine=None)]

    number = (size * per + _BLOCK - 1) // _BLOCK + 1  # the state's own block may end almost a block later
    sequence = flattened(repeat(number, step, [first, full((number, *first.shape), 0, dtype)])[1])

    words = (state.literal(size) if used is None else used) * per
    passed = pw.quotient(pw.maximum(place + words - 1, 0), _BLOCK) * _BLOCK
    at = ops.iota(size=_BLOCK) + (passed - place)
    kept = take(sequence, 0, at) if per == 1 else take(sequence, 0, at >> 1) >> ((~at & 1) * 32)
    kept, place = pw.where(passed > 0, to(kept, DType.i64) & _LOW, block), place + words - passed
    counters = [
        (field(state, _LEFT) & ~_LOW) | (_BLOCK + 1 - place),
        pw.where(words > 0, place, field(state, _NEXT)),
    ]
    rest = narrow(state, 0, _WORDS + _BLOCK, STATE_SIZE - _WORDS - _BLOCK)
    state = ops.concat(narrow(state, 0, 0, _LEFT), *(reshape(x, (1,)) for x in counters), kept, rest, axis=0)
    return _tempered(narrow(sequence, 0, 0, size)), state


@functools.cache
def random_is_native() -> bool:
    """Whether this build of torch draws as the lowerings do. Python's own generator, the same twister, is the model.

    Builds differ: with MKL on an Intel CPU, `bernoulli_` only seeds another generator from this one.
    """
    generator, model = torch.Generator().manual_seed(1), random.Random()

    def fields() -> tuple[int, ...]:
        return struct.unpack(f"<{STATE_SIZE}q", bytes(generator.get_state().tolist()))

    def unit(words: int, bits: int) -> float:
        value = functools.reduce(lambda high, _: high << 32 | model.getrandbits(32), range(words), 0)
        return value % 2**bits / 2**bits

    def empty(size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="cpu")

    if generator.get_state().numel() != 8 * STATE_SIZE:
        return False
    model.setstate((3, (*fields()[_WORDS : _WORDS + _BLOCK], _BLOCK), None))
    agree = [
        empty(8).uniform_(generator=generator).tolist() == [unit(1, 24) for _ in range(8)],
        empty(64).bernoulli_(0.5, generator=generator).tolist() == [unit(2, 53) < 0.5 for _ in range(64)],
        empty(4, torch.int64).random_(1000, generator=generator).tolist()
        == [unit(1, 32) * 2**32 % 1000 for _ in "1234"],
        empty(4, torch.int64).random_(2**28, generator=generator).tolist() == [unit(2, 28) * 2**28 for _ in "1234"],
    ]
    empty(17).normal_(generator=generator)
    empty(3).exponential_(generator=generator)
    model.getrandbits(32 * (17 + 16 + 2 * 3))
    *words, place = model.getstate()[1]
    return all(agree) and fields()[_NEXT : _WORDS + _BLOCK] == (place, *words)
