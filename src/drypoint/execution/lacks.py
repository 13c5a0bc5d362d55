"""Tell the errors that mean native code cannot be had here from faults of the compiler."""

import traceback
from types import ModuleType

from drypoint.capture import torch_internals
from drypoint.codegen import build_object
from drypoint.runtime import elf


def is_lack(error: Exception) -> bool:
    """Whether it comes of a system, a torch or an llvmlite that is not as Drypoint expects."""
    if isinstance(error, elf.LoadError):
        return True
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(module.partition(".")[0] == "llvmlite" for module in modules):
        return True
    is_misuse = isinstance(error, AttributeError | ImportError | TypeError)
    if is_misuse and modules[-1:] in ([torch_internals.__name__], [build_object.__module__]):
        return True
    owner = error.obj if isinstance(error, AttributeError) else None
    is_namespace = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in ("torch", "llvmlite")
    return is_namespace and modules[-1].partition(".")[0] in ("drypoint", "torch")
