"""Record `cond`, `while_loop`, `map` and torch's `scan` as subgraphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.capture.control_functions import as_sequence, as_tuple, cond, map, while_loop
from drypoint.capture.loops import explicit
from drypoint.capture.loops.sharing import may_share
from drypoint.capture.structures import taken_apart
from drypoint.capture.subgraphs import Subgraph, add_choice, region, value_of
from drypoint.capture.tensors.memory import GENERATOR_STATE, Storage, TensorState
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.calls import has_custom_calls
from drypoint.ir import edit, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir import strides as layout
from drypoint.ir.build import add_loop
from drypoint.ir.conditions import Condition
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, TensorType, Value, building, scalar
from drypoint.ir.trees import Tree
from drypoint.lowering.helpers import full
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.tracer import NAMED, rule

_IN_PYTHON = "`cond` and `while_loop` are recorded as Python's `if` and `while`"  # a note
_MAX_COMPARISONS = 6
_NUMBERS = {int: DType.i64, float: DType.f64}


def _leaf_of(t: TorchTracer, value: Value, like: Any) -> Any:
    return t.proxy(value) if isinstance(like, torch.Tensor) else t.numbers.of_value(value)


def _truth(t: TorchTracer, pred: Any) -> Value:
    if not isinstance(pred, torch.Tensor):
        return scalar(t.truth(pred), DType.bool)
    return t.value(t.operate(lambda x: (x if x.dtype is torch.bool else x != 0).reshape(()), pred))


def _unwatched(handler: Callable[..., Any]) -> Callable[..., Any]:
    return lambda t, _, /, *args, **kwargs: t.unwatched(handler, t, *args, **kwargs)


def _can_check(t: TorchTracer) -> bool:
    """Whether the program's Python can branch here, at the cost of a check."""
    return not t.exports and t.scope_graph is t.graph


def _states(t: TorchTracer, leaves: Sequence[Any]) -> list[TensorState]:
    return [t.lifted(x).state for x in leaves if isinstance(x, torch.Tensor)]


def _is_row_major(state: TensorState) -> bool:
    return layout.same(state.view.shape, state.view.strides, layout.dense(state.view.shape))


def _may_be_row_major(t: TorchTracer, leaves: Sequence[Any]) -> bool:
    """Whether a node may take or give the tensors among `leaves`, which makes them so. An export has no other way."""
    return t.exports or all(_is_row_major(x) for x in _states(t, leaves))


def _require_row_major(t: TorchTracer, leaves: Sequence[Any]) -> None:
    """Where Python cannot take the place of a node inside another, it must take that of the outer one too."""
    if not _may_be_row_major(t, leaves):
        t.policy.start_again_knowing(_IN_PYTHON)


def _are_fresh(t: TorchTracer, graph: Graph, leaves: Sequence[Any]) -> bool:
    """Whether the tensors among `leaves` are as a node gives its results: row-major, and each in new memory."""
    states, given = _states(t, leaves), {port.value for port in graph.inputs}
    return len({x.storage.origin for x in states}) == len(states) and all(
        x.storage.origin.graph is graph and x.storage.origin.value not in given and _is_row_major(x) for x in states
    )


def _note_sharing(t: TorchTracer, results: Sequence[Any], graph: Graph, leaves: Sequence[Any]) -> None:
    """In eager, `results` may be the `leaves` that `graph` gives, and share memory as those do."""
    holders: dict[Storage, Storage] = {}
    for pair in zip(results, leaves):
        if len(states := _states(t, pair)) == 2:
            result, origin = states[0].storage, states[1].storage.origin
            may_share(result, holders.setdefault(origin, result) if origin.graph is graph else origin)


