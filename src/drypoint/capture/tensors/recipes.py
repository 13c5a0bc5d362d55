"""Work out the node for a call: the layout of its results from a probe, and its body from a lowering."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from drypoint._errors import Category
from drypoint.capture.tensors import probes
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import GENERATOR_STATE, View
from drypoint.capture.tensors.probes import Probe
from drypoint.host.calls import revive
from drypoint.host.dtypes import FROM_TORCH, TO_TORCH
from drypoint.host.nested import flatten, mapped
from drypoint.ir import control, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import HALVES, DType
from drypoint.ir.edit import prune
from drypoint.ir.graph import Graph, IRError, Output, RuntimeNumber, SizeMismatch, Value, building
from drypoint.ir.sizes import Shape, Size
from drypoint.lowering import NotNative, Updates, random_is_native, support
from drypoint.lowering.assumptions import assume_at_most, assume_equal
from drypoint.lowering.helpers import conform, expand, narrow, result_type, to
from drypoint.lowering.registry import Lowering
from drypoint.pytrace.refusals import Unsupported

_BETWEEN_PAIRS = ("view_as_real", "view_as_complex")


class Recipe(NamedTuple):
    """The attributes of a `call` node, and the `views` of its written operands and then of its new tensors.

    The offsets of a view's views count from its operand's. A view with no `attrs` needs no node.
    """

    attrs: dict[str, Any] | None
    form: Any
    views: list[View]
    is_view: bool = False


class NumberNeeded(Exception):
    """A lowering needs the value of a number that is known only at run time."""


class _StaleProbe(Exception):
    """A lowering has asked about a size that depends on data, and the answer has given that size another value."""


def attributes(
    call: OperatorCall, results: Sequence[View], body: Graph | None, scalars: str, seeded: bool
) -> dict[str, Any]:
    state = [GENERATOR_STATE] if seeded else []
    return Call(
        target=str(call.op),
        arguments=call.arguments._replace(scalars=scalars, seeded=seeded),
        strides=tuple(seen.strides for seen in (*call.views, *state, *results, *state)),
        results=tuple(seen.type for seen in (*results, *state)),
        body=body,
        no_grad=call.tracer.hides_gradients(),
    ).attrs()


def recipe_for(call: OperatorCall, host: bool = True) -> Recipe | None:
    """Without `host`, None unless the call can be lowered."""
    while True:
        with contextlib.suppress(_StaleProbe):
            return _recipe(call, _probe(call), host)


def _recipe(call: OperatorCall, found: Probe, host: bool) -> Recipe | None:
    symbols = call.tracer.symbols
    seen = [*found.written, *found.fresh]
    for view in found.fresh:
        call.tracer.require_device(view.device)
    if call.study.name in _BETWEEN_PAIRS:
        return _paired_view(call, found)
    if call.study.name == "_conj" and not call.views[0].overlaps_itself:  # a copy, with the view's strides
        return Recipe(attributes(call, call.views, _body(call, found, False, None), "", False), found.form, call.views)
    if call.study.is_view and found.plain and all(x.dtype is call.views[0].dtype for x in found.fresh):
        return _view(call, found)
    before = [call.views[number] for number in call.arguments.written]
    resized = [tuple(map(found.size, old.shape)) != new.shape for old, new in zip(before, found.written)]
    if any(grows and 0 not in old.shape for grows, old in zip(resized, before)):
        raise Unsupported(f"{call.op} resizing a tensor that is not empty", Category.RESIZE)
    kept = {number: old for number, (old, grows) in enumerate(zip(before, resized)) if not grows}
    length = None
    sized_by_data = support(call.study.name).sized_by_data
    if sized_by_data and call.study.reads_data and call.kwargs.get("output_size") is None:
        result, axis = sized_by_data
        length = symbols.bound_later(sizes.hint(seen[result].shape[axis]), 0)
    seeded = support(call.study.own_name).random is not None and random_is_native()
    if body := _body(call, found, seeded, length):
        shapes = [port.value.shape for port in body.outputs]
        if _has_open_order(call) or _rounds_midway(call) or (host and _is_faster_on_torch(call)):
            body = None
    elif not host:
        return None
    else:
        seeded, shapes = call.study.is_random, _guess_shapes(call, found, length)
    views = [kept.get(number) or _result(call, *pair) for number, pair in enumerate(zip(seen, shapes))]
    return Recipe(attributes(call, views, body, found.scalars, seeded), found.form, views)


def _has_open_order(call: OperatorCall) -> bool:
    """Whether to drop a call's lowering, so that compiled code gives the very order that eager does."""
    test = support(call.study.name).order_is_open
    return bool(test and not call.tracer.exports and test(*revive(call.arguments, call.values, lambda size: size)[0]))


