"""Constants among a program's arguments and results that are no Python literals, as text for a file, and back.

Reading imports nothing, and calls only the constructors of registered value types. What cannot be rebuilt stays a
`Foreign`, which an argument matches by its class and its `repr`.
"""

import contextlib
import enum
import re
import sys
from typing import Any

import torch

from drypoint._errors import ArchiveError
from drypoint.capture import opaque
from drypoint.ir.signature import Foreign
from drypoint.ir.trees import class_name
from drypoint.ir.value_text import VALUE_OBJECT, value_in_file

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def describe(value: Any) -> Foreign:
    if opaque.is_opaque_value_type(type(value)) and not isinstance(value, enum.Enum):
        try:
            return Foreign(VALUE_OBJECT, opaque.text_of(value))
        except TypeError as error:
            raise ArchiveError(str(error)) from None
    text = repr(value)
    if f"{id(value):x}" in text:
        problem = f"the program has {text} among its constant arguments or results, and no file can hold that"
        raise ArchiveError(f"{problem}. Export a function that neither takes nor returns it.")
    return Foreign(class_name(type(value)), text)


def revive(stored: Foreign) -> Any:
    if stored.type == VALUE_OBJECT:
        return value_in_file(stored.text, opaque.value_of)
    return next((value for value in _candidates(stored) if (class_name(type(value)), repr(value)) == stored), stored)


def _candidates(stored: Foreign) -> list[Any]:
    module, _, path = stored.type.partition(":")
    cls: Any = sys.modules.get(module)
    for name in path.split("."):
        cls = getattr(cls, "__dict__", {}).get(name)
    if any(cls is named for named in _NAMED):
        return [vars(torch).get(stored.text.removeprefix("torch."))]
    if isinstance(cls, enum.EnumType):
        return list(cls)
    with contextlib.suppress(ValueError, RuntimeError):
        if cls is complex:
            return [complex(stored.text)]
        if cls is torch.device:
            return [torch.device(":".join(re.findall(r"=['\"]?(\w+)", stored.text)))]
    return [..., NotImplemented]
