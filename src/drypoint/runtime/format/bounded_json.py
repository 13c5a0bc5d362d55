"""Read JSON that may be hostile."""

import json
from typing import Any

import numpy as np

from drypoint._errors import ArchiveError

MAX_SIZE = 8 << 20
MAX_DEPTH = 256
_OTHER = bytes(set(range(256)) - set(b'"[]{}'))


def read_object(text: bytes, name: str) -> dict[str, Any]:
    """The depth is counted first, as the parser recurses on the C stack."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(bytes.maketrans(b"{}", b"[]"), _OTHER)
    brackets = np.frombuffer(b"".join(marks.replace(b'""', b"").split(b'"')[::2]), np.int8)
    if np.cumsum(ord("[") + 1 - brackets, dtype=np.int32).max(initial=0) > MAX_DEPTH:  # "[" is 91, "]" is 93
        raise ArchiveError(f"{name} is nested past the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ArchiveError(f"{name} is corrupted: {error}") from None
    if not isinstance(document, dict):
        raise ArchiveError(f"{name} is corrupted: it is not a JSON object")
    return document


def field(document: Any, key: str, kind: type, items: type = object) -> Any:
    value = document.get(key) if isinstance(document, dict) else None
    if type(value) is not kind or (isinstance(value, list) and not all(isinstance(item, items) for item in value)):
        raise ArchiveError(f"the field {key!r} is missing or malformed")
    return value
