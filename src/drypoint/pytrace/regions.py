"""Find the stretch of a code object that a branch controls: from its test to the place where its sides meet again."""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import CodeType

from drypoint.pytrace.bytecode import Handler, Instruction
from drypoint.pytrace.loops import RETURNS, SUSPENDS, Flow

_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
# Those that leave nothing new on the stack, and those whose argument says how far down they reach.
_CONSUMERS = ("NOP", "NOT_TAKEN", "END_FOR", "POP_", "STORE_", "DELETE_", "JUMP_", "RETURN_", "RAISE_")
_SHUFFLES = ("COPY", "SWAP")
_COLLECTORS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_UPDATE", "DICT_MERGE")
_EVERY = -1  # as a set of bits


class Region:
    """The two sides of a branch. `starts` has the first instruction of each, by the answer that leads there.

    They meet at `end`, having put `left` values on the stack. If that is None, both return. For a `for` loop, the
    sides are to make one turn, and to go on to the next. In `flag = a or b`, one side leaves `a` and one works out `b`.
    """

    def __init__(self, flow: "BranchFlow", test: int, starts: dict[bool, int], end: int | None, left: int) -> None:
        self.flow, self.test, self.starts, self.end, self.left = flow, test, starts, end, left
        self.is_loop, self.line = flow.names[test] == "FOR_ITER", flow.lines[test] or 0
        self.is_short_circuit = flow.short_circuit(test) is not None
        self.body = flow.reached(starts.values(), {*range(len(flow.names))} - {end})
        self.codes: dict[bool, CodeType] = {}  # of the sides that have run by themselves

    @cached_property
    def variables(self) -> list[int]:
        """The slots that a side may need, its cells among them."""
        flow = self.flow
        live = {slot for start in self.starts.values() for slot in flow.live[start]}
        return sorted({*flow.cells_used(self.body), *(flow.slots_used(self.body) & live - {*flow.cells})})

    @cached_property
    def only_tested(self) -> set[str]:
        """The names of what the sides leave, of which nothing but the truth is ever asked."""
        flow = self.flow
        names = {flow.slots[slot] for slot in flow.only_tested}
        is_flag = self.left and self.end is not None and flow.sets_flag(self.end)
        return names | {self.stacked[-1]} if is_flag else names

    @property
    def stacked(self) -> list[str]:
        """Names, which no variable can have, for the values that a side leaves on the stack."""
        return [f"result {number}" for number in range(self.left)]

    @cached_property
    def assigned(self) -> list[int]:
        """The slots that a side may set, and that are read later."""
        live = set() if self.end is None else self.flow.live[self.end]
        return sorted(live & {slot for at in self.body for slot in self.flow.accesses(at)[1]})


