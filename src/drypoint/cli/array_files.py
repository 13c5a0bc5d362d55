"""Arrays in users' files: `.npy`, `.npz` and safetensors. None of them is ever unpickled."""

import ast
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from drypoint._errors import ArchiveError
from drypoint._files import writing
from drypoint.cli.terminal import CommandError
from drypoint.ir.dtypes import DType
from drypoint.runtime.arrays import from_raw, raw_view
from drypoint.runtime.format.safetensors import Stored, read_tensors, write_tensors
from drypoint.runtime.format.zip import MAGIC

SUFFIXES = (".npy", ".npz", ".safetensors")
_DTYPES = {dtype.long_name: dtype for dtype in DType}


def read_file(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """The format is told by the contents, not by the name."""
    with open(os.path.expanduser(path), "rb") as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith((np.lib.format.MAGIC_PREFIX, MAGIC)):
                loaded = np.load(file, allow_pickle=False)
                found = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
                if isinstance(found, dict) and not all(isinstance(array, np.ndarray) for array in found.values()):
                    raise CommandError(f"{path} is a zip, but not an .npz file; torch.save's files are not read")
                return found
            if start[7:] == b"\0{":
                tensors = read_tensors(memoryview(bytearray(file.read())), path)
                return {name: from_raw(raw_view(stored), stored.dtype) for name, stored in tensors.items()}
        except ArchiveError:
            raise
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise CommandError(f"{path} cannot be read: {error}") from None
    cause = "it is text" if start.isascii() else "it starts as none of them does"
    raise CommandError(f"{path} is not an .npy, .npz or safetensors file: {cause if start else 'it is empty'}")


def read_inputs(items: Iterable[str], names: Sequence[str], others: Mapping[str, str] | None = None) -> dict[str, Any]:
    """By name. An array that has none takes the first that is free. `others` maps more names to those of `names`."""
    named: dict[str, Any] = {}
    unnamed = []

    def give(name: str, value: Any, item: str) -> None:
        name = name if name in names else (others or {}).get(name, name)
        if name not in names:
            raise CommandError(f"{item}: there is no input named {name!r}; the inputs are {', '.join(names)}")
        if name in named:
            raise CommandError(f"{item}: the input {name} is given twice")
        named[name] = value

    for item in items:
        name, equals, text = item.partition("=")
        if not equals or os.path.exists(item):
            found = read_file(item)
            for key, array in found.items() if isinstance(found, dict) else [("arr_0", found)]:
                if re.fullmatch(r"arr_\d+", key) and key not in names:  # as np.savez names what has no name
                    unnamed.append(array)
                else:
                    give(key, array, item)
        else:
            give(name.strip(), _value(name.strip(), text), item)
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise CommandError(f"there are more arrays than inputs; the inputs are {', '.join(names)}")
    return named | dict(zip(free, unnamed))


def _value(name: str, text: str) -> Any:
    if not os.path.exists(text):
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            pass
    found = read_file(text)
    if isinstance(found, np.ndarray):
        return found
    if name not in found and len(found) != 1:
        raise CommandError(f"{text} has no array named {name}, only {', '.join(found) or 'nothing'}")
    return found[name] if name in found else next(iter(found.values()))


def check_output(path: str, count: int) -> None:
    """Before the work is done."""
    if not path.lower().endswith(SUFFIXES):
        raise CommandError(f"{path}: the output's name must end in {', '.join(SUFFIXES)}")
    if path.lower().endswith(".npy") and count != 1:
        raise CommandError(
            f"{path}: an .npy file holds one array, but there are {count} results; use .npz or .safetensors"
        )


def write_file(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    with writing(os.path.expanduser(path)) as file:
        if path.lower().endswith(".npy"):
            np.save(file, next(iter(arrays.values())), allow_pickle=False)
        elif path.lower().endswith(".npz"):
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take a result named `file` for its own
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        else:
            stored = {k: Stored(_DTYPES[a.dtype.name], a.shape, a.ravel().view(np.uint8)) for k, a in arrays.items()}
            file.writelines(write_tensors(stored))
