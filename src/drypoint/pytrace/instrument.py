"""Rewrite a code object so that whatever may read or change an object goes through a hook.

CPython still runs the control flow. An instruction that is neither known to be harmless nor rewritten calls
`refuse`, so a new or rare one costs a recording and not its correctness.
"""

import builtins
import dis
import inspect
import sys
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from drypoint.pytrace.bytecode import DIALECTS, Handler, Instruction, decode, encode
from drypoint.pytrace.hooks import ARITHMETIC, COMPARISONS, UNARY, CallSite, JoinerSite, Site
from drypoint.pytrace.loops import Loop, find_loops
from drypoint.pytrace.regions import BranchFlow, Region

MARK = Site("refuse")  # the last constant of every instrumented code object

_HARMLESS = frozenset(
    """NOP RESUME NOT_TAKEN COPY SWAP POP_TOP POP_ITER PUSH_NULL LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT
    LOAD_ASSERTION_ERROR LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST
    LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST DELETE_FAST LOAD_CLOSURE
    LOAD_DEREF STORE_DEREF MAKE_CELL COPY_FREE_VARS MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE BUILD_TUPLE BUILD_LIST
    BUILD_SLICE BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE JUMP_FORWARD JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT FOR_ITER END_FOR RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE SEND END_SEND
    CLEANUP_THROW RAISE_VARARGS RERAISE POP_EXCEPT CHECK_EXC_MATCH WITH_EXCEPT_START MATCH_MAPPING
    MATCH_SEQUENCE KW_NAMES PRECALL CALL CALL_KW END_ASYNC_FOR""".split()
)
# Instruction: the hook that prepares an operand, and how deep in the stack that operand is.
_PREPARED = {
    **dict.fromkeys(("GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"), ("iterable", 1)),
    "GET_ITER": ("looped_over", 1),
    **dict.fromkeys(("DICT_UPDATE", "DICT_MERGE"), ("mapping", 1)),
    **dict.fromkeys(("BEFORE_WITH", "LOAD_SPECIAL"), ("manager", 1)),
    **dict.fromkeys(("SET_ADD", "GET_LEN"), ("inspected", 1)),
    **dict.fromkeys(("MAP_ADD", "MATCH_KEYS"), ("inspected", 2)),
    "SET_UPDATE": ("elements", 1),
}
_INTRINSIC_POSITIVE, _HARMLESS_INTRINSICS = 5, (3, 6)  # those two: StopIteration in a generator, list to tuple
_CONVERSIONS = (None, str, repr, ascii)
_JOINER_HOOKS = frozenset("asserted branching candidates compared leaving_side listed_callee tested_callee".split())
_EXTRA_STACK = 5

# By identity: code objects from different files can be equal.
_instrumented: dict[tuple[int, type], tuple[weakref.ref[CodeType], CodeType]] = {}