def _rounds_midway(call: OperatorCall) -> bool:
    """Whether to drop a call's lowering, which works in float32 and so would be far from what eager gives."""
    halves = {TO_TORCH[dtype] for dtype in support(call.study.name).rounds_midway}
    return any(seen.dtype in halves for seen in call.views) and not call.tracer.exports


def _is_faster_on_torch(call: OperatorCall) -> bool:
    """Whether to drop a call's lowering for speed. It is kept if it runs only once, at load."""
    tracer, test = call.tracer, support(call.study.name).torch_is_faster
    if test is None or tracer.policy.keeps_lowerings:
        return False
    size = tracer.symbols.value
    types = [seen.type._replace(shape=tuple(map(size, seen.shape))) for seen in call.views]
    args, _ = revive(call.arguments, types, size)
    return test(*args) and not (call.values and all(map(tracer.policy.is_fixed_at_load, call.values)))


def _result(call: OperatorCall, seen: View, shape: Shape) -> View:
    if call.study.name.endswith("empty_strided") and seen.overlaps_itself:
        raise Unsupported("a new tensor whose elements share memory", Category.ALIASING)
    if shape != seen.shape and 0 not in seen.shape and not (seen.dense or seen.overlaps_itself):
        if not call.tracer.symbols.is_late(tuple(call.symbols)):  # how its gaps depend on the sizes is not known
            call.tracer.symbols.fix_all(tuple(call.symbols))
    for size in shape:
        assume_at_most(0, size)
    return probes.like(seen, shape)._replace(device=call.tracer.shown_device(seen.device))


def _sizer(call: OperatorCall, change: Callable[[int, int], int]) -> Callable[[Size], int]:
    """Sizes as they would be if each symbol in an operand's shape had the value `change(its number, its value)`."""
    values = dict(call.tracer.symbols.values)
    for number, symbol in enumerate(dict.fromkeys(sizes.symbols(tuple(seen.shape for seen in call.views)))):
        values[symbol.name] = change(number, values[symbol.name])
    return lambda size: sizes.value_at(size, values)


def _without_zeros(call: OperatorCall) -> Callable[[Size], int]:
    """A turn of a loop has no data, so its integers are taken to be 0, which eager may reject as a size."""
    symbols = call.tracer.symbols
    values = symbols.values | {x.name: max(symbols.values[x.name], 2) for x in call.symbols if x.name in symbols.late}
    return lambda size: sizes.value_at(size, values)


def on_blanks(call: OperatorCall, size: Callable[[Size], int], fill: int) -> Probe:
    numbers = set(call.arguments.tagged("number"))
    operands = [
        (float if seen.dtype.is_floating_point else int)(fill)
        if number in numbers
        else probes.blank(seen, size, fill, call.tracer.blank_device or seen.device)
        for number, seen in enumerate(call.views)
    ]
    return probes.probe(call.op, call.arguments, operands, size, call.tracer.blank_device)


def _probe(call: OperatorCall) -> Probe:
    """Where strides would tie, sizes of 0 and 1 tell nothing of other sizes, so larger ones are tried first."""
    tracer, actual = call.tracer, call.tracer.symbols.value
    errors = []
    if not call.study.reads_data:
        small = any(tracer.symbols.values[symbol.name] < 2 for symbol in call.symbols)
        trials = [(_sizer(call, lambda _, n: max(n, 2)), 0)] * small + [(actual, 0), (actual, 1)]
        for size, fill in trials + [(_without_zeros(call), 0)] * (small and tracer.symbols.tracer.turn is not None):
            try:
                return on_blanks(call, size, fill)
            except Unsupported:
                raise
            except Exception as error:
                errors.append(repr(error))
    try:
        return tracer.policy.probe_on_data(call)
    except Exception as error:
        if errors == [repr(error)] * 2 and not (call.symbols or call.arguments.tagged("number")):
            tracer.certain = error  # whatever the data
        raise


