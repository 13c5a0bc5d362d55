"""Rules for what loops run over, and for what is done with the lists that they fill."""

import functools
import operator
from collections.abc import Callable, Generator
from types import FunctionType, GeneratorType, UnionType
from typing import Any

import torch

from drypoint.capture.loops import generators, sequences
from drypoint.capture.loops.clipped import clipped
from drypoint.capture.loops.progressions import Progressions, progression
from drypoint.capture.loops.sequences import Items, SizeRange, is_worth_rolling, items_of
from drypoint.capture.loops.stretches import Stretch, Stretched, Transposed, table_of
from drypoint.capture.rules.operators import operator_rule
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most
from drypoint.pytrace.rules import builtins, containers  # noqa: F401
from drypoint.pytrace.sources import MISSING
from drypoint.pytrace.tracer import RULES, Rule, rule

_ITERATORS = frozenset({zip, map, enumerate, reversed, GeneratorType, Generator})


def _before_usual(*functions: Any) -> Callable[[Rule], Rule]:
    """Make a rule that goes first. Where it gives MISSING, the usual one applies."""

    def register(handler: Rule) -> Rule:
        for function in functions:
            usual = _twin if type(function) is FunctionType else RULES.get(id(function), (None, operator_rule))[1]
            rule(function)(functools.partial(_either, handler, usual))
        return handler

    return register