def is_instrumented(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is MARK


def instrumented(code: CodeType, light: bool = False, joining: bool = False) -> CodeType:
    """Functions defined inside it keep their own code, so one that outlives the call is an ordinary function.

    `light` code runs as it always did, except that `active.descend` may replace what it calls. In `joining`
    code, the recording can take both sides of a branch.
    """
    rewriter = _LightRewriter if light else _JoiningRewriter if joining else _Rewriter
    key, forget = (id(code), rewriter), _instrumented.pop
    if key not in _instrumented:
        _instrumented[key] = (weakref.ref(code, lambda _: forget(key, None)), rewriter(code).run())
    return _instrumented[key][1]


def one_turn(loop: Loop) -> CodeType:
    """Instrumented code that runs one turn of `loop`, and gives what the hook `leaving` does.

    Its argument is a list: for each slot of the frame None, or its contents in a tuple; and then what is on the stack.
    """
    return _TurnRewriter(loop).run()


def one_side(region: Region, answer: bool) -> CodeType:
    """Instrumented code that runs one side of `region`, and gives what that returns or the hook `leaving_side` does.

    Its argument is as for `one_turn`.
    """
    return _SideRewriter(region, answer).run()


class _Rewriter:
    mark: object = MARK

    def __init__(self, code: CodeType) -> None:
        self.code, self.constants, self.dialect = code, list(code.co_consts), DIALECTS[sys.version_info[:2]]
        self.first_free = len({*code.co_varnames, *code.co_cellvars})
        self.numbers: dict[tuple[Any, ...], int] = {}

    def run(self) -> CodeType:
        instructions, handlers = decode(self.code)
        return self.encoded(self.rewritten(instructions, handlers), handlers)

    def rewritten(self, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> list[Instruction]:
        callees = _callee_depths(instructions, self.dialect.null_first)
        loops = find_loops(self.code, instructions, handlers) if self.mark else {}
        left: dict[int, list[Loop]] = {}
        for loop in loops.values():
            for at in () if loop.iterates else (*loop.exits, *loop.handlers):
                left.setdefault(at, []).append(loop)
        result = []
        for at, old in enumerate(instructions):
            copy = Instruction(old.name, old.arg, old.target)
            new = self.prepare(self.callee_hook(at), callees[old]) + [copy] if old in callees else self.expand(at, copy)
            new = self.at_head(loops[at], instructions, new) if at in loops else new
            notices = [self.perform("left", 0, loop) for loop in left.get(at, ()) if old.name != "END_FOR"]
            first, *rest = [*(instruction for notice in notices for instruction in notice), *new]
            old.name, old.arg, old.target = first.name, first.arg, first.target  # jumps and handlers point at `old`
            for instruction in rest:
                instruction.line = old.line
            result += [old, *rest]
        return result

    def callee_hook(self, at: int) -> str:
        """For the call that starts at that position."""
        return "callee"

    def expand(self, at: int, old: Instruction) -> list[Instruction]:
        return self.rewrite(old)

    def as_part(self, body: Sequence[Instruction], entry: Instruction, stacked: int, line: int | None) -> CodeType:
        """Code without handlers that fills its slots and its stack from a list, and goes on from `entry`."""
        count = self.first_free + len(self.code.co_freevars)
        begin = [Instruction("LOAD_FAST", 0), Instruction("DELETE_FAST", 0), *self.stores(range(count))]
        begin += [*self.unpack(range(count, count + stacked)), Instruction("RESUME", 0)]
        begin.append(Instruction("JUMP_FORWARD", 0, entry))
        for instruction in begin:
            instruction.line = line
        flags = self.code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        signature = {"co_argcount": 1, "co_posonlyargcount": 0, "co_kwonlyargcount": 0, "co_flags": flags}
        return self.encoded([*begin, *body], (), **signature)

    def encoded(self, instructions: Sequence[Instruction], handlers: Sequence[Handler], **changes: Any) -> CodeType:
        stack = self.code.co_stacksize + _EXTRA_STACK + len(self.code.co_cellvars + self.code.co_freevars)
        constants = (*self.constants, self.mark)
        return encode(self.code, instructions, handlers, co_consts=constants, co_stacksize=stack, **changes)

    def at_head(self, loop: Loop, instructions: Sequence[Instruction], head: list[Instruction]) -> list[Instruction]:
        """The hook may have dealt with all the turns. It then gives the variables, and the exit to go on from."""
        given = [Instruction("COPY", loop.stacked) for _ in range(loop.stacked)]
        given += [Instruction("LOAD_FAST", slot) for slot in loop.flow.cells]
        done = Instruction("POP_TOP")
        code = [*given, *self.invoke("turning", len(given), loop), Instruction("COPY", 1), _jump_if("NONE", done)]
        code += self.stores(loop.assigned)
        for number, at in enumerate(loop.exits):
            jump = Instruction("JUMP_FORWARD" if at > loop.head else "JUMP_BACKWARD", 0, instructions[at])
            other = Instruction("NOP")
            code += [
                *self.pick(len(loop.flow.slots) + number),
                _jump_if("NONE", other),
                Instruction("POP_TOP"),
                jump,
                other,
            ]
        return [*code, done, *head]

    def pick(self, index: int) -> list[Instruction]:
        """Push an item of the list on top of the stack."""
        return [Instruction("COPY", 1), self.constant(("index", index), index), Instruction(*self.dialect.subscript)]

    def unpack(self, indices: Iterable[int]) -> list[Instruction]:
        """Replace the list on top of the stack by some of its items."""
        code = [each for index in indices for each in (*self.pick(index), Instruction("SWAP", 2))]
        return [*code, Instruction("POP_TOP")]

    def stores(self, slots: Iterable[int]) -> list[Instruction]:
        """Fill slots from the list on top of the stack, which has None or a tuple of one for each."""
        code = []
        for slot in slots:
            empty = Instruction("NOP")
            code += [*self.pick(slot), _jump_if("NONE", empty), *self.pick(slot), Instruction("UNPACK_SEQUENCE", 1)]
            code += [Instruction("STORE_FAST", slot), empty]
        return code

    def constant(self, key: tuple[Any, ...], value: object) -> Instruction:
        if key not in self.numbers:
            self.numbers[key] = len(self.constants)
            self.constants.append(value)
        return Instruction("LOAD_CONST", self.numbers[key])

    def invoke(self, hook: str, operands: int, *details: Any) -> list[Instruction]:
        """Replace the top `operands` of the stack by the hook's result."""
        kind = JoinerSite if hook in _JOINER_HOOKS else Site
        site = self.constant((hook, *details), kind(hook, *details) if self.mark else CallSite())
        return [
            Instruction("BUILD_TUPLE", operands),
            site,
            Instruction("SWAP", 2),
            Instruction(*self.dialect.subscript),
        ]

    def perform(self, hook: str, operands: int, *details: Any) -> list[Instruction]:
        return [*self.invoke(hook, operands, *details), Instruction("POP_TOP")]

    def prepare(self, hook: str, depth: int) -> list[Instruction]:
        if depth == 1:
            return self.invoke(hook, 1)
        return [
            Instruction("COPY", depth),
            *self.invoke(hook, 1),
            Instruction("SWAP", depth + 1),
            Instruction("POP_TOP"),
        ]

    def scope(self) -> list[Instruction]:
        """Push the frame's globals."""
        get = [self.constant(("globals",), builtins.globals), *self.null(True), Instruction("BUILD_TUPLE", 0)]
        return [*get, *[Instruction("PUSH_NULL")] * (sys.version_info >= (3, 14)), Instruction("CALL_FUNCTION_EX", 0)]

    def null(self, wanted: int) -> list[Instruction]:
        """Make the top of the stack the start of a call."""
        return [Instruction("PUSH_NULL"), Instruction("SWAP", 2)][: (1 + self.dialect.null_first) * wanted]

    def starred_depths(self, arg: int) -> tuple[int, int]:
        """How deep the positional arguments and the callable of a CALL_FUNCTION_EX lie."""
        depth = 2 if sys.version_info >= (3, 14) else 1 + (arg & 1)
        return depth, depth + 1 + (not self.dialect.null_first)

    def rewrite(self, old: Instruction) -> list[Instruction]:
        name, arg, names = old.name, old.arg, self.code.co_names
        top, negate = Instruction("COPY", 1), [Instruction("UNARY_NOT")]
        match name:
            case "LOAD_GLOBAL":
                return [*self.scope(), *self.invoke("read_global", 1, names[arg >> 1]), *self.null(arg & 1)]
            case "LOAD_FAST" | "LOAD_FAST_BORROW" if self.code.co_varnames[arg : arg + 1] == (".0",):
                return [old, *self.prepare("iterator", 1)]  # a comprehension's, which it advances without asking
            case "STORE_GLOBAL":
                return [*self.scope(), *self.perform("write_global", 2, names[arg])]
            case "LOAD_DEREF" if arg >= self.first_free:
                return [Instruction("LOAD_FAST", arg), *self.invoke("read_cell", 1)]
            case "STORE_DEREF" if arg >= self.first_free:
                return [Instruction("LOAD_FAST", arg), *self.perform("write_cell", 2)]
            case "DELETE_DEREF" if arg < self.first_free:
                return [old]
            case "LOAD_ATTR" | "LOAD_METHOD":
                index, method = (arg, name == "LOAD_METHOD") if "LOAD_METHOD" in _REAL else divmod(arg, 2)
                return self.invoke("get_attribute", 1, names[index]) + self.null(method)
            case "LOAD_SUPER_ATTR":
                return self.invoke("super_attribute", 3, names[arg >> 2]) + self.null(arg & 1)
            case "STORE_ATTR":
                return self.perform("set_attribute", 2, names[arg])
            case "DELETE_ATTR":
                return self.perform("delete_attribute", 1, names[arg])
            case _ if (name, arg * (name == "BINARY_OP")) == self.dialect.subscript:
                return self.invoke("get_item", 2)
            case "BINARY_SLICE":
                return [Instruction("BUILD_SLICE", 2), *self.invoke("get_item", 2)]
            case "STORE_SUBSCR" | "STORE_SLICE":
                return [Instruction("BUILD_SLICE", 2)] * (name == "STORE_SLICE") + self.perform("set_item", 3)
            case "DELETE_SUBSCR":
                return self.perform("delete_item", 2)
            case "BINARY_OP":
                return self.invoke("binary", 2, ARITHMETIC[arg])
            case "COMPARE_OP":
                compare = self.invoke("binary", 2, COMPARISONS[arg >> self.dialect.compare_shift])
                return compare + self.invoke("truth", 1) if "TO_BOOL" in _REAL and arg & 16 else compare
            case "IS_OP" | "CONTAINS_OP":
                return self.invoke("identical" if name == "IS_OP" else "contains", 2) + negate * arg
            case "UNARY_NEGATIVE" | "UNARY_INVERT":
                return self.invoke("unary", 1, UNARY["neg" if name == "UNARY_NEGATIVE" else "invert"])
            case "UNARY_POSITIVE" | "CALL_INTRINSIC_1" if name == "UNARY_POSITIVE" or arg == _INTRINSIC_POSITIVE:
                return self.invoke("unary", 1, UNARY["pos"])
            case "CALL_INTRINSIC_1" if arg in _HARMLESS_INTRINSICS:
                return [old]
            case "TO_BOOL":
                return self.invoke("truth", 1)
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                jump = Instruction(f"POP_JUMP_FORWARD_IF_{name.split('_')[2]}", 0, old.target)
                return [top, *self.invoke("truth", 1), jump, Instruction("POP_TOP")]
            case _ if name == "UNARY_NOT" or name.startswith("POP_JUMP"):
                return [old] if "TO_BOOL" in _REAL or name.endswith("NONE") else [*self.invoke("truth", 1), old]
            case "CALL_FUNCTION_EX":
                arguments, callee = self.starred_depths(arg)
                spread = [Instruction("COPY", callee), Instruction("COPY", arguments + 1), *self.invoke("spread", 2)]
                spread += [Instruction("SWAP", arguments + 1), Instruction("POP_TOP")]
                return [*spread, *self.prepare("callee", callee), old]
            case "BUILD_MAP":
                return self.invoke("new_dict", 2 * arg) if arg else [old]
            case "BUILD_SET":
                return self.invoke("new_set", arg) if arg else [old]
            case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                flags = arg if name == "FORMAT_VALUE" else 4 * (name == "FORMAT_WITH_SPEC")
                spec = [] if flags & 4 else [self.constant(("",), "")]
                return spec + self.invoke("formatted", 2, _CONVERSIONS[flags & 3])
            case "CONVERT_VALUE":
                return [self.constant(("",), ""), *self.invoke("formatted", 2, _CONVERSIONS[arg])]
            case "MATCH_CLASS":
                return self.invoke("match_class", 3, arg)
            case "BUILD_STRING":
                return self.invoke("joined", arg)
            case "PUSH_EXC_INFO":
                return [old, *self.perform("handling", 0)]
            case "IMPORT_NAME":
                return [*self.scope(), *self.invoke("import_name", 3, names[arg])]
            case "IMPORT_FROM":
                return [top, *self.invoke("import_from", 1, names[arg])]
            case _ if name in _PREPARED:
                return [*self.prepare(*_PREPARED[name]), old]
        return [old] if name in _HARMLESS else [*self.perform("refuse", 0, f"the instruction {name}"), old]


class _TurnRewriter(_Rewriter):
    """The code has no handlers: an exception ends the turn, and the recording with it."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.flow.code)
        self.loop, self.entry = loop, Instruction("NOP")

    def at_head(self, loop: Loop, instructions: Sequence[Instruction], head: list[Instruction]) -> list[Instruction]:
        if loop.head != self.loop.head:
            return super().at_head(loop, instructions, head)
        return [Instruction("NOP"), self.entry, *head[loop.iterates :]]

    def run(self) -> CodeType:
        loop, (instructions, handlers) = self.loop, decode(self.code)
        *body, end = self.rewritten(instructions, handlers)
        for at in (loop.head, *loop.exits):
            leave = [Instruction("POP_TOP") for _ in range(loop.stacked)] + self.invoke("leaving", 0, at)
            if loop.depths[at]:
                leave = self.invoke("refuse", 0, "leaving a loop from inside a `with` block or another loop")
            start = instructions[at]
            start.name, start.target = "JUMP_FORWARD", leave[0]
            for instruction in (leave := [*leave, Instruction("RETURN_VALUE")]):
                instruction.line = start.line or loop.line
            body += leave
        return self.as_part([*body, end], self.entry, loop.stacked + loop.iterates, loop.line)


class _JoiningRewriter(_Rewriter):
    """A test may give a stand-in for its answer, and the hook `branching` may have dealt with a whole region."""

    region: Region | None = None  # of which the code is one side

    def rewritten(self, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> list[Instruction]:
        self.flow, self.instructions = self.analysed(instructions, handlers), instructions
        return super().rewritten(instructions, handlers)

    def analysed(self, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> BranchFlow:
        return BranchFlow(self.code, instructions, handlers)

    def callee_hook(self, at: int) -> str:
        call = next(later for later in range(at, at + 3) if self.flow.names[later] in ("CALL", "CALL_KW"))
        if self.flow.is_only_tested(call):
            return "tested_callee"
        return "listed_callee" if self.flow.is_only_looped_over(call) else "callee"

    def expand(self, at: int, old: Instruction) -> list[Instruction]:
        flow = self.flow
        is_asked_next = old.name != "GET_ITER" and (at + 1 in flow.regions or at + 1 in flow.assertions)
        if region := flow.regions.get(at):
            if region.is_loop:
                return [old, *self.at_test(region)]
            return [*self.at_test(region), *(self.rewrite(old) if region.is_short_circuit else [old])]
        if at in flow.assertions:
            return [*self.invoke("asserted", 1, flow.assertions[at]), old]
        if old.name == "TO_BOOL" and is_asked_next:
            return [Instruction("NOP")]
        if old.name == "COMPARE_OP" and flow.is_only_tested(at):
            compare = self.invoke("compared", 2, COMPARISONS[old.arg >> self.dialect.compare_shift])
            converts = "TO_BOOL" in _REAL and old.arg & 16 and not is_asked_next
            return compare + self.invoke("truth", 1) if converts else compare
        if old.name == "GET_ITER" and flow.feeds_loop(at - 1):
            return [*self.invoke("candidates", 1, flow.regions[at + 1]), old]
        return self.rewrite(old)

    def at_test(self, region: Region) -> list[Instruction]:
        """The hook gives None and the value to go on with, or else a list.

        That has the slots and the results at the end of a region, and then the region: this one, or the wider one.
        """
        flow, usual, wider = self.flow, Instruction("POP_TOP"), self.flow.widened(region, self.region)
        code = [Instruction("LOAD_FAST", slot) for slot in flow.cells]
        code += [*self.invoke("branching", 1 + len(flow.cells), region, wider), Instruction("UNPACK_SEQUENCE", 2)]
        code += [Instruction("COPY", 1), _jump_if("NONE", usual), Instruction("SWAP", 2), Instruction("POP_TOP")]
        if wider:
            narrow = Instruction("NOP")
            code += [*self.pick(-1), self.constant(("region", wider), wider), Instruction("IS_OP", 0)]
            code += [_jump_if("FALSE", narrow), *self.past(wider), narrow]
        return [*code, *self.past(region), usual]

    def past(self, region: Region) -> list[Instruction]:
        """Go on from its end, with the slots and the results in the list on top of the stack."""
        count = len(self.flow.slots)
        code = [*self.stores(region.assigned), *self.unpack(range(count, count + region.left))]
        if region.end is None:
            return [*code, Instruction("RETURN_VALUE")]
        name = "JUMP_FORWARD" if region.end > region.test else "JUMP_BACKWARD"
        return [*code, Instruction(name, 0, self.instructions[region.end])]


class _SideRewriter(_JoiningRewriter):
    """The code has no handlers: an exception ends the side, and the attempt to join it."""

    region: Region

    def __init__(self, region: Region, answer: bool) -> None:
        super().__init__(region.flow.code)
        self.region, self.answer = region, answer

    def analysed(self, instructions: Sequence[Instruction], handlers: Sequence[Handler]) -> BranchFlow:
        return self.region.flow

    def run(self) -> CodeType:
        region, (instructions, handlers) = self.region, decode(self.code)
        *body, last = self.rewritten(instructions, handlers)
        if region.end is not None:
            leave, end = (
                [*self.invoke("leaving_side", region.left), Instruction("RETURN_VALUE")],
                instructions[region.end],
            )
            end.name, end.target = "JUMP_FORWARD", leave[0]
            for instruction in leave:
                instruction.line = end.line
            body += leave
        entry = instructions[region.starts[self.answer]]
        return self.as_part([*body, last], entry, region.is_loop, region.line)


def _jump_if(test: str, target: Instruction) -> Instruction:
    return Instruction(
        f"POP_JUMP_IF_{test}" if "POP_JUMP_IF_NONE" in _REAL else f"POP_JUMP_FORWARD_IF_{test}", 0, target
    )


class _LightRewriter(_Rewriter):
    mark = None

    def rewrite(self, old: Instruction) -> list[Instruction]:
        if old.name == "CALL_FUNCTION_EX":
            return [*self.prepare("callee", self.starred_depths(old.arg)[1]), old]
        if old.name == "LOAD_METHOD":  # a method is bound, so that the hook can tell whose it is
            return [Instruction("LOAD_ATTR", old.arg), *self.null(True)]
        if old.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and "LOAD_METHOD" not in _REAL:
            return [Instruction(old.name, old.arg & ~1), *self.null(old.arg & 1)]
        return [old]


_REAL = frozenset(name for name, number in dis.opmap.items() if number < 256)


def _callee_depths(instructions: Sequence[Instruction], null_first: bool) -> dict[Instruction, int]:
    """For the first instruction of each call sequence, how deep in the stack the callable lies.

    Where the empty slot comes first, the compiler's own calls (decorators, comprehensions) fill it with the callable.
    Copying an empty slot would crash, so the stack is followed to know which slots are empty.
    """
    calls = ("PRECALL",) if "PRECALL" in _REAL else ("CALL", "CALL_KW")
    if not null_first:
        return {call: call.arg + 2 + (call.name == "CALL_KW") for call in instructions if call.name in calls}
    depths = {}
    states: dict[Instruction, tuple[int, frozenset[int]]] = {}
    depth, empty, previous = 0, frozenset[int](), instructions[0]
    for instruction in instructions:
        name, arg, number = instruction.name, instruction.arg, dis.opmap[instruction.name]
        depth, empty = states.get(instruction, (depth, empty))
        if name in calls:
            depths[previous if previous.name == "KW_NAMES" else instruction] = arg + 1 + (depth - arg - 2 not in empty)
        operand = arg if number >= dis.HAVE_ARGUMENT else None
        if instruction.target:
            states[instruction.target] = (depth + dis.stack_effect(number, operand, jump=True), empty)
        depth += dis.stack_effect(number, operand, jump=False)
        flagged = name in ("LOAD_GLOBAL", "LOAD_SUPER_ATTR") or (name == "LOAD_ATTR" and "LOAD_METHOD" not in _REAL)
        if name == "PUSH_NULL":
            empty |= {depth - 1}
        elif name == "LOAD_METHOD" or (flagged and arg & 1):
            empty |= {depth - 2}
        elif name in ("CALL", "CALL_FUNCTION_EX"):
            empty -= {depth - 1}
        previous = instruction
    return depths
