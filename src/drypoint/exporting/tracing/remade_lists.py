"""Lists that each call replaces by equal ones, as in `self.anchors = [x.to(device) for x in self.anchors]`.

The first call finds the model's own list, and later ones find a list that a call has made. That would be two phases.
So the first call gets a made list too. That cannot show, unless the code reaches the model's own in another way.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.tracing import places
from drypoint.exporting.tracing.places import DictEntry, Items, Place


class RemadeLists:
    def __init__(self) -> None:
        self.places: list[Place] = []

    def note(self, t: TorchTracer, found: Iterable[Place]) -> bool:
        """Add those of the places `found` in which the path has left an equal list. Gives whether there are any."""
        new = [place for place in found if type(place) is DictEntry and _holds_equal_list(t, place)]
        self.places += new
        return bool(new)

    def drop_reached(self, t: TorchTracer, met: set[int]) -> bool:
        """Give up on the model's own lists that a path has `met` or used. Gives whether there are any."""

        def is_reached(own: list[object]) -> bool:
            if id(own) not in t.known:
                return False
            is_read = places.read_among(t, [Items(own, None, t.known[id(own)], None)])
            return id(own) in met or id(own) in t.dirty or bool(is_read)

        reached = [place for place in self.places if is_reached(place.original())]
        self.places = [place for place in self.places if place not in reached]
        return bool(reached)


def _holds_equal_list(t: TorchTracer, place: Place) -> bool:
    old, new = place.original(), place.current(t)
    are_plain = type(old) is type(new) is list and id(new) not in t.known and id(old) not in t.dirty
    return are_plain and len(old) == len(new) and all(map(operator.is_, old, new))
