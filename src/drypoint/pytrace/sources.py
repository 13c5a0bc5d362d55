"""Sources (how to reach a value from a call's roots), guards on them, and the flat Python that evaluates both."""

import re
import reprlib
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any


class _Missing:
    def __repr__(self) -> str:
        return "absent"


MISSING: Any = _Missing()


_BY_VALUE = (str, int, float)  # equal ones that another recording makes are other objects


class Source:
    """The expression `template`, in which `{0}`, `{1}`, ... are `operands`: other sources, or objects as they are.

    Templates are ours. Whatever comes from the user's program is an operand, and never becomes code.
    """

    __slots__ = ("_key", "_text", "label", "operands", "template")

    def __init__(self, template: str, *operands: Any, label: str = "") -> None:
        self.template, self.operands, self.label = template, operands, label
        self._key, self._text = 0, ""

    @property
    def key(self) -> int:
        """The same for the same path in another recording. Two paths may share one, so it only steers guesses."""
        if not self._key:
            parts = [x.key if type(x) is Source else x if type(x) in _BY_VALUE else id(x) for x in self.operands]
            self._key = hash((self.template, *parts))
        return self._key

    def __str__(self) -> str:
        """As the user would write it. In `label`, `{1!s}` is an operand that is a name."""
        if not self._text:
            self._text = _REGISTERED.sub(r".\1", (self.label or self.template).format(*map(_Shown, self.operands)))
        return self._text


_REGISTERED = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")


class _Shown:
    def __init__(self, operand: Any) -> None:
        self.operand = operand

    def __str__(self) -> str:
        return str(self.operand)

    def __format__(self, spec: str) -> str:
        return str(self.operand) if type(self.operand) is Source else show(self.operand)


def show(value: Any) -> str:
    if isinstance(value, type | ModuleType) or callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, tuple):
        return reprlib.repr(tuple(value))
    return f"the code of {value.co_qualname}" if isinstance(value, CodeType) else reprlib.repr(value)


def items(sources: Sequence[Any]) -> Source:
    """The tuple of `sources`."""
    return Source("(" + "".join([f"{{{i}}}, " for i in range(len(sources))]) + ")", *sources)


def distinct(objects: Sequence[Any]) -> bool:
    return len({*map(id, objects)}) == len(objects)


class Guard:
    """`test` must be true for a recording to apply. Its first operand is what it is about."""

    __slots__ = ("code", "line", "test")

    def __init__(self, test: Source, code: CodeType | None, line: int) -> None:
        self.test, self.code, self.line = test, code, line

    def __str__(self) -> str:
        return f"{self.test}{self.place}"

    @property
    def place(self) -> str:
        return f"    # {self.code.co_filename}:{self.line}" if self.code else ""

    def failure(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What it asks for, and what this call has instead."""
        subject = re.match(r"(?:type|len)?\(?\{0\}[\w.()]*(?= == | is )", self.test.template)
        shown = Source(subject[0] if subject else "{0}", *self.test.operands)
        try:
            found = Script().function("function, args, kwargs", shown)(function, args, kwargs)
        except Exception:
            found = MISSING
        now = f" (now {show(found)})" if subject or type(found) in (bool, int, float, str, list, _Missing) else ""
        return f"{self.test}{now}{self.place}"


class Script:
    """The body of a generated function. Each source is evaluated once, where it is first needed."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[int, str] = {}
        self._scope: dict[str, Any] = {}
        self._seen: list[Source] = []

    def expression(self, source: Source) -> str:
        return source.template.format(*map(self.name, source.operands))

    def name(self, item: Any) -> str:
        if item is None or type(item) is bool:
            return repr(item)
        if id(item) not in self._names:
            if type(item) is Source:
                expression = self.expression(item)
                self.lines.append(f"v{len(self._names)} = {expression}")
                self._seen.append(item)
            else:
                self._scope[f"v{len(self._names)}"] = item
            self._names[id(item)] = f"v{len(self._names)}"
        return self._names[id(item)]

    def function(self, parameters: str, result: Any) -> Callable[..., Any]:
        """The function that runs the lines so far, and gives `result`."""
        last = self.name(result)
        return self.define(parameters, [*self.lines, f"return {last}"])

    def define(self, parameters: str, body: Sequence[str]) -> Callable[..., Any]:
        exec(compile(f"def run({parameters}):\n " + "\n ".join(body), "<drypoint>", "exec"), self._scope)
        return self._scope.pop("run")


def compile_guards(guards: Sequence[Guard], wanted: Source) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]:
    """A function of a call's roots that gives the tuple `wanted`, or else the number of the first guard that fails."""
    script = Script()
    owners: list[int] = []
    for number, guard in enumerate(guards):
        script.lines.append(f"if not ({script.expression(guard.test)}): return {number}")
        owners += [number] * (len(script.lines) - len(owners))
    script.lines.append(f"return {script.expression(wanted)}")
    owners += [len(guards) - 1] * (len(script.lines) - len(owners))
    # A source that can no longer be evaluated fails the guard that needed it. The body begins on line 3.
    failed = f" return {script.name(tuple(owners))}[error.__traceback__.tb_lineno - 3]"
    body = ["try:", *(f" {line}" for line in script.lines), "except Exception as error:", failed]
    return script.define("function, args, kwargs", body)