def _twin(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return t.twin(function)(*args, **kwargs)


def _either(handler: Rule, usual: Rule, t: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = handler(t, function, *args, **kwargs) if args and isinstance(t, TorchTracer) else MISSING
    return usual(t, function, *args, **kwargs) if result is MISSING else result


@_before_usual(range)
def _range(t: TorchTracer, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) > 3 or not any(map(node_of, args)) or not all(t.class_of(x) is int for x in args):
        return MISSING
    if (lesson := t.unwatched(t.loops.here)).obstacle:
        return MISSING
    step = args[2] if args[2:] else 1
    is_size = (node := node_of(step)) and node.size is not None
    if not (is_size and t.compute(operator.gt, step, 0)) and not (step := t.inspected(step)):
        return MISSING
    t.loops.note_rolled(lesson)
    return SizeRange(args[0], args[1], step) if args[1:] else SizeRange(0, args[0], step)


@_before_usual(enumerate, zip, reversed)
def _combined(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = kwargs.get("start", args[1] if args[1:] else 0) if function is enumerate else 0
    given = args if function is zip else args[:1]
    if type(start) is not int or not all(map(t.may_have_items, given)) or len({*map(id, given)}) < len(given):
        return MISSING
    if function is reversed and (type(args[0]) is Items or isinstance(args[0], torch.Tensor)):
        return MISSING
    lesson = t.unwatched(t.loops.here)
    parts: Any = [None] if lesson.obstacle else t.unwatched(lambda: [items_of(t, x) for x in given])
    if None in parts or (t.truth(kwargs.get("strict")) and len({part.length for part in parts}) > 1):
        return MISSING
    if function is zip:
        items = t.unwatched(sequences.zipped, parts)
    else:
        items = sequences.counted(parts[0], start) if function is enumerate else t.unwatched(sequences.backward, *parts)
    if not (is_worth_rolling(t, items.length) or any(type(x) is Items or id(x) in t.partial for x in given)):
        return MISSING
    items.reverses = _filled(t, args[0]) if function is reversed else None
    for part in parts:
        part.give_away(t.loops, lesson, end=False)
    return items


@_before_usual(zip)
def _columns(t: TorchTracer, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return iter(args[0].columns) if type(args[0]) is Transposed else MISSING


@_before_usual(map)
def _map(t: TorchTracer, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args or (rows := _combined(t, zip, *args)) is MISSING:
        return MISSING
    t.loops.note_rolled(t.unwatched(t.loops.here))
    return t.generators.make(generators.mapped, t.as_program(generators.mapped), function, rows)


@_before_usual(isinstance, type)
def _class_of_iterator(t: TorchTracer, function: Any, value: Any, /, *rest: Any, **kwargs: Any) -> Any:
    """What stands for a `zip`, a `map` or their kin is of another class."""
    is_ours = type(value) in (Items, sequences.Chain) or generators.is_mapped(value)
    if is_ours and (function is type or not _ITERATORS.isdisjoint(_classes_in(rest))):
        t.refuse("asking for the class of a loop's iterator")
    return MISSING


def _classes_in(classes: Any) -> list[Any]:
    if type(classes) is tuple or type(classes) is UnionType:
        parts: Any = getattr(classes, "__args__", classes)
        return [cls for part in parts for cls in _classes_in(part)]
    return [classes]


@_before_usual(TensorBase.unbind, torch.unbind)
def _unbind(t: TorchTracer, _: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _rows(t, x, kwargs.get("dim", args[0] if args else 0), lambda length: True, keeps_axis=False)


@_before_usual(torch.Tensor.split, TensorBase.chunk, torch.chunk)
def _split(t: TorchTracer, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or t.class_of(args[0]) is not int:
        return MISSING
    amount = node.size if (node := node_of(args[0])) else args[0]
    is_by_rows = lambda length: amount == (1 if function is torch.Tensor.split else length)  # noqa: E731
    return _rows(t, x, kwargs.get("dim", args[1] if args[1:] else 0), is_by_rows, keeps_axis=True)


def _rows(t: TorchTracer, x: Any, axis: Any, applies: Callable[[Size], bool], keeps_axis: bool) -> Any:
    """A tuple of the rows along an axis that is long or varies, or MISSING."""
    if type(axis) is not int or t.class_of(x) not in t.plain_tensors or t.subclasses.in_use:
        return MISSING
    if t.symbols.knowledge.static:
        return MISSING
    shape = t.unwatched(lambda: [*map(t.numbers.as_size, t.lifted(x).shape)])
    if not -len(shape) <= axis < len(shape) or (isinstance(length := shape[axis], int) and length < t.long_loop):
        return MISSING
    lesson = t.unwatched(t.loops.here)
    if lesson.obstacle or not applies(length) or not t.unwatched(is_at_most, 1, length):
        return MISSING
    if t.running()[0] is torch.Tensor.__iter__.__code__ or not t.unwatched(t.loops.transforms_allow):
        return MISSING
    t.loops.note_rolled(lesson)
    axis %= len(shape)
    rows = t.operate(lambda x: x.movedim(axis, 0).unsqueeze(axis + 1) if keeps_axis else x.movedim(axis, 0), x)
    form, table = t.unwatched(table_of, rows)
    stretch = Stretch(length, form, [table], views=True, is_unbound=form is torch.Tensor and not keeps_axis)
    return Stretched(t.loops, lesson, (stretch,)).items


@_before_usual(min, max)
def _extreme(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return clipped(t, function, *args) if t.turn and len(args) == 2 and not kwargs else MISSING


@_before_usual(list.__getitem__)
def _item_by_counter(t: TorchTracer, _: Any, items: Any, index: Any) -> Any:
    if not (t.turn and (node := node_of(index)) and node.size) or id(items) in t.known or _filled(t, items):
        return MISSING
    return t.unwatched(t.turn.first_item, items, node.size)


def _filled(t: TorchTracer, value: Any) -> Any:
    return t.partial.get(id(value))


@_before_usual(list, tuple)
def _copy(t: TorchTracer, cls: type, values: Any, /, *rest: Any) -> Any:
    if filled := _filled(t, values):
        return t.unwatched(filled.like, values, cls)
    if type(values) is Items and values.reverses and items_of(t, values):
        filled = values.reverses
        values.give_away(t.loops, filled.lesson, end=False)
        return t.unwatched(lambda: filled.like(filled.backward(), cls))
    if rest:
        return MISSING
    if type(values) is SizeRange:
        return t.unwatched(_listed, t, cls, values)
    rows = _rows(t, values, 0, lambda length: True, keeps_axis=False)
    return MISSING if rows is MISSING else t.unwatched(_filled(t, rows).like, rows, cls)


def _listed(t: TorchTracer, cls: type, numbers: SizeRange) -> Any:
    if (lesson := t.loops.here()).obstacle or t.turn or not (items := items_of(t, numbers)):
        return MISSING
    t.loops.note_rolled(lesson)
    start, _, step = map(t.numbers.as_size, numbers.bounds)
    found = progression(t, start, step, items.length if is_at_most(0, items.length) else 0)
    return Progressions(t.loops, lesson, cls(found)).items if Stretch in map(type, found) else cls(found)


@_before_usual(torch.stack, torch.cat, torch.concat, torch.concatenate)
def _join(t: TorchTracer, function: Any, values: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (filled := _filled(t, values)):
        return MISSING
    options = dict(zip(["dim"], args)) | kwargs
    if (
        len(options) > 1
        or args[1:]
        or options.keys() - {"dim", "axis"}
        or type(axis := [*options.values(), 0][0]) is not int
    ):
        filled.opened()
    return t.operate(lambda: _joined(filled, axis, function is torch.stack))


def _joined(filled: Stretched, axis: int, stacks: bool) -> torch.Tensor:
    def rows(table: Any) -> Any:
        rank = table.dim() - (not stacks)
        if not -rank <= axis < rank or (rank in (4, 5) and not table.is_contiguous()):  # channels last may win
            filled.opened()
        moved = table.movedim(0, axis % rank)
        return (moved if stacks else moved.flatten(axis % rank, axis % rank + 1)).contiguous()

    if not is_at_most(1, filled.size()):
        raise RuntimeError("stack and cat expect a list of tensors that is not empty")
    parts = filled.tensors(rows, lambda item: item.unsqueeze(axis) if stacks else item)
    if not any(map(internals.is_transformed, parts)):
        return torch.cat(parts, axis)
    # torch's batching rule for `cat` would fix the length, so the parts are copied to their places.
    longest, start = next(x for x, item in zip(parts, filled.items) if type(item) is Stretch), 0
    shape = [*longest.shape]
    shape[axis] = sum(x.shape[axis] for x in parts)
    joined = longest.new_empty(shape)
    for part in parts:
        place = joined.narrow(axis, start, part.shape[axis])
        if (place.dtype, place.shape) != (part.dtype, part.shape):
            filled.opened()
        place.copy_(part)
        start += part.shape[axis]
    return joined


@_before_usual(sum)
def _sum(t: TorchTracer, _: Any, values: Any, /, *first: Any, **named: Any) -> Any:
    if not (filled := _filled(t, values)) or not t.unwatched(lambda: is_at_most(1, filled.size())):
        return MISSING

    def total(table: Any) -> Any:
        is_exact = (
            table.dtype in (torch.float32, torch.float64, torch.int64)
            and internals.untransformed(table).is_contiguous()
        )
        return table.sum(0) if is_exact else filled.opened()

    parts = t.operate(lambda: filled.tensors(total, lambda item: item))
    return functools.reduce(t.callee(operator.add), parts, (*first, *named.values(), 0)[0])


@_before_usual(list, tuple)
def _use_up(t: TorchTracer, function: Any, values: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = t.generators.used_up(values)
    return MISSING if found is values else t.call(function, found, *args, **kwargs)


@_before_usual(sum)
def _sum_up(t: TorchTracer, _: Any, values: Any, /, *first: Any, **named: Any) -> Any:
    found = t.generators.summed(values, (*first, *named.values(), 0)[0])
    return MISSING if found is values else t.call(sum, found, *first, **named)


@_before_usual(torch.tensor)
def _tensor(t: TorchTracer, _: Any, values: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (filled := _filled(t, values)):
        return MISSING

    def run() -> Any:
        whole = filled.whole()
        is_plain = not args and kwargs.keys() <= {"dtype", "device"} and str(kwargs.get("device") or "cpu") == "cpu"
        if not is_plain or whole.form not in (int, float) or not is_at_most(1, whole.length):
            filled.opened()
        usual = torch.int64 if whole.form is int else torch.get_default_dtype()
        return t.lifted(whole.tables[0]).to(kwargs.get("dtype") or usual, copy=True)

    return t.operate(run)
