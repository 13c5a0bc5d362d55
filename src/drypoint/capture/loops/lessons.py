"""What the attempts to record a call have found out about its loops."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

from drypoint._errors import Category
from drypoint.capture.symbolic.symbols import Knowledge
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.pytrace.refusals import Refusal, SourceLine

# Refusals that would come just the same if every loop were unrolled.
_UNRELATED = (Category.NATIVE_CALL, Category.DISABLED, Category.TOO_LONG)


@dataclass(eq=False)
class Lesson:
    """What is known of one loop, or of one place where a sequence for a loop is made."""

    place: SourceLine
    wanted: bool = False  # whether it has turned out to be long, or to depend on what is known only at run time
    is_needed: bool = False  # whether the number of its turns is not fixed
    is_first_apart: bool = False  # whether its first turn is recorded by itself
    obstacle: str = ""  # why it is unrolled


def obstacles(knowledge: Knowledge) -> dict[str, str]:
    """By their places, why the loops are unrolled whose numbers of turns are not fixed."""
    lessons = [lesson for lesson in knowledge.loops.values() if lesson.is_needed and lesson.obstacle]
    return {f"{lesson.place.file}:{lesson.place.line}": lesson.obstacle for lesson in lessons}


class Lessons:
    """Rolling is a guess. Whatever is refused after it is tried again with the loop unrolled."""

    def __init__(self, t: TensorTracer) -> None:
        self.t, self._known = t, t.policy.knowledge.loops
        self.open: list[Lesson] = []  # those that are being recorded, or were when the recording was refused
        self.rolled: list[Lesson] = []
        self.on_zeros: set[Lesson] = set()  # those whose backward pass may take turns that eager's passes over
        self.anchors: list[Any] = []  # leaves of autograd's graph that only give the results of loops a history
        self.keys: list[Any] = []  # the indices and slices by which items have been taken from the lists of loops
        self.picked: dict[int, tuple[Any, Hashable]] = {}  # by id: each object that was made for an item, and its table

    def of(self, site: Hashable, place: SourceLine) -> Lesson:
        return self._known.setdefault(site, Lesson(place))

    def here(self) -> Lesson:
        """Of the line that the program is at."""
        place = SourceLine(*(self.t.place() or ())[:2])
        return self.of(place, place)

    def may_be_one(self, a: Any, b: Any) -> bool:
        """Whether two objects may stand for the same item of a loop's list, or for one tensor that a loop hands on."""
        if id(a) in self.picked and id(b) in self.picked:
            return type(a) is type(b) and self.picked[id(a)][1] is self.picked[id(b)][1]
        twins = self.t.inputs.twins
        a, b = (twins[id(x)].tensor if id(x) in twins else x for x in (a, b))
        if not type(a) is type(b) is TracedTensor:
            return False
        one, other = a.state, b.state
        is_shared = one.storage is not other.storage and other.storage in one.storage.sharers
        return is_shared and one.view.type == other.view.type

    def give_up(self, lesson: Lesson, obstacle: str) -> NoReturn:
        if self.t.refusal is None:
            self.open.append(lesson)
        self.t.refuse(obstacle)

    def set_first_apart(self, lesson: Lesson, obstacle: str) -> NoReturn:
        """Give up, unless it may be only the first turn that has this obstacle, as when it fills a cache."""
        if not lesson.is_first_apart and self.t.refusal is None:
            lesson.is_first_apart = True
            self.t.policy.start_again_knowing((lesson, obstacle))
        self.give_up(lesson, obstacle)

    def learn_from(self, refusal: Refusal) -> bool:
        """Whether another attempt will unroll more."""
        if refusal.category in (_UNRELATED[-1:] if self.open else _UNRELATED):
            return False
        blamed = [lesson for lesson in self.open[-1:] or self.rolled if not lesson.obstacle]
        for lesson in blamed:
            if self.open and self.t.exports and lesson.is_needed and not lesson.is_first_apart:
                lesson.is_first_apart = True  # that turn shows which tensors grow with the counter
            else:
                lesson.obstacle = refusal.cause
        return bool(blamed)
