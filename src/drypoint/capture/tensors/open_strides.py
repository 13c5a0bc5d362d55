"""Tensors whose strides in eager depend on whether there is one chunk or several, which the recording leaves open.

A `reshape` that merges chunks may be a view of a single one, and then keeps its order of strides. What is computed from
the result inherits that order, up to a matrix product, where it ends without having shown. Only the operators named
here may get such a tensor. Any other use starts the recording again, and the question is then asked at the `reshape`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from drypoint.capture.tensors import size_one_views
from drypoint.capture.tensors.memory import Storage, TracedTensor, is_wrapper
from drypoint.host import internals
from drypoint.host.nested import flatten

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer

_WOULD_SHOW = "the strides of merged chunks would show"  # a note
# These raise no error, and give no value, that follows from strides. Only the results of products lie alike for all.
_PRODUCTS = frozenset(["linear", "matmul", "__matmul__"])
_INHERITING = frozenset(
    """shape dtype device ndim size dim numel __getitem__ reshape flatten transpose permute squeeze unsqueeze contiguous
    to type_as float add sub mul div pow neg __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __neg__ sum mean
    sqrt rsqrt exp sigmoid tanh relu silu gelu cat""".split()
)


def _storages(values: Iterable[Any]) -> set[Storage]:
    tensors = map(internals.untransformed, flatten([*values]))
    return {x.state.storage for x in tensors if type(x) is TracedTensor and not is_wrapper(x)}


class OpenStrides:
    """Keeps one recording from depending on such strides. Their storages start it again if anything reads them."""

    def __init__(self, t: TensorTracer) -> None:
        self.t, self.in_use = t, False

    def leave_open(self, storage: Storage) -> bool:
        """Take the strides of `storage` to be in doubt, unless an earlier attempt has found that they would show."""
        if _WOULD_SHOW in self.t.notes or self.t.tape.values:
            return False
        self.in_use = True
        self._mark(storage)
        return True

    def require_none(self, operands: Iterable[Any]) -> None:
        """Something that may look at strides is about to get `operands`."""
        if any(map(self._is_open, _storages(operands))):
            self._start_again()

    def operate(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The tracer's `operate`, for a `function` that does what the operator or the attribute `name` does."""
        t = self.t
        if not (self.in_use and (name in _INHERITING or name in _PRODUCTS)) or "out" in kwargs:
            return t.operate(function, *args, **kwargs)
        opened = t.unwatched(self._set_aside, [*args, *kwargs.values()])
        try:
            result = t.operate(function, *args, **kwargs)
        finally:
            for storage in opened:
                storage.before_read += (self._start_again,)
        if opened:
            t.unwatched(self._hand_on, name, result)
        return result

    def _start_again(self) -> None:
        self.t.policy.start_again_knowing(_WOULD_SHOW)

    def _is_open(self, storage: Storage) -> bool:
        return self._start_again in storage.before_read

    def _mark(self, storage: Storage) -> None:
        if not self._is_open(storage):
            storage.before_read += (self._start_again,)
            size_one_views.note_doubtful(storage, self._start_again)

    def _set_aside(self, operands: list[Any]) -> list[Storage]:
        """Let one operator read its `operands`. Gives the storages that have been unmarked for that."""
        if self.t.subclasses.in_use or internals.are_transforms_active():
            return []
        parts = [part for x in operands for part in (x if type(x) in (list, tuple) else [x])]
        tensors = [x for x in parts if type(x) is TracedTensor]
        opened = [*filter(self._is_open, _storages(tensors))]
        for storage in opened:
            storage.before_read = tuple(x for x in storage.before_read if x != self._start_again)
        return opened

    def _hand_on(self, name: str, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.requires_grad:  # the layouts of gradients would follow
            self._start_again()
        for storage in () if name in _PRODUCTS else _storages([result]):
            self._mark(storage)