def _view(call: OperatorCall, found: Probe) -> Recipe:
    operand, views = call.views[0], found.fresh
    body = _body(call, found, False, None)
    if call.symbols:
        if (places := probes.viewed(body, operand, call.tracer.symbols.settled) if body else None) is None:
            call.tracer.symbols.fix_all(tuple(call.symbols))
        assert body and places is not None
        views = [
            operand._replace(shape=port.value.shape, strides=strides, offset=offset)
            for port, (strides, offset) in zip(body.outputs, places)
        ]
    views = [seen._replace(device=operand.device) for seen in views]
    return Recipe(attributes(call, views, body, "", False) if body else None, found.form, views, True)


def _paired_view(call: OperatorCall, found: Probe) -> Recipe:
    """A view of complex numbers as pairs of floats, or the reverse."""
    (operand,) = call.views
    if not operand.dtype.is_complex:
        assume_equal(operand.shape[-1], 2)
        assume_equal(operand.strides[-1], 1)
        for size, step in zip(operand.shape[:-1], operand.strides):
            assume_equal(0 if size == 1 else step % 2, 0)
    views = [operand.as_pairs() if operand.dtype.is_complex else operand.as_complex()]
    return Recipe(attributes(call, views, _body(call, found, False, None), "", False), found.form, views, True)


def _lowering(call: OperatorCall, found: Probe, seeded: bool) -> Lowering | None:
    if any(seen.dtype.is_complex for seen in (*call.views, *found.fresh)) or call.arguments.tagged("complex"):
        return None if seeded else support(call.study.name).complex
    return support(call.study.own_name).random if seeded else support(call.study.name).lowering


def _body(call: OperatorCall, found: Probe, seeded: bool, length: Any) -> Graph | None:
    """Half floats that a lowering cannot take are widened for it, and its results rounded."""
    lowering = _lowering(call, found, seeded)
    if lowering is None or not (found.plain or call.study.name == "_conj") or found.scalars:
        return None
    halves = any(seen.type.dtype in HALVES for seen in (*call.views, *found.fresh))
    attempts = [False, True][: 1 + (halves and not seeded and support(call.study.name).widens)]
    respelled: dict[Size, Size] = {}
    values = call.tracer.symbols.values
    probed_at = {symbol.name: values[symbol.name] for symbol in call.symbols}
    while attempts:
        widen = attempts.pop(0)
        try:
            with building(Graph(call.study.name.strip("_"))) as body:
                body.outputs += map(Output, _lower(call, found, lowering, seeded, length, widen, respelled, body))
            return None if _has_met_quirk(call, body) else prune(body)
        except SizeMismatch as mismatch:
            if _respell(call, respelled, *mismatch.args):
                attempts.insert(0, widen)
            elif not all(isinstance(size, int) for size in mismatch.args):
                call.tracer.symbols.unify(*mismatch.args)
        except (NotNative, IRError):
            if any(values[name] != value for name, value in probed_at.items()):
                raise _StaleProbe from None
        except TypeError:
            if not call.arguments.tagged("number"):
                raise
            raise NumberNeeded from None
    return None


def _respell(call: OperatorCall, respelled: dict[Size, Size], a: Size, b: Size) -> bool:
    """Have the operands' axes of one size read as the other, or as 1, and hold the recording to that, if it can be.

    That asks only what the operator does. Solving for a symbol, as `unify` does, may fix its remainder or its value.
    """
    symbols = call.tracer.symbols
    if isinstance(a - b, int) or symbols.is_late((a, b)) or call.tracer.exports:
        return False
    if any(getattr(x, "requires_grad", False) for x in call.operands):
        return False
    kept = {size for number in call.arguments.written for size in call.views[number].shape}
    free = [size for seen in call.views for size in seen.shape if size not in {*kept, *respelled, *respelled.values()}]
    for old in reversed(dict.fromkeys(size for size in free if size in (a, b) and not isinstance(size, int))):
        if symbols.value(a) == symbols.value(b):
            respelled[old] = b if old == a else a
        elif symbols.value(old) == 1:
            respelled[old] = 1
        else:
            continue
        assume_equal(old, respelled[old])
        return True
    return False


def _has_met_quirk(call: OperatorCall, body: Graph) -> bool:
    """Whether an earlier run met data here on which the lowering may not give eager's result."""
    quirks = call.tracer.history.quirks
    return bool(quirks) and any(node.attrs.get("message") in quirks for node in body.nodes)


