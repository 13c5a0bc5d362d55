"""Why a call cannot be recorded, with a stable category for each cause and what the user can do about it."""

from __future__ import annotations

import re
from types import CodeType
from typing import NamedTuple


class Advice(NamedTuple):
    category: str
    fix: str


_MOVE = "move it out of the compiled call."
# A pattern of the refusal's cause, the category, and the fix. The first that matches applies.
_TABLE = (
    (r"excluded from compilation", "disabled", "nothing, if that is what you want; else remove the `disable`."),
    (r"^filling the cache", "cache", "call the cached function once before the compiled call, and keep its cache."),
    (r"the body of \S+::", "shared-state", "pass it to the operator as an argument, or keep it in a reference object."),
    (r"which the call's output", "shared-state", "read what was printed or logged after the compiled call."),
    (r"^printing to a Python", "shared-state", "print outside the `try` block, or call the writer's `write` yourself."),
    (r"^(code|an operator|a backward pass) that raises", "raises", "if eager raises too, mend the program."),
    (
        r"(?i)numpy|ndarray",
        "numpy",
        "use torch's functions on the tensor, or convert arrays to tensors before the call.",
    ),
    (
        r"^Tensor\.(data_ptr|const_data_ptr|untyped_storage|set_|apply_|map2?_)",
        "raw-memory",
        "use operators on the tensor, or wrap the code that needs its memory in drypoint.custom_op.",
    ),
    (r"^so long a call", "too-long", "compile the body of the loop, not the loop."),
    (r"opaque reference", "opaque-reference", "use it only through operators made with drypoint.custom_op."),
    (r"register_fake|fake kernel", "fake-kernel", "give the operator a fake kernel that declares its results."),
    (r"lazy module", "lazy-module", "call the module once before you compile it."),
    (r"^a tensor on ", "device", "keep the tensors of this call on the CPU."),
    (r"sparse|nested|quantised", "layout", "convert the tensor to a dense one before the call."),
    (r"subclass", "tensor-subclass", "give it __tensor_flatten__ and __tensor_unflatten__, or pass a plain tensor."),
    (r"hook", "hook", "add and remove hooks outside the compiled call, and keep them free of side effects."),
    (r"history|batched gradients", "autograd", "detach the tensor, or compile the code that made it as well."),
    (r"overlap|shares? memory|view", "aliasing", "clone the tensor, so that it has memory of its own."),
    (r"resizing|changing the shape", "resize", "make a new tensor in place of changing the sizes of this one."),
    (r"(?i)generator that|drawing from", "random", "make the generator once, before the call."),
    (r"^iterating over", "iterator", "advance the iterator outside the compiled call, and pass its items in."),
    (r"another thread", "threads", "change it outside the compiled call, or give each thread its own."),
    (r"a lock", "lock", "take the lock around the compiled call, not inside it."),
    (
        r"^leaving a mode|^putting the grad mode|context variable",
        "mode",
        "change it in a `with` block, or outside the compiled call.",
    ),
    (r"called from C code", "callback", "call it from Python: a loop or a comprehension can be recorded."),
    (
        r"^a call of ",
        "native-call",
        "call it outside and pass the result in, or wrap it in drypoint.custom_op if it works on tensors.",
    ),
)


def advice(cause: str) -> Advice:
    found = (Advice(category, fix) for pattern, category, fix in _TABLE if re.search(pattern, cause))
    return next(found, Advice("unsupported", _MOVE))


class Unsupported(Exception):
    """The call did something with tensors that cannot be replayed."""


class Refusal(NamedTuple):
    """Why a call cannot be replayed, and the code of the frames that were running."""

    cause: str
    file: str
    line: int
    stack: tuple[CodeType, ...] = ()
