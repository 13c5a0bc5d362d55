"""Translate sources and guards into a table for the native entry, which `jit.guards.instructions` describes.

Each template is translated once. Whatever part of one has no op becomes a small Python function that the table calls,
so any template means natively just what it means in generated Python.
"""

import array
import ast
import builtins
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from drypoint.host.tensors import apart
from drypoint.jit.guards.instructions import Opcode, sorter
from drypoint.pytrace.kinds import own_dict
from drypoint.pytrace.sources import Source, distinct, items

ROOTS = ("function", "args", "kwargs")
_LONG = 8  # a tuple of more items is not worth parsing
_GIVE_VALUES = frozenset(op for op in Opcode if op.gives_value)

# What ops on a tensor do with one that is not plain.
_IN_PYTHON: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADDRESS: lambda tensor: tensor.data_ptr(),
    Opcode.RANK: lambda tensor: tensor.dim(),
    Opcode.CONTIGUOUS: lambda tensor: tensor.is_contiguous(),
    Opcode.SIZE: lambda tensor, axis: tensor.shape[axis],
    Opcode.STRIDE: lambda tensor, axis: tensor.stride(axis),
    Opcode.DTYPE_IS: lambda tensor, dtype: tensor.dtype is dtype,
    Opcode.GRAD_IS: lambda tensor, wanted: tensor.requires_grad is wanted,
    Opcode.SHAPE_IS: lambda tensor, shape: tensor.shape == shape,
    Opcode.STRIDES_ARE: lambda tensor, strides: tensor.stride() == strides,
}
# What every plain tensor answers.
_PLAIN_ATTRIBUTES = {"is_cpu": True, "is_nested": False, "is_quantized": False, "is_sparse": False, "is_meta": False}
_PLAIN_METHODS = {"is_neg": False, "is_conj": False}


class _Expansion(NamedTuple):
    """A step's operands are slots: the roots, the template's operands, and then each constant or value as it comes.

    A step with no op fills its slot with the one constant that it has for operands.
    """

    steps: tuple[tuple[Opcode | None, tuple[Any, ...]], ...]
    result: int