def _lower(
    call: OperatorCall,
    found: Probe,
    lowering: Any,
    seeded: bool,
    length: Any,
    widen: bool,
    respelled: dict[Size, Size],
    body: Graph,
) -> list[Value]:
    def convert(item: Any) -> Any:
        if isinstance(item, torch.dtype) and item not in FROM_TORCH:
            raise NotNative
        if isinstance(item, torch.dtype):
            return DType.f32 if widen and FROM_TORCH[item] in HALVES else FROM_TORCH[item]
        return to(item, DType.f32) if widen and isinstance(item, Value) and item.dtype in HALVES else item

    operands: list[Any] = [body.add_input(f"x{number}", seen.type) for number, seen in enumerate(call.views)]
    if respelled:
        operands = [conform(x, [respelled.get(size, size) for size in x.shape]) for x in operands]
    for number in set(call.arguments.tagged("number")):
        operands[number] = RuntimeNumber(operands[number])
    args, named = revive(call.arguments, operands, lambda size: size)
    if widen:
        args, named = _with_rounded_numbers(call.study.name, args, named)
    kwargs = {
        name: mapped(convert, value) for name, value in named.items() if name not in (*call.study.written, "generator")
    }
    if length is not None:
        kwargs["found"] = length.symbol
    state = []
    if seeded:
        before = body.add_input("state", GENERATOR_STATE.type)
        result, after = lowering(before, *mapped(convert, args), strides=_filled_strides(call, found), **kwargs)
        state = [after]
    else:
        result = lowering(*mapped(convert, args), **kwargs)
    values = [*result.values, *flatten(result.results)] if isinstance(result, Updates) else [*flatten(result)]
    values, seen = [value for value in values if value is not None], [*found.written, *found.fresh]
    if len(values) != len(seen):
        raise NotNative
    if length is not None and length.size != length.symbol:
        values = _with_length(values, length.symbol, length.size)
    return [*_fitted(call, found, values, seen, widen), *state]


