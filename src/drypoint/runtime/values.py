"""The value objects in an archive, rebuilt from the types that the caller has given."""

import enum
import sys
from collections.abc import Mapping
from typing import Any

from drypoint.ir.signature import Foreign
from drypoint.ir.value_text import VALUE_OBJECT, rebuilt, value_in_file


class Values:
    """`objects` has the types, by their names with or without their modules."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._types = {name: cls for name, cls in objects.items() if isinstance(cls, type)}
        self._registry = sys.modules.get("drypoint.capture.opaque")  # there only if the caller has registered some

    def __call__(self, text: str) -> Any:
        return value_in_file(text, lambda text: rebuilt(text, self._type, self._constant))

    def revive(self, stored: Foreign) -> Any:
        return self(stored.text) if stored.type == VALUE_OBJECT else stored

    def _given(self, name: str) -> type | None:
        return self._types.get(name) or self._types.get(name.rpartition(".")[2])

    def _type(self, name: str) -> type:
        if (cls := self._given(name)) or (self._registry and (cls := self._registry.value_type(name))):
            return cls
        raise ValueError(f"give its type, as in runtime.load(path, objects={{{name.rpartition('.')[2]!r}: ...}})")

    def _constant(self, name: str) -> Any:
        """A dtype is its name, as it is among an operator's own arguments."""
        path, _, member = name.rpartition(".")
        if isinstance(cls := self._given(path), enum.EnumType):
            return cls.__members__[member]
        if self._registry:
            return self._registry.constant(name)
        if path == "torch":
            return member
        raise ValueError(f"give its enum, as in runtime.load(path, objects={{{path.rpartition('.')[2]!r}: ...}})")