class _Translator:
    def __init__(self, operands: int) -> None:
        self.names = {name: slot for slot, name in enumerate((*ROOTS, *(f"_{n}" for n in range(operands))))}
        self.steps: list[tuple[Opcode | None, tuple[Any, ...]]] = []
        self._slots = len(self.names)

    def _step(self, op: Opcode | None, *operands: Any) -> int:
        if op in _IN_PYTHON:
            operands = (self._constant(_IN_PYTHON[op]), *operands)
        self.steps.append((op, operands))
        self._slots += op is None or op.gives_value
        return self._slots - 1

    def _constant(self, item: Any) -> int:
        return self._step(None, item)

    def _on(self, op: Opcode, *operands: ast.expr) -> int:
        return self._step(op, *map(self.value, operands))

    def _in_python(self, node: ast.expr) -> int:
        used = {part.id: None for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in self.names}
        function = eval(f"lambda {', '.join(used)}: ({ast.unparse(node)})", {})  # templates are ours
        return self._step(Opcode.CALL, self._constant(function), *(self.names[name] for name in used))

    def value(self, node: ast.expr) -> int:
        match node:
            case ast.Name(id=name):
                return self.names[name] if name in self.names else self._constant(getattr(builtins, name))
            case ast.Constant(value=constant):
                return self._constant(constant)
            case ast.Subscript(value=ast.Attribute(value=tensor, attr="shape"), slice=ast.Name() | ast.Constant()):
                return self._on(Opcode.SIZE, tensor, node.slice)
            case ast.Subscript(value=container, slice=ast.Name() | ast.Constant() as key):
                return self._on(Opcode.ITEM, container, key)
            case ast.Attribute(value=ast.Name(id="dict"), attr=name):
                return self._constant(getattr(dict, name))
            case ast.Attribute(value=owner, attr=name):
                return self._step(Opcode.ATTRIBUTE, self.value(owner), self._constant(name))
            case ast.Tuple(elts=parts) if _none_starred(parts):
                return self._on(Opcode.TUPLE, *parts)
            case ast.List(elts=[ast.Starred(value=iterable)]):
                return self._step(Opcode.CALL, self._constant(list), self.value(iterable))
            case ast.Call(func=function, args=arguments, keywords=[]) if _none_starred(arguments):
                return self._call(function, arguments)
        return self._in_python(node)

    def _call(self, function: ast.expr, arguments: list[ast.expr]) -> int:
        match function, arguments:
            case ast.Attribute(value=tensor, attr="data_ptr" | "dim" as name), []:
                return self._on(Opcode.RANK if name == "dim" else Opcode.ADDRESS, tensor)
            case ast.Attribute(value=tensor, attr="stride"), [axis]:
                return self._on(Opcode.STRIDE, tensor, axis)
            case ast.Name(id="getattr"), [_, _]:
                return self._on(Opcode.ATTRIBUTE, *arguments)
        return self._on(Opcode.CALL, function, *arguments)

    def test(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(op=ast.And(), values=parts):
                for part in parts:
                    self.test(part)
            case ast.BoolOp() if ast.unparse(node) == "_0 is _1 or _2(_0, _1)":
                self._step(Opcode.SAME, *(self.names[name] for name in ("_2", "_0", "_1")))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                self._test_not(operand)
            case ast.Compare(left=left, ops=[ast.Is()], comparators=[right]):
                self._test_is(left, right)
            case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]):
                self._test_equal(left, right)
            case ast.Compare(left=key, ops=[ast.NotIn()], comparators=[container]):
                self._on(Opcode.ABSENT, container, key)
            case ast.Call(func=ast.Attribute(value=tensor, attr="is_contiguous"), args=[], keywords=[]):
                self._on(Opcode.CONTIGUOUS, tensor)
            case _:
                self._on(Opcode.TRUTHY, node)

    def _test_not(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(op=ast.Or(), values=parts):
                for part in parts:
                    self._test_not(part)
            case ast.Call(func=ast.Attribute(value=tensor, attr=name), args=[], keywords=[]) if name in _PLAIN_METHODS:
                slow = self._constant(lambda tensor, *_: not getattr(tensor, name)())
                self._step(Opcode.PLAIN, slow, self.value(tensor), *map(self._constant, (False, _PLAIN_METHODS[name])))
            case _:
                self._on(Opcode.FALSY, node)

    def _test_is(self, left: ast.expr, right: ast.expr) -> None:
        match left:
            case ast.Call(func=ast.Name(id="type"), args=[item]):
                self._on(Opcode.TYPE_IS, item, right)
            case ast.Attribute(value=tensor, attr="dtype" | "requires_grad" as name):
                self._on(Opcode.DTYPE_IS if name == "dtype" else Opcode.GRAD_IS, tensor, right)
            case ast.Attribute(value=function, attr="__code__" | "__globals__" as name):
                self._on(Opcode.CODE_IS if name == "__code__" else Opcode.GLOBALS_ARE, function, right)
            case ast.Attribute(value=tensor, attr=name) if name in _PLAIN_ATTRIBUTES:
                slow = self._constant(lambda tensor, wanted, _: getattr(tensor, name) is wanted)
                answer = self._constant(_PLAIN_ATTRIBUTES[name])
                self._step(Opcode.PLAIN, slow, self.value(tensor), self.value(right), answer)
            case _:
                self._on(Opcode.IS, left, right)

    def _test_equal(self, left: ast.expr, right: ast.expr) -> None:
        match left:
            case ast.Call(func=ast.Name(id="len"), args=[container]):
                self._on(Opcode.LENGTH_IS, container, right)
            case ast.Attribute(value=tensor, attr="shape"):
                self._on(Opcode.SHAPE_IS, tensor, right)
            case ast.Call(func=ast.Attribute(value=tensor, attr="stride"), args=[], keywords=[]):
                self._on(Opcode.STRIDES_ARE, tensor, right)
            case _:
                self._on(Opcode.EQUAL, left, right)


def _none_starred(parts: list[ast.expr]) -> bool:
    return not any(isinstance(part, ast.Starred) for part in parts)


@functools.lru_cache(maxsize=1024)
def _recipe(template: str, operands: int, is_test: bool) -> _Expansion:
    translator = _Translator(operands)
    node = ast.parse(template.format(*[f"_{number}" for number in range(operands)]), mode="eval").body
    if is_test:
        translator.test(node)
    result = 0 if is_test else translator.value(node)
    return _Expansion(tuple(translator.steps), result)


class Table:
    """Instructions, which belong to the `owner` of the moment. Each source is evaluated once, where first needed.

    An operand is given as the word that stands for it. `kept` holds every object that a word is the address of.
    """

    def __init__(self) -> None:
        self.words = array.array("q")
        self.kept: list[Any] = []
        self.owner = 0
        self._roots = [8 * number + 1 for number in range(len(ROOTS))]
        self._values, self._widest = len(ROOTS), 0
        self._known: dict[int, int] = {}
        self.strings: set[int] = set()
        self.shapes: dict[Any, int] = {}  # for a tuple of ints, or its word: the word of the first such
        self._sources: list[Source] = []  # while they live, their ids are theirs

    @property
    def registers(self) -> int:
        """A call's arguments go in those that are free."""
        return self._values + self._widest

    def emit(self, op: Opcode, *operands: int) -> int:
        """The word for the op's value, if it gives one."""
        if op in _SPECIALISED:
            op, operands = _SPECIALISED[op](self, operands) or (op, operands)
        self.words.append(op | len(operands) << 8 | self.owner << 32)
        self.words.extend(operands)
        if len(operands) > self._widest:
            self._widest = len(operands)
        if op not in _GIVE_VALUES:
            return 0
        self._values += 1
        return 8 * self._values - 7

    def operand(self, item: Any) -> int:
        """The word for a source, or for any other object as it is."""
        word = self._known.get(id(item))
        if word is None:
            if type(item) is Source:
                self._sources.append(item)
                word = self._follow(item, False)
            else:
                self.kept.append(item)
                word = id(item)
                if type(item) is str:
                    self.strings.add(word)
                elif type(item) is tuple and all(type(size) is int for size in item):
                    self.shapes[word] = self.shapes.setdefault(item, word)
            self._known[id(item)] = word
        return word

    def address(self, tensor: int) -> int:
        return self.emit(Opcode.ADDRESS, self.operand(_IN_PYTHON[Opcode.ADDRESS]), tensor)

    def test(self, source: Source) -> None:
        match source.operands:
            case (Source() as addresses, function, extents, written) if function is apart:
                self.emit(
                    Opcode.APART, *map(self.operand, (sorter(len(addresses.operands), written), addresses, extents))
                )
            case (Source() as objects, function) if function is distinct:
                self.emit(Opcode.DISTINCT, *map(self.operand, (sorter(len(objects.operands)), objects)))
            case _:
                self._follow(source, True)

    def after(self, tests: "Table") -> "Table":
        """A copy, which begins with `tests`. Those must fill no register."""
        assert tests._values == len(ROOTS)
        both = Table()
        vars(both).update({name: copy.copy(part) for name, part in vars(self).items()})
        both.words, both.kept = tests.words + self.words, tests.kept + self.kept
        both._widest = max(tests._widest, self._widest)
        return both

    def _follow(self, source: Source, is_test: bool) -> int:
        if len(source.operands) > _LONG and not is_test and source.template == items(source.operands).template:
            return self.emit(Opcode.TUPLE, *map(self.operand, source.operands))
        steps, result = _recipe(source.template, len(source.operands), is_test)
        slots = [*self._roots, *map(self.operand, source.operands)]
        for op, operands in steps:
            if op is None:
                slots.append(self.operand(operands[0]))
            elif word := self.emit(op, *[slots[slot] for slot in operands]):
                slots.append(word)
        return slots[result]


_Instruction = tuple[Opcode, tuple[int, ...]] | None


def _by_string(op: Opcode, memory: tuple[int, ...]) -> Callable[[Table, tuple[int, ...]], _Instruction]:
    return lambda table, operands: (op, operands + memory) if operands[1] in table.strings else None


def _by_shape(op: Opcode) -> Callable[[Table, tuple[int, ...]], _Instruction]:
    """One tuple for all that are equal stays in the processor's cache."""
    return lambda table, operands: (op, (*operands[:2], table.shapes.get(operands[2], operands[2])))


def _by_function(table: Table, operands: tuple[int, ...]) -> _Instruction:
    return (Opcode.NAMESPACE, operands[1:]) if operands[0] == id(own_dict) else None


# A better instruction, if the operands are constants of some kind.
_SPECIALISED = {
    Opcode.ITEM: _by_string(Opcode.VALUE, (0, 0)),
    Opcode.ABSENT: _by_string(Opcode.LACKS, (0,)),
    Opcode.SHAPE_IS: _by_shape(Opcode.SHAPE_IS),
    Opcode.STRIDES_ARE: _by_shape(Opcode.STRIDES_ARE),
    Opcode.CALL: _by_function,
}
