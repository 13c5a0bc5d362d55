"""Drypoint compiles PyTorch programs to native code for CPUs.

The names in `__all__` are the whole public interface. Every submodule but `runtime` is private. Each name is imported
at its first use, so that `import drypoint` needs neither torch nor llvmlite.
"""

import importlib as _importlib
import typing as _t

from drypoint._errors import ArchiveError, CaptureError, ConstraintError, InputError, VerificationError

if _t.TYPE_CHECKING:
    from drypoint.exporting.saving import load, save
    from drypoint.jit.api import check, compile, disable, explain, reset

_MODULES = {
    "exporting.saving": "load save",
    "jit.api": "check compile disable explain reset",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "ArchiveError",
    "CaptureError",
    "ConstraintError",
    "InputError",
    "VerificationError",
    "check",
    "compile",
    "disable",
    "explain",
    "load",
    "reset",
    "save",
]

if not _t.TYPE_CHECKING:  # or type checkers would take any misspelt name for a member

    def __getattr__(name: str) -> _t.Any:
        if name == "runtime":
            return _importlib.import_module("drypoint.runtime")
        if name not in _HOMES:
            raise AttributeError(f"module 'drypoint' has no attribute {name!r}")
        try:
            found = globals()[name] = getattr(_importlib.import_module(f"drypoint.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("drypoint", "torch", "llvmlite"):
                raise
            needs = f"drypoint.{name} needs the full drypoint package, with PyTorch ({error})"
            raise ImportError(f"{needs}. The drypoint-runtime package has drypoint.runtime only.") from None
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
