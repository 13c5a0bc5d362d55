"""Between users' arrays and the memory that code reads. NumPy has no bfloat16, so users see that as float32."""

import ctypes
from typing import Any

import numpy as np

from drypoint.ir.dtypes import DType
from drypoint.runtime import dlpack
from drypoint.runtime.format.safetensors import Stored

_SUBSTITUTES = {DType.bf16: "uint16", DType.obj: "int64"}
RAW = {dtype: np.dtype(_SUBSTITUTES.get(dtype, dtype.long_name)) for dtype in DType}
_SEEN = RAW | {DType.bf16: np.dtype(np.float32)}
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, ten times sooner. NumPy's C interface puts it first after the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def adopt(leaf: Any, dtype: DType) -> tuple[np.ndarray, str, tuple[int, ...]] | None:
    """For `InputChecker`. An array keeps its memory and its dtype; lists and numbers take `dtype` if they fit it."""
    if isinstance(leaf, np.ndarray):
        array = leaf
    elif isinstance(leaf, list | tuple | range | int | float | complex) and not isinstance(leaf, np.generic):
        if (listed := _from_python(leaf, dtype)) is None:
            return None
        array = listed
    elif hasattr(leaf, "__dlpack__"):
        try:
            array = dlpack.view(leaf)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            return np.empty(0), f"a {type(leaf).__name__} that NumPy cannot take through DLPack ({error})", ()
    elif hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__") or isinstance(leaf, memoryview):
        array = np.asarray(leaf)
    else:
        return None
    if array.dtype == _SEEN[dtype]:
        return array, dtype.long_name, array.shape
    return array, "bfloat16" if _is_bfloat16(array) else array.dtype.name, array.shape


def _is_bfloat16(array: np.ndarray) -> bool:
    """Whether it came as bfloat16 through DLPack, or has the dtype that the ml_dtypes package adds to NumPy."""
    return array.dtype == dlpack.BFLOAT16 or array.dtype.name == "bfloat16"


def _from_python(value: Any, dtype: DType) -> np.ndarray | None:
    try:
        array = np.array(value)
    except ValueError:  # ragged
        return None
    if array.dtype.kind not in _KIND_ORDER:
        return None
    array = converted(array, dtype)
    array.flags.writeable = False  # a change to it would not reach the caller
    return array


def converted(array: np.ndarray, dtype: DType) -> np.ndarray:
    """`array` as `dtype` if its numbers fit that, else unchanged. Floats are rounded, but never become integers."""
    wanted = _SEEN[dtype]
    if array.dtype.kind not in _KIND_ORDER:
        return array
    if not array.size:
        return np.empty(array.shape, wanted)
    if _KIND_ORDER[array.dtype.kind] > _KIND_ORDER[wanted.kind]:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(wanted, copy=False)
    return result if wanted.kind in "fc" or np.array_equal(result, array) else array


def to_raw(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Row-major, aligned and in this machine's byte order: `array` itself, if it is so."""
    if dtype is DType.bf16:
        array = array.view(np.uint16) if _is_bfloat16(array) else _rounded_to_bfloat16(array)
    flags = array.flags
    return (
        array
        if flags.c_contiguous and flags.aligned and array.dtype == RAW[dtype]
        else np.array(array, RAW[dtype], order="C")
    )


def _rounded_to_bfloat16(array: np.ndarray) -> np.ndarray:
    """The bits of the nearest bfloat16 numbers. Ties go to even."""
    bits = np.asarray(array, np.float32).view(np.uint32).astype(np.int64)  # NumPy 1 adds uint64 and int as floats
    return np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def write_back(array: np.ndarray, raw: np.ndarray, dtype: DType) -> None:
    """Put into a user's array what the code left in `raw`, which `to_raw` made of it."""
    if _is_bfloat16(array):
        array.view(np.uint16)[...] = raw
    else:
        array[...] = from_raw(raw, dtype)


def from_raw(raw: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(raw.astype(np.uint32) << np.uint32(16)).view(np.float32) if dtype is DType.bf16 else raw


def raw_view(stored: Stored) -> np.ndarray:
    """A copy only if the file was zipped again by a tool that left the tensor unaligned."""
    data = stored.data if stored.data.ctypes.data % stored.dtype.itemsize == 0 else stored.data.copy()
    return data.view(RAW[stored.dtype]).reshape(stored.shape)


_WORDS, TWISTER_START, TWISTER_WORDS = 632, 3, 624  # of a generator's state
TWISTER_FACTOR = 1812433253


def seeded_state(seed: int) -> np.ndarray:
    """What `torch.get_rng_state()` holds after `torch.manual_seed(seed)`: a Mersenne Twister, about to twist."""
    twister = [seed & 0xFFFFFFFF]
    for number in range(1, TWISTER_WORDS):
        twister.append((TWISTER_FACTOR * (twister[-1] ^ twister[-1] >> 30) + number) & 0xFFFFFFFF)
    # The seed; two 32-bit fields: one word is left, and it is seeded; the position of the next word.
    words = [seed % (1 << 64), 1 | 1 << 32, 0, *twister]
    return np.array(words + [0] * (_WORDS - len(words)), np.uint64).view(np.int64)
