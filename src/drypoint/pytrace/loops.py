"""Find the loops in a code object: their instructions, the ways out of them, and the variables that they use."""

import dis
import inspect
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from types import CodeType

from drypoint.pytrace.bytecode import Handler, Instruction

SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"))
RETURNS = frozenset(("RETURN_VALUE", "RETURN_CONST"))
_ENDS = RETURNS | {"RAISE_VARARGS", "RERAISE"}
_POPS = frozenset(("POP_TOP", "POP_ITER", "END_FOR"))
_COLLECTS = frozenset(("LIST_APPEND", "SET_ADD", "MAP_ADD"))
_COPIED = 8  # instructions at the end of a function, which the compiler may repeat where it would jump to them


class Flow:
    """The instructions of a code object, by their positions, and where control goes from each without an exception."""

    def __init__(self, code: CodeType, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> None:
        place = {instruction: at for at, instruction in enumerate(instructions)}
        self.code = code
        self.names, self.args = [x.name for x in instructions], [x.arg for x in instructions]
        self.lines = [x.line for x in instructions]
        self.targets = {at: place[x.target] for at, x in enumerate(instructions) if x.target}
        self.handlers = [(place[x.start], place[x.end], place[x.target]) for x in handlers]
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slots = (*code.co_varnames, *cells, *code.co_freevars)  # the names of a frame's variables
        self.cells = [at for at, name in enumerate(self.slots) if name in (*code.co_cellvars, *code.co_freevars)]

    def following(self, at: int) -> list[int]:
        stops = self.names[at] in _JUMPS or self.names[at] in _ENDS or at + 1 == len(self.names)
        found = [] if stops else [at + 1]
        return [*found, self.targets[at]] if at in self.targets else found

    def reached(self, starts: Iterable[int], within: Container[int]) -> set[int]:
        found, pending = set[int](), [*starts]
        while pending:
            if (at := pending.pop()) in within and at not in found:
                found.add(at)
                pending += self.following(at)
        return found

    def accesses(self, at: int) -> tuple[set[int], set[int]]:
        """The slots that an instruction reads, and those that it writes."""
        name, arg = self.names[at], self.args[at]
        if "_FAST" not in name:
            return set(), set()
        first, second = divmod(arg, 16)
        if name == "STORE_FAST_LOAD_FAST":
            return {second} - {first}, {first}
        slots = {first, second} if name.count("_FAST") == 2 else {arg}
        if name.startswith("STORE"):
            return set(), slots
        return slots, slots if name == "DELETE_FAST" else set()

    def slots_used(self, positions: Iterable[int]) -> set[int]:
        used = {slot for at in positions for slots in self.accesses(at) for slot in slots}
        return used | ({0} if "super" in self.code.co_names else set())

    def cells_used(self, positions: set[int]) -> list[int]:
        """The slots of the cells that those instructions can reach."""
        used = {self.args[at] for at in positions if self.names[at].endswith(("_DEREF", "_CLOSURE"))}
        used |= self.slots_used(positions)
        return [slot for slot in self.cells if slot in used or "super" in self.code.co_names]

    @cached_property
    def live(self) -> list[set[int]]:
        """Before each instruction, the slots whose contents may yet be read."""
        accesses = [self.accesses(at) for at in range(len(self.names))]
        always = {0} if "super" in self.code.co_names else set()
        live, changed = [reads | always for reads, _ in accesses], True
        catching = {at: target for start, end, target in self.handlers for at in range(start, end)}
        while changed:
            changed = False
            for at in reversed(range(len(live))):
                found = {slot for later in self.following(at) for slot in live[later]} - accesses[at][1]
                found |= live[catching[at]] if at in catching else set()
                changed |= not found <= live[at]
                live[at] |= found
        return live

    def destination(self, at: int) -> object:
        """What is equal for two places from which the same is done, once the stack is tidied."""
        passed = set()
        while at not in passed and (self.names[at] in _JUMPS or self.names[at] in (*_POPS, "NOP")):
            passed.add(at)
            at = self.targets.get(at, at + 1)
        for end in range(at, min(at + _COPIED, len(self.names))):
            if end in self.targets:
                break
            if self.names[end] in RETURNS and not self.handlers:
                return (*zip(self.names[at : end + 1], self.args[at : end + 1]),)
        return at


class Loop:
    """A turn starts at `head` and runs through `body`, until it is at the head again or at one of the `exits`.

    `stacked` values on top of the stack belong to it: the iterator of a `for`, and under that a comprehension's
    outer iterators and its list.
    """

    def __init__(self, flow: Flow, head: int, body: set[int]) -> None:
        self.flow, self.head, self.body = flow, head, body
        self.iterates = flow.names[head] == "FOR_ITER"
        steps = {later for at in body if at != head or not self.iterates for later in flow.following(at)}
        self.exits = sorted(steps - body)
        self.assigned = sorted({slot for at in body for slot in flow.accesses(at)[1]})
        appends = [self._reach(at) for at in body if flow.names[at] == "LIST_APPEND"]
        self.stacked = max([1, *appends]) if self.iterates else 0

    def _reach(self, at: int) -> int:
        """How deep in the stack at the head lies the container that an instruction of a comprehension adds to."""
        return self.flow.args[at] + 1 + (self.flow.names[at] == "MAP_ADD") - self.depths[at]

    @property
    def site(self) -> tuple[CodeType, int]:
        """What is the same each time that its code is analysed."""
        return self.flow.code, self.head

    @cached_property
    def line(self) -> int:
        """Of its `for` or `while`."""
        return min(line for at in self.body if (line := self.flow.lines[at]))

    @property
    def handlers(self) -> list[int]:
        """Where an exception leads that leaves it."""
        return [target for start, end, target in self.flow.handlers if start <= self.head < end]

    @cached_property
    def variables(self) -> list[int]:
        """The slots, other than cells, that matter to a turn or to what comes after one."""
        live = self.flow.live
        used = self.flow.slots_used(self.body)
        wanted = {slot for at in (self.head, *self.exits) for slot in live[at]}
        return sorted(used & wanted - {*self.flow.cells})

    @cached_property
    def cells(self) -> list[int]:
        """The slots of the cells that a turn can reach."""
        return self.flow.cells_used(self.body)

    @cached_property
    def depths(self) -> dict[int, int]:
        """How much deeper than at the head the stack is, in the body and at the exits."""
        flow, depths, pending = self.flow, {self.head: 0}, [self.head]
        while pending:
            at = pending.pop()
            number = dis.opmap[flow.names[at]]
            arg = flow.args[at] if number >= dis.HAVE_ARGUMENT else None
            for later in flow.following(at) if at in self.body else ():
                if later not in depths:
                    depths[later] = depths[at] + dis.stack_effect(number, arg, jump=later == flow.targets.get(at))
                    pending.append(later)
        return depths

    @cached_property
    def is_separable(self) -> bool:
        """Whether a turn can run in a frame of its own, with nothing on the stack but what is `stacked`."""
        flow = self.flow
        for at in self.body - {self.head}:
            if flow.names[at] == "FOR_ITER" and flow.targets[at] not in self.body:
                return False
            if flow.names[at] in _COLLECTS and self._reach(at) > self.stacked:
                return False
        return True

    def first_like(self, position: int) -> int:
        """The first exit that leads where this one does. The head stands for the end of the iterator."""
        flow, goal = self.flow, self.flow.destination(position)
        if self.iterates and flow.destination(flow.targets[self.head]) == goal:
            return self.head
        return next(at for at in self.exits if self.depths[at] == 0 and flow.destination(at) == goal)

    def raises_at(self, position: int) -> bool:
        """Whether every way on from an exit ends in a `raise`."""
        names = {self.flow.names[at] for at in self.flow.reached([position], range(len(self.flow.names)))}
        return "RAISE_VARARGS" in names and names.isdisjoint(RETURNS)


def find_loops(code: CodeType, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> dict[int, Loop]:
    """By the positions of their heads. A generator has none, since its turns cannot run apart from its consumer."""
    if code.co_flags & SUSPENDS or not code.co_nlocals or not any("BACKWARD" in x.name for x in instructions):
        return {}
    flow = Flow(code, instructions, handlers)
    if "MAKE_CELL" in flow.names[flow.names.index("RESUME") :]:  # the slot of such a cell is empty elsewhere
        return {}
    ends = {target: at for at, target in flow.targets.items() if target <= at}  # the last jump back to each place
    starts = {head: head for head in ends}
    for test, head in zip(sorted(ends), sorted(ends)[1:]):
        if head < ends[test] and _is_test(flow, test, head):  # `continue` goes to the first copy of a `while`'s test
            starts[head], ends[head] = starts.pop(test), max(ends[head], ends[test])
    loops = {}
    for head, start in starts.items():
        ahead = flow.reached(flow.following(head), range(start, ends[head] + 1))
        if head in ahead:
            loops[head] = Loop(flow, head, _leading_to(flow, head, ahead))
    return loops


def _is_test(flow: Flow, start: int, end: int) -> bool:
    names = flow.names[start : end + 1]
    is_expression = not any(name.startswith("STORE") or name == "POP_TOP" for name in names[:-1])
    return is_expression and "FOR_ITER" not in names and any(name.startswith("POP_JUMP") for name in names[:-1])


def _leading_to(flow: Flow, goal: int, among: set[int]) -> set[int]:
    found, size = {goal}, 0
    while size < len(found):
        size = len(found)
        for at in sorted(among - found, reverse=True):
            if not found.isdisjoint(flow.following(at)):
                found.add(at)
    return found
