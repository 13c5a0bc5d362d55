"""Results of a loop or a `cond` that may be, in eager, the very memory of other tensors.

The graph has copies. That is all one unless a copy is changed and another is then read, or two outlive the call.
"""

import functools

from drypoint._errors import Category
from drypoint.capture.tensors.memory import Storage
from drypoint.ir.graph import cursor
from drypoint.pytrace.refusals import Unsupported

_CAUSE = "changing in place a tensor that may share its memory with a result of a loop or a cond"


def may_share(one: Storage, other: Storage) -> None:
    if one.origin is other.origin:
        return
    group = sorted({*one.sharers, *other.sharers, one, other, one.origin, other.origin}, key=lambda x: x.serial)
    for storage in group:
        storage.sharers = group
        storage.before_write.append(functools.partial(_outdate_others, storage))
        if storage is not group[0] and storage.outside is None:
            storage.copy_of = group[0]


def _outdate_others(written: Storage) -> None:
    for storage in written.sharers:
        if storage is not written:
            if storage.outside is not None or storage.graph is not cursor.graph:
                raise Unsupported(_CAUSE, Category.ALIASING)
            storage.outdated = storage.stays_inside = _CAUSE