def _with_rounded_numbers(name: str, args: list[Any], named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an operator on half floats, with its single numbers rounded where eager rounds them."""
    tensors, places = [x for x in args if isinstance(x, Value)], support(name).rounds
    if not places or not tensors or (half := result_type(*tensors)) not in HALVES:
        return args, named

    def rounded(place: int | str, x: Any) -> Any:
        if place not in places:
            return x
        if type(x) in (int, float):
            return torch.tensor(x, dtype=torch.float64, device="cpu").to(TO_TORCH[half]).item()
        if isinstance(x, RuntimeNumber | sizes.Sym):
            return RuntimeNumber(to(to(x, half), DType.f32))
        return to(x, half) if isinstance(x, Value) and not x.rank else x

    return [rounded(*pair) for pair in enumerate(args)], {key: rounded(key, x) for key, x in named.items()}


def _fitted(call: OperatorCall, found: Probe, values: list[Value], seen: list[View], widened: bool) -> Iterator[Value]:
    for number, (value, view) in enumerate(zip(values, seen)):
        written = number < len(found.written)
        if value.dtype is not view.type.dtype and (written or (widened and view.type.dtype in HALVES)):
            value = to(value, view.type.dtype)
        if written and 0 not in (shape := call.views[call.arguments.written[number]].shape):
            value = expand(value, shape)
        # Where a meta kernel and the CPU's give unlike sizes, the lowering follows the CPU's.
        trusted = call.tracer.blank_device and (value.dtype, value.rank) == (view.type.dtype, len(view.shape))
        if (value.dtype, tuple(map(found.size, value.shape))) != view.type and not trusted:
            raise NotNative
        yield value


def _filled_strides(call: OperatorCall, found: Probe) -> Shape | None:
    """Those of a random operator's result."""
    if call.written:
        return call.views[call.arguments.written[0]].strides
    first = found.fresh[0]
    if 0 in first.shape or layout.same(first.shape, first.strides, layout.dense(first.shape)):
        return None
    return probes.like(first, ops.broadcast(*(seen.shape for seen in call.views))).strides


def _with_length(values: list[Value], symbol: sizes.Sym, size: Size) -> list[Value]:
    """An earlier attempt showed that the length `symbol` is `size`."""
    holds = pw.eq(ops.full(value=symbol - size, shape=(), dtype=DType.i64), 0)
    control.check(holds, error=False, message=control.STEERED)
    return [narrow(x, x.shape.index(symbol), 0, size) if symbol in x.shape else x for x in values]


def _other_sizes(call: OperatorCall) -> Callable[[Size], int]:
    """Larger values of the symbols. If they can, they change every size that varies, a quotient too."""
    varying = [size for seen in call.views for size in seen.shape if not isinstance(size, int)]
    choices = [_sizer(call, lambda number, n, step=step: n + (2 * number + 3) * step) for step in (1, 8, 64, 512)]  # type: ignore[misc]
    now = call.tracer.symbols.value
    return next((other for other in choices if all(other(size) != now(size) for size in varying)), choices[0])


def _in_both_orders(call: OperatorCall) -> Iterator[Probe]:
    """Probes at small values of the symbols, rising and then falling, where the operator takes those.

    Operators of several tensors are left out, since some do not check that their sizes agree.
    """
    if len(call.views) != 1:
        return
    varying = [size for size in call.views[0].shape if not isinstance(size, int)]
    count = len({*sizes.symbols(tuple(varying))})
    for size in (_sizer(call, lambda number, _: 2 + number), _sizer(call, lambda number, _: 1 + count - number)):
        with contextlib.suppress(Exception):
            if count > 1 and min(map(size, varying)) > 1:
                yield on_blanks(call, size, 0)


def _with_other_arguments(call: OperatorCall) -> Iterator[Probe]:
    """A probe at other values of the symbols that only the arguments have, if the operator takes those."""
    values, shaping = dict(call.tracer.symbols.values), {*sizes.symbols(tuple(seen[1:4] for seen in call.views))}
    if given := [symbol for symbol in call.symbols if symbol not in shaping]:
        values |= {symbol.name: values[symbol.name] + step for step, symbol in enumerate(given, 1)}
        with contextlib.suppress(Exception):
            yield on_blanks(call, lambda size: sizes.value_at(size, values), 0)


def _guess_shapes(call: OperatorCall, found: Probe, length: Any) -> list[Shape]:
    """A guess is enough for an operator that is left to torch: each run compares its results with it.

    A size of a result is taken to be a size of the call, or the least of two, if every probe bears that out.
    """
    symbols, seen = call.tracer.symbols, [*found.written, *found.fresh]
    if not (call.symbols or call.study.reads_data):
        return [view.shape for view in seen]
    actual = found if found.size == symbols.value else call.tracer.probe_again(call, on_blanks)
    trials = [actual]
    try:
        trials.append(on_blanks(call, _other_sizes(call), 0))
    except Exception:
        symbols.fix_all(tuple(call.symbols))
    if call.tracer.exports and not call.study.reads_data:  # a program cannot be recorded again after a wrong guess
        trials += [*_in_both_orders(call), *_with_other_arguments(call)]
    known = [*dict.fromkeys(size for view in call.views for size in view.shape), *_sizes_in(call.arguments)]
    known += itertools.starmap(sizes.minimum, [*itertools.combinations(known, 2)])
    guesses = {tuple(trial.size(size) for trial in trials): size for size in reversed(known)}
    bound: dict[Any, Size] = {}

    def guess(now: Any, *others: Any) -> Size:
        if all(other == now for other in others):
            may_be_from_blanks = call.tracer.exports and call.study.reads_data and now in (0, 1)
            return symbols.bound_later(now, 0).size if may_be_from_blanks else now
        if not call.study.reads_data and (now, *others) in guesses:
            return guesses[now, *others]
        if (key := (now, *others)) not in bound:
            is_length = length and symbols.value(length.size) == now and length.size not in bound.values()
            bound[key] = (length if is_length else symbols.bound_later(now, 0)).size
        return bound[key]

    shapes = [[view.shape for view in (*trial.written, *trial.fresh)] for trial in trials]
    if any([*map(len, each)] != [len(view.shape) for view in seen] for each in shapes):
        symbols.fix_all(tuple(call.symbols))
        return [view.shape for view in seen]
    return [tuple(map(guess, *alike)) for alike in zip(*shapes)]


def _sizes_in(item: Any) -> list[Size]:
    return [part for part in flatten(item) if type(part) is sizes.Sym]
