"""View another library's tensor as a NumPy array, through DLPack.

`np.from_dlpack` knows no bfloat16, and in older NumPy gives only read-only arrays. In those cases the tensor's
description is read here.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

# The bits of bfloat16 numbers, under a dtype that no other array has.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

_HOST_DEVICES = (1, 3, 11, 13)  # the CPU; memory that CUDA or ROCm has pinned; CUDA's managed memory
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view(source: Any) -> np.ndarray:
    """An array on the memory of `source`, writable if its library says that it may be written."""
    if getattr(source, "is_neg", bool)():  # torch would hand over its memory, which holds the opposite numbers
        raise BufferError("it is lazily negated; call resolve_neg() first")
    with contextlib.suppress(BufferError, RuntimeError, AttributeError):  # NumPy 1 asks only the object's class
        if (array := np.from_dlpack(source)).flags.writeable:
            return array
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # a library from before DLPack had versions
        capsule = source.__dlpack__()
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        described = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        tensor, read_only = described.tensor, bool(described.flags & (_READ_ONLY | _COPIED))
    else:
        tensor, read_only = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), True
    if tensor.device_type not in _HOST_DEVICES:
        raise BufferError("it is not in the CPU's memory")
    dtype, shape = _dtype(tensor), tuple(tensor.shape[: tensor.rank])
    if 0 in shape:  # its address may be null
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, read_only),
        "typestr": dtype.str,
        "descr": dtype.descr,
        "shape": shape,
        "strides": tuple(step * dtype.itemsize for step in tensor.strides[: tensor.rank]) if tensor.strides else None,
    }
    # The array keeps the capsule, which frees the tensor when it goes.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule))


def _dtype(tensor: _Tensor) -> np.dtype:
    if (tensor.kind, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return BFLOAT16
    if tensor.kind not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise BufferError("NumPy has no such dtype")
    return np.dtype(f"{_KINDS[tensor.kind]}{tensor.bits // 8}")