class BranchFlow(Flow):
    """`regions` are by the positions of their tests. `assertions` has the answer that does not lead to a `raise`."""

    def __init__(self, code: CodeType, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> None:
        super().__init__(code, instructions, handlers)
        self.regions: dict[int, Region] = {}
        self.assertions: dict[int, bool] = {}
        self._widened: dict[tuple[Region, int | None], Region | None] = {}
        # Otherwise a frame can be suspended, shows its variables, or has cells that are not there from its start.
        self.is_plain = bool(code.co_nlocals and code.co_flags & inspect.CO_OPTIMIZED) and not (
            code.co_flags & SUSPENDS
            or not {"locals", "vars", "eval", "exec"}.isdisjoint(code.co_names)
            or "MAKE_CELL" in self.names[self.names.index("RESUME") :]
        )
        for at in self._depths if self.is_plain else ():
            if self.names[at] == "FOR_ITER":
                self._add(Region(self, at, {True: at + 1, False: at}, at, 0), self._depths[at])
            elif self._is_branch(at):
                self._study_branch(at)
            elif starts := self.short_circuit(at):
                self._add(Region(self, at, starts, max(starts.values()), 1), self._depths[at] - 1)

    def _is_branch(self, at: int) -> bool:
        return self.names[at].startswith("POP_JUMP") and self.names[at].endswith(("_TRUE", "_FALSE"))

    def _study_branch(self, at: int) -> None:
        jumps_if, depth = self.names[at].endswith("_TRUE"), self._depths[at] - 1
        starts = {jumps_if: self.targets[at], not jumps_if: at + 1}
        yes, no = self._unavoidable[starts[True]], self._unavoidable[starts[False]]
        if _EVERY not in (yes, no):
            end = next((position for position, bits in self._unavoidable.items() if bits == yes & no), None)
            self._add(Region(self, at, starts, end, 1 if end is None else self._depths[end] - depth), depth)
        elif yes != no:
            self.assertions[at] = no == _EVERY

    def short_circuit(self, at: int) -> dict[bool, int] | None:
        """The starts of the sides, if an `or` or an `and` is tested here and then stored in a flag."""
        jump, rest = at, at + 1
        if self.names[at] == "COPY" and self.args[at] == 1 and self._is_tested(at):
            jump = at + 1 + (self.names[at + 1] == "TO_BOOL")
            rest = jump + 2 + (self.names[jump + 1] == "NOT_TAKEN")
            if self.names[rest - 1] != "POP_TOP":
                return None
        elif not self.names[at].endswith("_OR_POP"):
            return None
        jumps_if, target = "_TRUE" in self.names[jump], self.targets[jump]
        return {jumps_if: target, not jumps_if: rest} if target > rest and self.sets_flag(target) else None

    def _add(self, region: Region, depth: int) -> None:
        if self._runs_apart(region, depth):
            self.regions[region.test] = region

    def _runs_apart(self, region: Region, depth: int) -> bool:
        if region.test in region.body or not all(self._stays_above(at, depth) for at in region.body):
            return False
        return region.end is None or all(self.names[at] not in RETURNS for at in region.body)

    def widened(self, region: Region, around: Region | None) -> Region | None:
        """The same branch, with sides that meet as late as they can.

        That is where the side `around` it ends, or else the function, or else the turn of the loop that it is in.
        """
        last = around.end if around else None
        if (region, last) not in self._widened:
            self._widened[region, last] = next(self._wider_regions(region, last), None)
        return self._widened[region, last]

    def _wider_regions(self, region: Region, last: int | None) -> Iterator[Region]:
        if region.is_loop or region.is_short_circuit:
            return
        depth = self._depths[region.test] - 1
        heads = [at for at in range(region.test) if self.names[at] == "FOR_ITER" and self._depths.get(at) == depth]
        for end in itertools.takewhile(lambda end: end != region.end, [last, *heads[-1:]]):
            wider = Region(self, region.test, region.starts, end, 1 if end is None else self._depths[end] - depth)
            if last not in wider.body and self._runs_apart(wider, depth):
                yield wider

    def _effect(self, at: int, jumps: bool) -> int:
        number = dis.opmap[self.names[at]]
        return dis.stack_effect(number, self.args[at] if number >= dis.HAVE_ARGUMENT else None, jump=jumps)

    @cached_property
    def _depths(self) -> dict[int, int]:
        """That of the stack before each instruction that can be reached without an exception."""
        depths, pending = {0: 0}, [0]
        while pending:
            for later in self.following(at := pending.pop()):
                if later not in depths:
                    depths[later] = depths[at] + self._effect(at, later == self.targets.get(at))
                    pending.append(later)
        return depths

    @cached_property
    def _unavoidable(self) -> dict[int, int]:
        """For each instruction, as bits, those on every way from it to a return. If it has none, that is `_EVERY`."""
        found, changed = dict.fromkeys(sorted(self._depths, reverse=True), _EVERY), True
        while changed:
            changed = False
            for at in found:
                bits = 0 if self.names[at] in RETURNS else _EVERY
                for later in self.following(at):
                    bits &= found[later]
                changed |= found[at] != bits | 1 << at
                found[at] = bits | 1 << at
        return found

    def _stays_above(self, at: int, depth: int) -> bool:
        """Whether an instruction leaves the first `depth` values of the stack alone."""
        name, after = self.names[at], self._depths[at] + self._effect(at, False)
        if name in _SHUFFLES or name in _COLLECTORS:
            return after - (name == "COPY") - self.args[at] >= depth
        return after >= depth if name.startswith(_CONSUMERS) else after > depth

    # What becomes of the result of an instruction

    def is_only_tested(self, at: int) -> bool:
        """Whether nothing but its truth is ever asked."""
        return self.is_plain and bool(self._is_tested(at) or self.sets_flag(at + 1) or self.short_circuit(at + 1))

    def sets_flag(self, at: int) -> bool:
        """Whether an instruction stores to a variable that is only tested."""
        return self._stored_in(at - 1) in self.only_tested

    def is_only_looped_over(self, at: int) -> bool:
        return self.is_plain and (self.feeds_loop(at) or self._stored_in(at) in self._only_looped_over)

    def feeds_loop(self, at: int) -> bool:
        return self.names[at + 1 : at + 3] == ["GET_ITER", "FOR_ITER"] and at + 2 in self.regions

    def _is_tested(self, at: int) -> bool:
        return self._is_branch(at + 1 + (self.names[at + 1] == "TO_BOOL"))

    def _stored_in(self, at: int) -> int | None:
        return self.args[at + 1] if self.names[at + 1] == "STORE_FAST" else None

    @cached_property
    def only_tested(self) -> set[int]:
        """The slots of which nothing but the truth is ever asked."""
        return self._read_only_where(self._is_tested)

    @cached_property
    def _only_looped_over(self) -> set[int]:
        return self._read_only_where(self.feeds_loop)

    def _read_only_where(self, test: Callable[[int], bool]) -> set[int]:
        fitting = {at for at, name in enumerate(self.names) if name in _LOADS and test(at)}
        others = {slot for at in range(len(self.names)) if at not in fitting for slot in self.accesses(at)[0]}
        return {self.args[at] for at in fitting} - others
