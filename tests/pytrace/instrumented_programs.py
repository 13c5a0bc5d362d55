"""Checks of the instrumenter that need only the standard library. `test_instrument` runs them on each Python."""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import difflib
import dis
import fractions
import itertools
import json
import sys
import textwrap
import traceback
import types
import typing

from drypoint.pytrace import bytecode, hooks
from drypoint.pytrace.collecting import collecting, has_handlers
from drypoint.pytrace.instrument import instrumented
from drypoint.pytrace.sides import RunningBranch
from drypoint.pytrace.turns import EXHAUSTED, Ending, RunningLoop
from tests.pytrace.plain_hooks import PlainHooks

COUNT = 0
PLAIN = PlainHooks()


def rewritten(function, light=False):
    copy = types.FunctionType(
        instrumented(function.__code__, light), function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def module_code(module):
    with open(module.__file__, encoding="utf-8") as file:
        return compile(file.read(), module.__file__, "exec")


def check_decoding_and_encoding_change_nothing():
    def lines(code):
        return [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]

    for module in (argparse, asyncio.tasks, dataclasses, typing, sys.modules[__name__]):
        for code in codes(module_code(module)):
            again = bytecode.encode(code, *bytecode.decode(code))
            assert (again.co_code, again.co_exceptiontable) == (code.co_code, code.co_exceptiontable), code
            assert lines(again) == lines(code), code
            assert list(dis.get_instructions(instrumented(code)))


def check_rewritten_libraries_behave_as_before():
    def deeply(code):
        inner = tuple(deeply(item) if isinstance(item, types.CodeType) else item for item in code.co_consts)
        code = code.replace(co_consts=inner)
        return instrumented(code) if code.co_flags & 1 else code  # functions only

    def use(argparse, difflib, fractions, textwrap):
        parser = argparse.ArgumentParser("tool", exit_on_error=False)
        parser.add_argument("--sizes", type=int, nargs="+", help="some words " * 20)
        try:
            parser.parse_args(["--sizes", "x"])
        except argparse.ArgumentError as error:
            complaint = str(error)
        lines = textwrap.wrap(json.__doc__, 40)[:30]
        total = sum(fractions.Fraction(1, n) ** 2 for n in range(1, 30))
        changes = list(difflib.ndiff(lines, [line.replace("a", "e") for line in lines]))
        return vars(parser.parse_args(["--sizes", "1", "2"])), parser.format_help(), complaint, str(total), changes

    originals, copies = (argparse, difflib, fractions, textwrap), []
    for module in originals:
        copies.append(types.ModuleType(module.__name__))
        exec(deeply(module_code(module)), vars(copies[-1]))
    assert use(*copies) == use(*originals)


def operators(a, b):
    c = [a + b, a // b, a**b, -a, +a, ~a, not a, a < b <= 9, a is b, a not in (1, 2), a and b, a or b, a if b else 0]
    c += [f"{a!r:>{b}}|{b:03}", c[1:3], c[::2], {a, b}, {a: b, **{"k": 1}}, (*c[:2], b)]
    c[1:3], (first, *rest) = [0], c
    del c[0]
    return c, first, rest


def control(a, b):
    global COUNT
    COUNT, log = 0, []
    for i in range(6):
        with contextlib.suppress(KeyError), contextlib.nullcontext(i) as j:
            try:
                log.append({0: 1, 1: 0, 2: a}[j] / (j - 1))
            except ZeroDivisionError as error:
                log.append(type(error))
                continue
            finally:
                COUNT += 1
    while (b := b - 1) > 0:
        match [a, {"k": b}]:
            case [int(n), {"k": 1}] if n:
                log.append(n)
            case _:
                log.append(None)
    return log, COUNT


def calls(a, b):
    from os import path

    class Local(collections.UserList):
        def __len__(self):
            return super().__len__() + a

    def add(*terms, gain=1):
        nonlocal a
        a += 1
        return sum(terms) * gain

    @staticmethod
    def decorated():
        return b

    results = [rewritten(add)(*[a, b], **{"gain": 2}), add(a, gain=b), rewritten(Local.__len__)(Local([1]))]
    return results, a, decorated(), [x * y for x in range(a) if x for y in (a, b)], path.join("a", "b")


def generator(a, b):
    try:
        yield from range(a)
        yield (yield b)
    finally:
        b = None


def check_each_kind_of_statement():
    long = eval("lambda a, b: [" + ", ".join(f"a.real + {n}.5 if b else b" for n in range(400)) + "]")
    for function in (operators, control, calls, long):
        for arguments in ((3, 4), (0, 2)):
            assert rewritten(function)(*arguments) == function(*arguments), function
    assert list(rewritten(generator)(2, 7)) == list(generator(2, 7))


def loops(a, b):
    log, shared = [], 0
    for i in range(7):
        if i == 1:
            continue
        for j in range(i):
            shared += (lambda: shared + j)() % 3
            if j == b:
                break
        else:
            log.append(i)
        if i > a + 3:
            last = i
            break
    else:
        last = None
    while a < 9 or b < 3:
        a += 1
        if a % 2:
            continue
        with contextlib.nullcontext(b) as old:
            b = old + 1
    while True:
        a -= 2
        if a < b:
            return log, shared, last, a, old, [n * b for n in range(5) if n != 2]


def check_turns_run_apart_from_their_loops():
    class Separating(PlainHooks):
        def turning(self, *held):
            *held, loop = held
            if not loop.is_separable:
                return None
            running = RunningLoop(loop, sys._getframe(2), held, lambda twin, code, given: twin(given))
            ending = Ending(None, running.variables())
            for item in held[loop.stacked - 1] if loop.iterates else itertools.repeat(None):
                lines.add(loop.line)
                if (ending := running.turn(ending.variables, item)).exit is not None:
                    break
            if ending.exit == EXHAUSTED:
                collections.deque(held[loop.stacked - 1], 0)
            return running.skipped(ending)

        def leaving(self, position):
            return position, dict(sys._getframe(2).f_locals)

    lines, hooks.active.hooks = set(), Separating()
    try:
        for arguments in ((3, 4), (0, 2), (1, 0)):
            assert rewritten(loops)(*arguments) == loops(*arguments)
    finally:
        hooks.active.hooks = PLAIN
    assert len(lines) >= 4, lines


def branches(a, b):
    log, shared = [], 0
    for i in range(4):
        if i == a:
            continue
        if i < b and a:
            with contextlib.nullcontext(i) as kept:
                shared += (lambda: shared + kept)()
            last = i
        elif not b:
            last = [n + shared for n in range(3) if n != i]
        else:
            last = None
        is_odd = i % 2 == 1 or a > 1 or (b > 1 and i > 1)
        log.append(divmod(7, b + 1 if is_odd else 2 if a < b < 3 else 3))
    assert log
    try:
        if a > b:
            a, b = b, a
    finally:
        log.append(a or b)
    if a == b:
        return log
    return log, shared, last if a else b


def branches_that_can_meet_late(a, b):
    log = []
    for i in range(3):
        is_late = i > a and i > b
        if is_late:
            log.append(i)
        log.append(-i)
    if a:
        if b:
            a += 5
        log.append(a)
    return log, a + b


def check_sides_run_apart_from_their_frames():
    class Joiner:
        tested_callee = listed_callee = staticmethod(PLAIN.callee)
        compared = staticmethod(PLAIN.binary)

        def candidates(self, value, region):
            return value

        def asserted(self, value, passing):
            assert passing
            return bool(value)

        def branching(self, value, *held):
            *cells, region, wider = held
            region = wider if widens and wider else region
            met.add((region.line, region is wider, region.is_short_circuit))
            running = RunningBranch(region, sys._getframe(2), cells, lambda twin, code, given: twin(given))
            left = running.side(region.is_loop or bool(value), running.variables(), *[value] * region.is_loop)
            return running.skipped(left), None

        def leaving_side(self, *stacked):
            return stacked, dict(sys._getframe(2).f_locals)

    met, hooks.active.hooks = set(), PlainHooks()
    hooks.active.hooks.joiner = Joiner()
    try:
        for function, widens in itertools.product((branches, branches_that_can_meet_late), (False, True)):  # noqa: B007
            twin = types.FunctionType(instrumented(function.__code__, joining=True), globals())
            for arguments in itertools.product(range(3), repeat=2):
                assert twin(*arguments) == function(*arguments)
    finally:
        hooks.active.hooks = PLAIN
    lines, widened, short_circuits = zip(*met)
    assert len({*lines}) >= 12 and sum(widened) >= 3 and sum(short_circuits) == 2, met


def check_generators_run_as_functions_that_fill_lists():
    step = 3

    def with_cells(numbers, scale=2):
        total = 0

        def add(number):
            nonlocal total
            total += number * scale

        for number in numbers:
            try:
                add(1 // number)
            except ZeroDivisionError:
                yield "zero"
                continue
            assert (yield total, number) is None
            if total < 0:
                return
        yield "end"

    def with_free_variables(numbers):
        at = 0
        while at < 4 * len(numbers):
            yield (at := at + step)

    def with_comprehensions(numbers):
        for low, high in itertools.pairwise(numbers):
            yield [low * high + number for number in numbers]

    def delegating(rows):
        for row in rows:
            yield from row

    for generator in (with_cells, with_free_variables, with_comprehensions):
        code = collecting(generator.__code__)
        function = types.FunctionType(code, globals(), None, generator.__defaults__, generator.__closure__)
        for numbers in ([], [1, 0, 2], [-1, 5]):
            assert function(numbers) == rewritten(function)(numbers) == [*generator(numbers)]
    expression = (number * step for number in range(3) if number)
    function = types.FunctionType(collecting(expression.gi_code), globals(), None, None, (types.CellType(step),))
    assert function(iter(range(3))) == rewritten(function)(iter(range(3))) == [*expression]
    assert collecting(delegating.__code__) is None
    assert has_handlers(with_cells.__code__) and not has_handlers(with_comprehensions.__code__)


def check_tracebacks_and_tracers_see_the_same_lines():
    def observe(function):
        lines = set()

        def tracer(frame, event, argument):
            lines.add(frame.f_lineno if frame.f_code.co_name == "control" else None)
            return tracer

        sys.settrace(tracer)
        try:
            function(None, 2)
        except TypeError as error:
            place = traceback.extract_tb(error.__traceback__)[1]
            return place.name, place.lineno, sorted(lines - {None})
        finally:
            sys.settrace(None)

    assert observe(rewritten(control)) == observe(control) is not None


def check_reads_and_writes_reach_the_hooks():
    class Watching:
        def __getattr__(self, name):
            seen.add(name)
            return getattr(PLAIN, name)

    def sample(item, table):
        item.size = len(table) + COUNT
        for key in table:
            table[key] = item.size if table[key] else cell

    seen, cell, table = set(), "free", {"a": 1, "b": 0}
    hooks.active.hooks = Watching()
    try:
        rewritten(sample)(types.SimpleNamespace(), table)
    finally:
        hooks.active.hooks = PLAIN
    assert table == {"a": 2 + COUNT, "b": "free"}
    expected = "binary callee get_attribute get_item looped_over read_cell read_global set_attribute set_item truth"
    assert seen >= set(expected.split()) and "refuse" not in seen, seen


def check_light_code_offers_each_callable_and_changes_nothing_else():
    def descend(callee):
        offered.add(getattr(callee, "__name__", ""))
        return callee

    offered = set()
    hooks.active.descend = descend
    try:
        for function in (operators, control, calls):
            assert rewritten(function, light=True)(3, 4) == function(3, 4), function
    finally:
        hooks.active.descend = None
    assert offered >= {"append", "join", "add", "range", "decorated"}, offered


def main():
    assert bytecode.SUPPORTED
    hooks.active.hooks = PLAIN
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    for check in checks:
        check()
    print(len(checks), "checks on", *sys.version_info[:2])
