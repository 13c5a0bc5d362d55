"""Run a `.dry` archive on NumPy arrays, with neither PyTorch nor LLVM.

The names in `__all__` are public. Every submodule is private.
"""

import contextlib as _contextlib
import operator as _operator
import typing as _t

from drypoint._errors import ArchiveError, InputError
from drypoint.runtime import callbacks as _callbacks
from drypoint.runtime import model as _model
from drypoint.runtime import programs as _programs
from drypoint.runtime.format import archive as _archive
from drypoint.runtime.model import Model
from drypoint.runtime.ports import Port
from drypoint.system import cpus as _cpus
from drypoint.system import libraries as _libraries

__all__ = ["ArchiveError", "InputError", "Model", "Port", "load"]

_MAX_THREADS = 1024


def load(
    file: _archive.File,
    *,
    threads: int | None = None,
    pack: bool = False,
    mmap: bool = False,
    verify: bool = False,
    rebuild: bool = False,
    ops: _t.Mapping[str, _t.Callable[..., _t.Any]] | None = None,
    objects: _t.Mapping[str, _t.Any] | None = None,
) -> Model:
    """Open an archive. Its machine code runs in this process, so trust it as you would a shared library.

    Args:
        file: A path or a binary file. The model takes its own copy and checks it, so the file may then change or go.
        threads: For each call. By default `OMP_NUM_THREADS`, else one for each core, within the CPU quota.
        pack: Copy the weights into the layout that the kernels like best: faster calls, but more memory.
        mmap: Read the weights in place from a path, unchecked, so that processes share their memory. The file must
            not be overwritten while the model lives.
        verify: Check the weights against their SHA-256, mapped ones too. A copy otherwise gets the quicker CRC-32.
        rebuild: Ignore the file's code, and compile its verified graph. This needs llvmlite.
        ops: A function on arrays for each custom operator, by name, as in `{"mylib::scale": scale}`.
        objects: The opaque objects that the program held, by their names in it, and its value types, by class name.

    Raises:
        ArchiveError: The file is damaged, foreign or too new, or needs something that is not here.
    """
    if threads is not None and (isinstance(threads, bool) or not 1 <= _operator.index(threads) <= _MAX_THREADS):
        raise ValueError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")
    with _archive.naming(file), _contextlib.ExitStack() as open_files:
        opened = _archive.Archive(file, mapped=mmap, verify=verify, open_files=open_files)
        try:
            _libraries.require_support()
            count = _operator.index(threads or _cpus.default_threads())
            programs = _programs.choose_code(opened, pack, rebuild, _callbacks.Values(objects or {}).revive)
            model = _model.open_model(opened, programs, count, ops or {}, objects or {})
        except (_libraries.LoadError, MemoryError) as error:
            raise ArchiveError(f"the program cannot run here: {error}") from None
    if pack or verify:
        opened.release_pages()
    return model
