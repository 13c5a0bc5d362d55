"""Tensors in the safetensors format: the length of a JSON header, the header, and then the data with no gaps."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from drypoint._errors import ArchiveError
from drypoint.ir.dtypes import DType
from drypoint.ir.plan import ALIGNMENT
from drypoint.runtime.format import bounded_json

_DTYPES = {dtype.name.upper(): dtype for dtype in DType if dtype not in (DType.obj, DType.c128)}
_METADATA = "__metadata__"
_MAX_RANK = 64
_TABLE_PIECE = 64 << 10


class Stored(NamedTuple):
    """`data` is a flat array of the bytes, row-major and little-endian. Of a `table`, a call reads only some rows."""

    dtype: DType
    shape: tuple[int, ...]
    data: np.ndarray
    table: bool = False

    def as_written(self) -> "Stored":
        """The format has no complex128, so that is written as pairs of float64."""
        return Stored(DType.f64, (*self.shape, 2), self.data) if self.dtype is DType.c128 else self

    def pieces(self) -> list[np.ndarray]:
        """Linux caches a file in blocks as large as the writes were, and maps a whole block to read one row."""
        if not self.table:
            return [self.data]
        return [self.data[start : start + _TABLE_PIECE] for start in range(0, len(self.data), _TABLE_PIECE)]

    def as_type(self, dtype: DType) -> "Stored":
        paired = dtype is DType.c128 and self.dtype is DType.f64 and self.shape[-1:] == (2,)
        return Stored(dtype, self.shape[:-1], self.data) if paired else self


def write_tensors(tensors: Mapping[str, Stored]) -> list[Any]:
    """The header, then each tensor's bytes. Those that keep the next one aligned come first."""
    if _METADATA in tensors:
        raise ValueError(f"safetensors cannot hold a tensor named {_METADATA}")
    names = sorted(tensors, key=lambda name: -math.gcd(ALIGNMENT, len(tensors[name].data)))
    entries, end = {}, 0
    for name in names:
        dtype, shape, data, _ = tensors[name].as_written()
        entries[name] = {"dtype": dtype.name.upper(), "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return [len(text).to_bytes(8, "little") + text, *(piece for name in names for piece in tensors[name].pieces())]


def header_of(contents: memoryview, name: str) -> bytes:
    """With its length."""
    size = int.from_bytes(contents[:8], "little")
    if 8 + size > len(contents) or size > bounded_json.MAX_SIZE:
        raise ArchiveError(f"{name} is corrupted, or its header is past the limit of {bounded_json.MAX_SIZE >> 20} MiB")
    return bytes(contents[: 8 + size])


def read_tensors(contents: memoryview, name: str) -> dict[str, Stored]:
    """Views of `contents`."""
    header = header_of(contents, name)
    entries, data = bounded_json.read_object(header[8:], name), np.frombuffer(contents, np.uint8)[len(header) :]
    entries.pop(_METADATA, None)
    tensors, spans = {}, []
    for key, entry in entries.items():
        dtype = _DTYPES.get(bounded_json.field(entry, "dtype", str))
        shape, span = (bounded_json.field(entry, part, list, int) for part in ("shape", "data_offsets"))
        if dtype is None:
            raise ArchiveError(f"{name}: {key[:80]!a} has the dtype {entry['dtype'][:20]!a}, which is not supported")
        sound = len(shape) <= _MAX_RANK and all(type(n) is int and 0 <= n < 1 << 63 for n in shape + span)
        if not sound or len(span) != 2 or span[1] - span[0] != math.prod(shape) * dtype.itemsize:
            raise ArchiveError(f"{name} is corrupted: the shape and the bytes of {key[:80]!a} disagree")
        tensors[key] = Stored(dtype, tuple(shape), data[span[0] : span[1]])
        spans.append(span)
    spans.sort()
    if [0, *(end for _, end in spans)] != [*(start for start, _ in spans), len(data)]:
        raise ArchiveError(f"{name} is truncated or corrupted: its tensors do not fill it")
    return tensors
