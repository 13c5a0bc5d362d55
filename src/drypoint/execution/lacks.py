"""Tell the errors that mean native code cannot be had here from faults of the compiler."""

import sys
import traceback
import warnings
from types import ModuleType

from drypoint.codegen import build_object
from drypoint.host import internals
from drypoint.system.libraries import LoadError

_warned: set[str] = set()


def is_lack(error: Exception) -> bool:
    """Whether it comes of a system, a torch or an llvmlite that is not as Drypoint expects."""
    if isinstance(error, LoadError):
        return True
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(module.partition(".")[0] == "llvmlite" for module in modules):
        return True
    is_misuse = isinstance(error, AttributeError | ImportError | TypeError)
    if is_misuse and modules[-1:] in ([internals.__name__], [build_object.__module__]):
        return True
    owner = error.obj if isinstance(error, AttributeError) else None
    is_namespace = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in ("torch", "llvmlite")
    return is_namespace and modules[-1].partition(".")[0] in ("drypoint", "torch")


def described(lack: Exception) -> str:
    if isinstance(lack, LoadError):
        return str(lack)
    return f"this torch or llvmlite lacks something that Drypoint uses ({lack!r})"


def warn_once(lack: Exception) -> None:
    """One warning in a process covers all that torch and llvmlite lack."""
    if (key := str(lack) if isinstance(lack, LoadError) else "libraries") not in _warned:
        _warned.add(key)
        warn(f"running eagerly, because {described(lack)}")


def warn(message: str) -> None:
    """The warning points at the user's line."""
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("drypoint."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"drypoint: {message}", RuntimeWarning, stacklevel=level)
