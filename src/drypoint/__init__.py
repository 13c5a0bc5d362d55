"""Drypoint compiles PyTorch programs to native code for CPUs.

The names in `__all__` are the whole public interface. Every submodule but `runtime` is private. Each name is imported
at its first use, so that `import drypoint` needs neither torch nor llvmlite.
"""

import importlib as _importlib
import sys as _sys
import typing as _t

from drypoint import _accelerate
from drypoint._errors import ArchiveError, CaptureError, ConstraintError, InputError, VerificationError
from drypoint.system import forks as _forks

if _t.TYPE_CHECKING:
    from drypoint._extending import allow_in_graph, custom_op, mark_strict
    from drypoint.capture.control_functions import cond, map, while_loop
    from drypoint.exporting.api import export, register_meta, trace
    from drypoint.exporting.dims import Dim
    from drypoint.exporting.program import ExportedProgram
    from drypoint.exporting.saving import load, save
    from drypoint.exporting.transform.decompositions import default_decompositions
    from drypoint.exporting.unflatten import unflatten
    from drypoint.host.opaque import (
        get_opaque_type_name,
        is_opaque_reference_type,
        is_opaque_type,
        is_opaque_value_type,
        register_opaque_type,
    )
    from drypoint.ir.signature import InputKind, OutputKind
    from drypoint.jit.api import check, compile, disable, explain, mark_static_address, reset

_MODULES = {
    "capture.control_functions": "cond map while_loop",
    "exporting.api": "export register_meta trace",
    "exporting.transform.decompositions": "default_decompositions",
    "exporting.dims": "Dim",
    "exporting.program": "ExportedProgram",
    "_extending": "allow_in_graph custom_op mark_strict",
    "host.opaque": "register_opaque_type get_opaque_type_name "
    "is_opaque_type is_opaque_reference_type is_opaque_value_type",
    "exporting.saving": "load save",
    "exporting.unflatten": "unflatten",
    "ir.signature": "InputKind OutputKind",
    "jit.api": "check compile disable explain mark_static_address reset",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "ArchiveError",
    "CaptureError",
    "ConstraintError",
    "Dim",
    "ExportedProgram",
    "InputError",
    "InputKind",
    "OutputKind",
    "VerificationError",
    "allow_in_graph",
    "check",
    "compile",
    "cond",
    "custom_op",
    "default_decompositions",
    "disable",
    "explain",
    "export",
    "get_opaque_type_name",
    "is_opaque_reference_type",
    "is_opaque_type",
    "is_opaque_value_type",
    "load",
    "map",
    "mark_static_address",
    "mark_strict",
    "register_meta",
    "register_opaque_type",
    "reset",
    "save",
    "trace",
    "unflatten",
    "while_loop",
]

_accelerate.register()


def _publish() -> None:
    """Bind all that is loaded by now, so that recorded code finds `drypoint.cond` without a call of `__getattr__`."""
    loaded = {name: getattr(_sys.modules.get(f"drypoint.{home}"), name, None) for name, home in _HOMES.items()}
    globals().update({name: value for name, value in loaded.items() if value is not None})


if not _t.TYPE_CHECKING:  # or type checkers would take any misspelt name for a member

    def __getattr__(name: str) -> _t.Any:
        if name == "runtime":
            return _importlib.import_module("drypoint.runtime")
        if name not in _HOMES:
            raise AttributeError(f"module 'drypoint' has no attribute {name!r}")
        try:
            with _forks.excluded:
                found = getattr(_importlib.import_module(f"drypoint.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("drypoint", "torch", "llvmlite"):
                raise
            needs = f"drypoint.{name} needs the full drypoint package, with PyTorch ({error})"
            raise ImportError(f"{needs}. The drypoint-runtime package has drypoint.runtime only.") from None
        _publish()
        return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
