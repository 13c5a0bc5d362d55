"""Put Drypoint on accelerate's list of backends for `torch.compile`, on which transformers' `Trainer` relies.

That list is an enumeration with no way to register. It is extended when its module has been imported, and not before.
"""

import enum
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "DRYPOINT"


def _extend(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    is_as_known = isinstance(backends, enum.EnumType) and issubclass(backends, str)  # else its import must not fail
    if not is_as_known or _NAME in backends.__members__:
        return
    member = str.__new__(backends, _NAME)
    vars(member).update(_name_=_NAME, _value_=_NAME)
    type.__setattr__(backends, _NAME, member)
    backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member


class _Finder:
    """Finds nothing but that one module, as Python would."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                _extend(module)

            loader.exec_module = exec_module
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
