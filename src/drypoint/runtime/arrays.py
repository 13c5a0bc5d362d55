"""Between users' arrays and the memory that code reads. NumPy has no bfloat16, so users see that as float32."""

import ctypes
from typing import Any

import numpy as np

from drypoint.ir.dtypes import DType
from drypoint.runtime.tensors import Stored

_SUBSTITUTES = {DType.bf16: "uint16", DType.obj: "int64"}
RAW = {dtype: np.dtype(_SUBSTITUTES.get(dtype, dtype.long_name)) for dtype in DType}
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, ten times sooner. NumPy's C interface puts it first after the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def adopt(leaf: Any, dtype: DType) -> tuple[np.ndarray, str, tuple[int, ...]] | None:
    """For `InputChecker`. An array keeps its memory and its dtype; lists and numbers take `dtype` if they fit it."""
    if isinstance(leaf, np.ndarray):
        array = leaf
    elif isinstance(leaf, list | tuple | range | int | float | complex) and not isinstance(leaf, np.generic):
        if (listed := _from_python(leaf, np.dtype(np.float32) if dtype is DType.bf16 else RAW[dtype])) is None:
            return None
        array = listed
    elif hasattr(leaf, "__dlpack__"):
        try:
            array = np.from_dlpack(leaf)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            return np.empty(0), f"a {type(leaf).__name__} that NumPy cannot take through DLPack ({error})", ()
    elif hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__") or isinstance(leaf, memoryview):
        array = np.asarray(leaf)
    else:
        return None
    fits = array.dtype == (np.float32 if dtype is DType.bf16 else RAW[dtype])
    return array, dtype.long_name if fits else array.dtype.name, array.shape


def _from_python(value: Any, wanted: np.dtype) -> np.ndarray | None:
    try:
        array = np.array(value)
    except ValueError:  # ragged
        return None
    if array.dtype.kind not in _KIND_ORDER:
        return None
    if not array.size or _KIND_ORDER[array.dtype.kind] <= _KIND_ORDER[wanted.kind]:
        with np.errstate(over="ignore"):
            converted = array.astype(wanted)
        array = converted if wanted.kind in "fc" or np.array_equal(converted, array) else array
    array.flags.writeable = False  # a change to it would not reach the caller
    return array


def to_raw(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Row-major, aligned and in this machine's byte order: `array` itself, if it is so."""
    if dtype is DType.bf16:
        if array.dtype.name == "bfloat16":
            array = array.view(np.uint16)
        else:
            bits = np.asarray(array, np.float32).view(np.uint32).astype(np.uint64)
            array = np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # ties go to even
    flags = array.flags
    return (
        array
        if flags.c_contiguous and flags.aligned and array.dtype == RAW[dtype]
        else np.array(array, RAW[dtype], order="C")
    )


def from_raw(raw: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(raw.astype(np.uint32) << np.uint32(16)).view(np.float32) if dtype is DType.bf16 else raw


def raw_view(stored: Stored) -> np.ndarray:
    """A copy only if the file was zipped again by a tool that left the tensor unaligned."""
    data = stored.data if stored.data.ctypes.data % stored.dtype.itemsize == 0 else stored.data.copy()
    return data.view(RAW[stored.dtype]).reshape(stored.shape)
