"""Which tensor of a model each tensor of a program came from, so that programs that are saved together can share it."""

import weakref
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from drypoint.host.tensors import extent_of


class StorageToken:
    """Stands for a storage of a model's, without keeping that alive."""


class Origin(NamedTuple):
    """A tensor's place in `memory`, from byte `start` to byte `stop`. `layout` has its dtype, shape and strides."""

    memory: StorageToken
    start: int
    stop: int
    layout: Hashable


class Derived(NamedTuple):
    """The origin of a tensor that was computed from others, as a quantised weight is. `recipe` says how."""

    recipe: Hashable
    sources: frozenset[StorageToken]


class Part(NamedTuple):
    """An entry or a slot of one of Python's objects, which goes by its id. A `key` of `...` stands for all of them."""

    owner: int
    key: Hashable


class Assignment(NamedTuple):
    """A part that a call sets: what the user would call it, and the origin of the tensor that it had.

    `values` describes what the call may leave there, other than what was there before the first call.
    """

    label: str
    replaced: Origin | Derived | None
    values: frozenset[Hashable]


class Traces(NamedTuple):
    """What an exported call does to the model that its program's state does not show.

    `left_out` names the tensors that the call overwrites, but that the program lacks since it never reads them.
    A program `has_phases` if what it computes depends on what its own earlier calls have left in Python.
    """

    assigned: Mapping[Part, Assignment] = {}
    read: Set[Part] = frozenset()
    left_out: Mapping[Origin | Derived, str] = {}
    has_phases: bool = False
    modules: Sequence[weakref.ref[torch.nn.Module]] = ()

    def among_read(self, assigned: Mapping[Part, Assignment]) -> dict[Part, Assignment]:
        owners = {part.owner for part in self.read}
        return {
            part: assignment
            for part, assignment in assigned.items()
            if part in self.read or part._replace(key=...) in self.read or (part.key is ... and part.owner in owners)
        }

    def changes(self, part: Part) -> bool:
        """Whether the call may leave something new there."""
        changed = (other for other, assignment in self.assigned.items() if assignment.values)
        return any(other.owner == part.owner and (other == part or ... in (other.key, part.key)) for other in changed)

    def may_share_objects_with(self, other: "Traces") -> bool:
        """Not if the model of one has been freed, since that of the other may have taken its addresses."""
        is_freed = any(x.modules and all(reference() is None for reference in x.modules) for x in (self, other))
        return not (is_freed and {*map(id, self.modules)}.isdisjoint(map(id, other.modules)))


_memories: weakref.WeakKeyDictionary[torch.UntypedStorage, StorageToken] = weakref.WeakKeyDictionary()
# For the storage of each tensor that was made from a model's: where that tensor lies in it, and its origin.
_made: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Origin, Origin | Derived]] = weakref.WeakKeyDictionary()


def _place(tensor: torch.Tensor) -> Origin:
    memory, start = (
        _memories.setdefault(tensor.untyped_storage(), StorageToken()),
        tensor.storage_offset() * tensor.itemsize,
    )
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return Origin(memory, int(start), int(start) + extent_of(tensor), layout)


def origin_of(tensor: torch.Tensor) -> Origin | Derived:
    place, (made_at, origin) = _place(tensor), _made.get(tensor.untyped_storage(), (None, None))
    return origin if origin and made_at == place else place


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that has the same origin."""
    copy = tensor.detach().clone()
    _made[copy.untyped_storage()] = _place(copy), origin_of(tensor)
    return copy


def note_derived(tensor: torch.Tensor, recipe: Hashable) -> None:
    """Note how `tensor` was computed. `recipe` is made of tuples, which hold the storages that were read."""
    sources = set()

    def without_storages(part: Any) -> Hashable:
        if isinstance(part, torch.UntypedStorage):
            sources.add(memory := _memories.setdefault(part, StorageToken()))
            return memory
        return tuple(map(without_storages, part)) if isinstance(part, tuple) else part

    _made[tensor.untyped_storage()] = _place(tensor), Derived(without_storages(recipe), frozenset(sources))