@rule(cond, torch.cond)
@_unwatched
def _cond(t: TorchTracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    given = as_sequence(t.open(operands) if kinds.container_base(operands) else operands, "operands")
    if isinstance(pred, torch.Tensor) and _IN_PYTHON not in t.notes:
        predicate = _truth(t, pred)
        arms = []
        for name, function in (("then", true_fn), ("otherwise", false_fn)):
            with t.knowing_apart():
                arms.append(region(t, name, lambda _, function=function: t.call(function, *given)))  # type: ignore[misc]
        is_tracked = torch.is_grad_enabled() and any(arm.tracked for arm in arms)
        if not is_tracked and (all(_are_fresh(t, arm.graph, arm.leaves) for arm in arms) or not _can_check(t)):
            _require_row_major(t, [leaf for arm in arms for leaf in arm.leaves])
            t.locate()
            return _join(t, predicate, *arms)
    return t.watched(lambda: t.call(true_fn if t.truth(pred) else false_fn, *given))


def _join(t: TorchTracer, predicate: Value, yes: Subgraph, no: Subgraph) -> Any:
    if yes.tree != no.tree:
        raise Unsupported(f"a cond whose branches give different structures, {yes.tree} and {no.tree},")
    arms, varying, pairs = (yes, no), [], []
    for at, pair in enumerate(zip(yes.leaves, no.leaves)):
        if yes.values[at] is None and no.values[at] is None and (pair[0] is pair[1] or kinds.same(*pair)):
            continue
        varying.append(at)
        values = []
        for arm, leaf in zip(arms, pair):
            if isinstance(leaf, torch.Tensor) != isinstance(pair[0], torch.Tensor) or not (
                arm.values[at] or type(leaf) in _NUMBERS
            ):
                raise Unsupported(f"a cond whose branches give different values, one a {t.class_of(leaf).__name__},")
            with building(arm.graph):
                values.append(arm.values[at] or scalar(leaf, _NUMBERS[type(leaf)]))
        one, two = values
        if (one.dtype, one.rank) != (two.dtype, two.rank):
            raise Unsupported(f"a cond whose branches give {one.type} and {two.type}")
        pairs.append(values)

    def taken() -> bool | None:
        return None if t.exports or t.turn else t.really(bool, t.policy.evaluate(predicate))

    results = add_choice(t, predicate, arms, pairs, taken)
    leaves = list(yes.leaves)
    for at, value in zip(varying, results):
        leaves[at] = _leaf_of(t, value, leaves[at])
    for arm in arms:
        _note_sharing(t, leaves, arm.graph, arm.leaves)
    return yes.tree.unflatten(leaves)


def _add_loop(t: TorchTracer, start: Sequence[Value], test: Graph, body: Subgraph) -> Sequence[Value]:
    """The generator's state is carried along with the rest."""
    if any(storage.base != GENERATOR_STATE or storage.outside is None for storage in body.changed):
        raise Unsupported("changing, in a loop, a tensor from outside it")
    body.graph.outputs += [Output(new) for _, new in body.changed.values()]
    t.locate()
    results = add_loop(start, edit.prune(test), edit.prune(body.graph), [old for old, _ in body.changed.values()])
    for storage, value in zip(body.changed, results[len(start) :]):
        t.recorder.overwrite(storage, value)
    return results[: len(start)]


def _on_copies(t: TorchTracer, function: Any, tree: Tree, leaves: list[Any], *args: Any) -> Any:
    """In eager, `leaves` share memory with tensors from outside the loop."""
    result = t.call(function, *t.unwatched(tree.unflatten, leaves), *args)
    if any(isinstance(x, torch.Tensor) and x.state.storage.epoch for x in leaves):  # type: ignore[attr-defined]
        raise Unsupported("changing in place what a loop carries")
    return result


def _as_one_predicate(t: TorchTracer, test: Callable[[], Any], answers: tuple[bool, ...]) -> Value:
    """Python makes a bool of `i < n` at once, so `test` runs for each answer. `answers` are those settled so far."""
    asked: list[Value] = []

    def suppose(condition: Value) -> bool:
        asked.append(condition)
        if len(asked) > _MAX_COMPARISONS:
            raise Unsupported("a loop's test with so many branches")
        return answers[len(asked) - 1] if len(asked) <= len(answers) else True

    nodes = t.scope_graph.nodes
    mark, outer, t.numbers.supposing = len(nodes), t.numbers.supposing, suppose
    try:
        result = _truth(t, test())
    finally:
        t.numbers.supposing = outer
    if asked and any(node.ordered for node in nodes[mark:]):
        raise Unsupported("a loop's test that both branches in Python and may raise")
    for at in reversed(range(len(answers), len(asked))):
        other = _as_one_predicate(t, test, (*answers, *[True] * (at - len(answers)), False))
        result = pw.where(asked[at], result, other)
    return result


@rule(while_loop, torch.while_loop)
@_unwatched
def _while_loop(t: TorchTracer, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    carried = as_sequence(t.open(carried_inputs) if kinds.container_base(carried_inputs) else carried_inputs, "carried")
    if _IN_PYTHON in t.notes:
        return explicit.repeat(t, cond_fn, body_fn, carried, as_tuple)
    leaves, tree = taken_apart(t, carried)
    if not all(isinstance(x, torch.Tensor) or t.class_of(x) in _NUMBERS for x in leaves):
        raise Unsupported("a loop that carries something other than tensors, ints and floats")
    start = [value_of(t, leaf) or scalar(leaf, _NUMBERS[type(leaf)]) for leaf in leaves]

    entries: dict[Graph, list[Any]] = {}

    def given(graph: Graph) -> list[Any]:
        ports = [graph.add_input(f"carried{at}", value.type) for at, value in enumerate(start)]
        entries[graph] = [_leaf_of(t, port, leaf) for port, leaf in zip(ports, leaves)]
        return entries[graph]

    def holds(graph: Graph) -> None:
        inputs = t.unwatched(given, graph)
        test = functools.partial(t.watched, _on_copies, t, cond_fn, tree, inputs)
        graph.outputs.append(Output(t.unwatched(_as_one_predicate, t, test, ())))

    body = region(t, "body", lambda graph: as_tuple(_on_copies(t, body_fn, tree, t.unwatched(given, graph))))
    if torch.is_grad_enabled() and (body.tracked or any(getattr(t.lifted(x), "requires_grad", 0) for x in leaves)):
        return explicit.repeat(t, cond_fn, body_fn, carried, as_tuple)
    test = region(t, "test", holds)
    if body.tree != tree or test.changed:
        raise Unsupported(f"a loop whose test changes a tensor, or whose body turns {tree} into {body.tree},")
    changing = [at for at, leaf in enumerate(body.leaves) if leaf is not entries[body.graph][at]]
    made = [body.leaves[at] for at in changing]
    if _can_check(t):
        keeps_kinds = all(t.class_of(new) is t.class_of(old) for new, old in zip(body.leaves, entries[body.graph]))
        is_plain = all(_is_row_major(x) for x in _states(t, leaves)) and _are_fresh(t, body.graph, made)
        if not (keeps_kinds and is_plain) or has_custom_calls(test.graph.nodes):
            return explicit.repeat(t, cond_fn, body_fn, carried, as_tuple)
        if not t.watched(lambda: t.truth(t.call(cond_fn, *carried))):  # with no turn, eager gives the very tensors
            return carried
    _require_row_major(t, [*leaves, *made])
    for old, new, leaf in zip(start, body.values, body.leaves):
        with building(body.graph):
            new = new or scalar(leaf, _NUMBERS.get(type(leaf), DType.bool))
        for both in zip(old.shape, new.shape):
            if both[0] != both[1] and t.symbols.value(both[0]) == t.symbols.value(both[1]):
                t.symbols.unify(*both)
        if old.type != new.type:
            raise Unsupported(f"a loop whose body turns {old.type} into {new.type}")
        body.graph.outputs.append(Output(new))
    results = _add_loop(t, start, test.graph, body)
    ends = {at: _leaf_of(t, results[at], leaves[at]) for at in changing}
    if not _can_check(t):
        _note_sharing(t, [*ends.values()], body.graph, made)
        swaps = any(x.storage.value in {port.value for port in body.graph.inputs} for x in _states(t, made))
        for at, end in ends.items():  # it is what it started as after no turn, or any of those if turns swap them
            _note_sharing(t, [end] * len(leaves), body.graph, leaves if swaps else [leaves[at]])
    return tree.unflatten([ends.get(at, leaf) for at, leaf in enumerate(leaves)])


@rule(map)
@_unwatched
def _map(t: TorchTracer, f: Any, xs: Any, *args: Any) -> Any:
    leaves, tree = taken_apart(t, (xs,))
    if not leaves or not all(isinstance(x, torch.Tensor) and t.lifted(x).dim() for x in leaves):
        raise TypeError("map needs tensors that have a first axis")
    tables, counter = [t.value(x) for x in leaves], TensorType(DType.i64, ())
    length = tables[0].shape[0]
    for table in tables:
        t.symbols.decide(Condition("==", table.shape[0] - length), True)
    t.symbols.decide(Condition(">=", length - 1), True)

    def one_row(graph: Graph) -> Any:
        position = t.unwatched(graph.add_input, "position", counter)
        rows = t.unwatched(lambda: [t.proxy(ops.gather(table, position)) for table in tables])
        return _on_copies(t, f, tree, rows, *args)

    body = region(t, "body", one_row)
    is_tracked = torch.is_grad_enabled() and (body.tracked or any(t.lifted(x).requires_grad for x in leaves))
    if is_tracked or not _may_be_row_major(t, [*leaves, *body.leaves]):
        return _scanned(t, lambda given, _, row: (None, t.call(given[0], *row, *given[1:])), (f, *args), None, (xs,))[1]
    if not all(isinstance(leaf, torch.Tensor) for leaf in body.leaves):
        raise TypeError("the function given to map must give only tensors")
    rows: Any = body.values
    if not {*edit.bound_symbols(body.graph.nodes)}.isdisjoint(sizes.symbols(tuple(row.shape for row in rows))):
        raise Unsupported("a map whose results have sizes that depend on data")
    start = [scalar(0, DType.i64), *(full((length, *row.shape), 0, row.dtype) for row in rows)]
    with building(body.graph) as graph:
        position = graph.inputs[0].value
        stacks = [graph.add_input(f"stack{at}", stack.type) for at, stack in enumerate(start[1:])]
        filled = [ops.scatter(stack, row, position, combine=None) for stack, row in zip(stacks, rows)]
        graph.outputs += [Output(value) for value in (position + 1, *filled)]
    with building(Graph("test")) as test:
        position, *_ = [test.add_input(port.value.name, port.value.type) for port in body.graph.inputs]
        test.outputs.append(Output(position < scalar(length, DType.i64)))
    return body.tree.unflatten([t.proxy(value) for value in _add_loop(t, start, test, body)[1:]])


def _scanned(
    t: TorchTracer,
    function: Callable[..., Any],
    given: Any,
    carry: Any,
    xs: Any,
    before: Callable[[Any], Any] = lambda table: table,
    after: Callable[[Any], Any] = lambda stack: stack,
) -> tuple[Any, Any]:
    """`carry, result = function(given, carry, row)` for each row of `xs`. Gives the last carry, and the stacks."""
    tables, tree = taken_apart(t, xs)
    forms: list[Tree] = []

    def step(given: Any, carry: Any, row: tuple[Any, ...]) -> Any:
        carry, result = function(given, carry, t.unwatched(tree.unflatten, row))
        leaves, form = taken_apart(t, result)
        forms.append(form)
        return carry, tuple(leaves)

    carry, stacks = explicit.scan(t, step, given, carry, [t.operate(before, table) for table in tables])
    if any(form != forms[0] for form in forms):
        raise Unsupported("a map or a scan whose results change their structure")
    return carry, forms[0].unflatten([t.operate(after, stack) for stack in stacks])


@_unwatched
def _scan(t: TorchTracer, combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    tables, starts = taken_apart(t, xs)[0], taken_apart(t, init)[0]
    if not tables:
        return init, []
    if not (starts and type(dim) is int and all(isinstance(x, torch.Tensor) for x in (*tables, *starts))):
        raise Unsupported("a scan over something other than tensors")
    axis = dim + t.lifted(tables[0]).dim() if dim < 0 else dim
    lengths = [t.value(table).shape[axis] for table in tables]
    for length in lengths:
        t.symbols.decide(Condition("==", length - lengths[0]), True)
    t.symbols.decide(Condition(">=", lengths[0] - 1), True)

    def before(table: torch.Tensor) -> torch.Tensor:
        return table.movedim(axis, 0).flip(0) if reverse else table.movedim(axis, 0)

    def after(stack: torch.Tensor) -> torch.Tensor:
        stack = stack.flip(0) if reverse else stack
        return stack.movedim(0, axis) if axis < stack.dim() else stack

    return _scanned(t, t.call, combine_fn, init, xs, before, after)


NAMED[internals.HIGHER_ORDER["scan"]] = _scan
