"""The backward pass of a loop: torch's engine runs on one turn, which becomes the body of a loop that counts down."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from drypoint.capture.loops.body import Body
from drypoint.capture.loops.callbacks import are_linear, taking_callbacks
from drypoint.capture.loops.joining import choose, rename_bound_symbols
from drypoint.capture.loops.settling import INDEX, Path, Row
from drypoint.capture.tensors.memory import Storage, TracedTensor, View
from drypoint.capture.tensors.tape import is_free, leaves_under, nodes_under
from drypoint.host import internals
from drypoint.ir import control, edit, ops, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.build import add_loop
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Input, Node, Output, Value, building, cursor, scalar
from drypoint.ir.rewrite import retyped
from drypoint.ir.sizes import Size
from drypoint.lowering.assumptions import is_at_most
from drypoint.lowering.helpers import everywhere, full, to, widened

_MAX_STAGES = 4
_SELDOM = "a tensor that gets a gradient from some turns but not from others"
_NOT_FINITE = "an infinity or a NaN in a loop whose list has items that may get no gradient"
_AGAIN = "Trying to backward through the graph a second time, without retain_graph"


class Step(NamedTuple):
    """The backward pass of one path, as an open graph. `found` has the gradients that it gives, by their keys."""

    graph: Graph
    found: dict[Hashable, Value]


class Differentiable:
    """Gives the results of a loop their gradient history.

    A key names what the loop carries, as in a `Path`; a table, by its list and column; or, by `("read", id)`, a
    tensor from before the loop that the turns read.
    """

    def __init__(self, body: Body, starts: dict[Hashable, TracedTensor], ends: dict[int, Storage]) -> None:
        self._ends = ends  # the memory of the variables after the loop, which in eager is that of the last turn's
        self.t, self.body, self.settler = body.t, body, body.settler
        self._carried = [*starts]
        self._inputs = dict(starts)
        self._leaves = {path: self._find_leaves(path) for path in body.paths}
        self._versions = {key: internals.version(x) for path in body.paths for key, (x, _) in path.turn.aliases.items()}
        self._views: dict[Hashable, View] = {}
        self._outputs: list[Hashable] = []
        self._has_saved = self._is_freed = False
        self._is_split = False  # whether the gradients of its results go back in separate loops, and are then added

    def _find_leaves(self, path: Path) -> dict[Hashable, TracedTensor]:
        leaves = {key: entry.leaf for key, entry in path.entries.items() if entry.leaf is not None}
        reached = {id(x): x for x in leaves_under([x for x in path.tensors.values() if x.requires_grad])}
        for key, (original, entry) in path.turn.aliases.items():
            if entry.leaf is not None and id(entry.leaf) in reached and entry.state.storage not in leaves:
                leaves["read", key], self._inputs["read", key] = entry.leaf, original
        known = {*map(id, leaves.values())}
        if not all(key in known or path.turn.has_made(leaf) for key, leaf in reached.items()):
            self.t.refuse("a gradient history that leaves the turn unseen")
        return leaves

    def attach(self, results: dict[Hashable, TracedTensor]) -> dict[Hashable, TracedTensor]:
        self._outputs = [*results]
        anchor = self.t.proxy(scalar(0, DType.f32)).requires_grad_()  # for a history that begins inside the loop
        self.settler.lessons.anchors.append(anchor)
        with torch.enable_grad():
            tensors = _Loop.apply(self, [*results.values()], anchor, *self._inputs.values())
            self.t.tape.note(tensors, fresh=True)
        return dict(zip(results, tensors))

    def _give_up(self, obstacle: str) -> NoReturn:
        self.settler.lessons.give_up(self.settler.lesson, obstacle)

    def backward(self, grads: Sequence[Any]) -> list[Any]:
        t, lessons = self.t, self.settler.lessons
        if self._is_freed:
            raise RuntimeError(_AGAIN)
        if torch.is_grad_enabled():
            self._give_up("a gradient that is to be differentiated again")
        lessons.open.append(self.settler.lesson)
        self._note_changes()
        sums: dict[Hashable, Any] = {}
        groups = self._groups({key: t.value(x) for key, x in zip(self._outputs, grads) if x is not None})
        self._is_split = len(groups) > 1
        for group in groups:
            for key, value in self._all_turns(group).items():
                grad = t.recorder.tensor(value, self._views.get(key))
                sums[key] = sums[key] + grad if key in sums else grad
        lessons.open.pop()
        self._is_freed = self._has_saved and not internals.keeps_graph()
        return [*map(sums.get, self._inputs)]

    def _groups(self, given: dict[Hashable, Value]) -> list[dict[Hashable, Value]]:
        """After the call, only some results may get gradients. So each that is another tensor gets its own loop."""
        if not self.t.tape.may_be_partial:
            return [given]
        groups: dict[Hashable, dict[Hashable, Value]] = {}
        for key, value in given.items():
            roots = [x.grad_fn for path in self.body.paths for x in self._roots(path, [key], [key]).values()]
            groups.setdefault(frozenset(roots), {})[key] = value
        return [*groups.values()]

    def _note_changes(self) -> None:
        """Autograd must object if it has saved a tensor that a later turn, or later code, has changed."""
        aliases = [entry for path in self.body.paths for _, entry in path.turn.aliases.values()]
        written = {entry.state.storage for entry in aliases if internals.version(entry.tensor)}
        for path in self.body.paths:
            for key, (original, entry) in path.turn.aliases.items():
                if entry.state.storage in written or internals.version(original) != self._versions[key]:
                    internals.bump_versions([entry.tensor])
            internals.bump_versions(
                [path.tensors[at] for at, x in self._ends.items() if x.epoch and at in path.tensors]
            )
            for at, entry in path.entries.items():
                if isinstance(at, int) and entry.state.storage.epoch:
                    internals.bump_versions([other.tensors[at] for other in self.body.paths])

    def _all_turns(self, given: dict[Hashable, Value]) -> dict[Hashable, Value]:
        """Eager passes over what gets no gradient, where zeros could make a NaN. So the last turns may differ."""
        tables: dict[Hashable, Value] = {key: value for key, value in given.items() if key in self.body.tables}
        state = {key: value for key, value in given.items() if key not in tables}
        present, turns, done = {*state}, self.body.turns, 0
        sure: set[Hashable] = set()  # the keys that are known to get a gradient
        assert turns is not None
        for _ in range(2 * _MAX_STAGES):
            seeds = {
                key: Value(self.settler.carried[key].port.type, None, "gradient")
                for key in self._carried
                if key in present
            }
            steps = {path: self._record(path, seeds, tables) for path in self.body.paths}
            if not done and self.t.tape.later is not None:
                self.t.tape.forbidden += [x.value for at, x in self._ends.items() if _is_saved(at, steps)]
            keys = [key for key in self._inputs if any(key in step.found for step in steps.values())]
            reached = {*keys} & {*self._carried}
            if any(not reached <= step.found.keys() for step in steps.values()):
                self._give_up(_SELDOM)
            if reached > present and all(self._is_covered(x, reached - present, present, tables) for x in steps):
                present = reached
                continue
            left = sizes.maximum(turns - done, 0)
            count = left if reached == present else sizes.minimum(left, 1)
            for key in [key for key in keys if not all(key in step.found for step in steps.values())]:
                if key not in sure:
                    self._require_reached([path for path, step in steps.items() if key in step.found], left)
                for step in steps.values():
                    with building(step.graph):
                        dtype, shape = self._inputs[key].state.view.type
                        step.found.setdefault(key, full(shape, 0, dtype))
            sure.update(keys)
            state = self._add_loop(steps, seeds, keys, state, turns - 1 - done, count)
            if reached == present:
                return {key: value for key, value in state.items() if key in keys or key not in self._carried}
            present, done = reached, done + 1
            if not (self.t.exports or self.t.symbols.is_late(turns) or is_at_most(done + 1, turns)):
                return {key: value for key, value in state.items() if key in keys or key not in self._carried}
        self._give_up("gradients that take another way in each turn")

    def _require_reached(self, paths: list[Path], turns: Size) -> None:
        """A weight that only `paths` use has no gradient, and not zeros, unless one of the first `turns` takes one."""
        body = self.body
        if body.owner is not self.t.graph:
            self._give_up(_SELDOM)
        with building(body.owner):
            taken = retyped(body.stacked(body.path_number), (turns,))
            others = functools.reduce(operator.and_, [pw.ne(taken, body.paths.index(path)) for path in paths])
            control.check(~everywhere(others), error=True, message="no turn of a loop has used one of its weights")

    def _roots(self, path: Path, carried: Any, tables: Any) -> dict[Hashable, TracedTensor]:
        def is_seeded(key: Hashable) -> bool:
            return (key.grown, key.column) in tables if isinstance(key, Row) else key in carried

        return {key: x for key, x in path.tensors.items() if is_seeded(key) and x.requires_grad}

    def _is_covered(self, path: Path, absent: set[Hashable], present: set[Hashable], tables: Any) -> bool:
        """Whether the engine comes to the `absent` results in any case, so that zeros for them change nothing."""
        nodes = {*nodes_under(x.grad_fn for x in self._roots(path, present, tables).values())}
        return all(x.grad_fn in nodes for x in self._roots(path, absent, ()).values())

    def _record(self, path: Path, seeds: dict[Hashable, Value], tables: dict[Hashable, Value]) -> Step:
        t, step, leaves = self.t, Step(Graph("backward"), {}), self._leaves[path]
        roots, path.turn.plan = self._roots(path, seeds, tables), None
        with path.turn.recording(step.graph), taking_callbacks(self.settler) as callbacks:
            values = [
                ops.gather(tables[key.grown, key.column], self.body.places[key]) if isinstance(key, Row) else seeds[key]
                for key in roots
            ]
            try:
                wanted = roots and leaves
                grads = internals.run_backward(roots.values(), map(t.proxy, values), leaves.values()) if wanted else ()
            except RuntimeError as error:
                self._give_up(f"a backward pass that raises ({error})")
            for key, grad in zip(leaves, grads):
                if grad is not None:
                    step.found[key] = grad.state.read()
                    self._views.update({key: grad.state.view._replace(offset=0)} if grad.state.view.dense else {})
        t.symbols.local.update(path.turn.names)
        untouched = {key: x for key, x in seeds.items() if key not in path.tensors}  # memory that it leaves alone
        step.found.update(untouched)
        # Where eager passes over a turn that gets no gradient, its backward is run on zeros here.
        is_picked = self._may_miss_rows(path, tables, step)
        if is_picked:
            if any(map(_has_pole, step.graph.nodes)):
                self._give_up("a gradient that may be infinite, for items of a list that may not all be used")
            if _NOT_FINITE in t.history.quirks:
                self._give_up(_NOT_FINITE)
            self.settler.lessons.on_zeros.update(self.settler.lessons.open)
        may_get_zeros = is_picked or not step.found.keys() >= {*self._carried}
        if (self._is_split or may_get_zeros) and not are_linear(callbacks, step.graph, values):
            self._give_up("a custom backward that is not linear in its gradient, which may come in parts or not at all")
        return step

    def _may_miss_rows(self, path: Path, tables: dict[Hashable, Value], step: Step) -> bool:
        """Whether an item of a list may get no gradient. From the last, it reaches all that the turns hand on."""
        keys = self.settler.lessons.keys
        rows = {x.grad_fn for x in self._roots(path, (), tables).values()}
        if all(type(key) is int and key == -1 for key in keys):
            rows -= {x.grad_fn for x in self._roots(path, {*self._carried} & step.found.keys(), ()).values()}
        return bool(keys and rows)

    def _add_loop(
        self,
        steps: dict[Path, Step],
        seeds: dict[Hashable, Value],
        found: list[Hashable],
        state: dict[Hashable, Value],
        last: Size,
        count: Size,
    ) -> dict[Hashable, Value]:
        """Go back through `count` turns from the turn `last`. It gives the gradients so far, which `state` has."""
        keys = [*dict.fromkeys([*state, *seeds, *found])]
        types = {key: self._inputs[key].state.view.type for key in keys}
        ports = {key: seeds.get(key) or Value(types[key], None, "gradient") for key in keys}
        with building(Graph("body")) as graph:
            done = graph.add_input("turn", INDEX)
            graph.inputs += map(Input, ports.values())
            recall = _Recall(self.body, scalar(last, DType.i64) - done, graph)
            new = dict(zip(found, recall.gradients(steps, found)))
            self._has_saved |= recall.has_saved
            ends = [done + 1]
            for key, port in ports.items():
                if key in self._carried:
                    ends.append(new.get(key) or full(port.shape, 0, port.dtype))
                else:
                    ends.append(_sum(port, new[key]) if key in new else port)
            graph.outputs += map(Output, ends)
        graph = edit.copied_open(edit.prune(graph))
        rename_bound_symbols(self.t, graph)
        if any(symbol.name in path.turn.names for symbol in edit.used_symbols(graph) for path in steps):
            self._give_up("indexing by a tensor in a branch, with gradients")
        with building(Graph("test")) as test:
            done, *_ = [test.add_input(port.value.name, port.value.type) for port in graph.inputs]
            test.outputs.append(Output(done < scalar(count, DType.i64)))
        starts = [state.get(key) or full(types[key].shape, 0, types[key].dtype) for key in keys]
        read = edit.captured(graph)
        sums = add_loop([scalar(0, DType.i64), *starts], test, graph)[1:]
        if self.settler.lesson in self.settler.lessons.on_zeros and self.body.owner is self.t.graph:
            self._require_finite(read, sums)
        return state | dict(zip(keys, sums))

    def _require_finite(self, read: Iterable[Value], sums: Sequence[Value]) -> None:
        """Zeros times infinity give NaN. A backward pass after the call cannot be left, so its inputs are checked."""
        graph = cursor.graph
        if self.t.tape.later is not None:
            graph = self.t.graph
            own = {*(port.value for port in graph.inputs), *(x for node in graph.nodes for x in node.outputs)}
            sums = [x for x in read if x in own]
        with building(graph):
            for value in sums:
                if value.dtype.real.kind in "fh":
                    numbers = widened(value) if value.dtype is value.dtype.real else ops.pairs(value)
                    control.check(
                        everywhere(pw.absolute(numbers) < math.inf), error=self.t.exports, message=_NOT_FINITE
                    )


def _has_pole(node: Node) -> bool:
    """Whether it may give an infinity or a NaN for finite operands, as the derivative of a root does at 0."""
    if (call := Call.of(node)) is None or not call.is_aten:
        return False
    name = call.target.split(".")[1].removesuffix("_")
    if name in ("div", "pow"):
        second = call.arguments.positional[1]
        return len(node.inputs) > 1 or (name == "pow" and not (type(second) in (int, float) and second >= 0))
    return name in ("reciprocal", "sqrt", "rsqrt", "log")


def _is_saved(at: int, steps: dict[Path, Step]) -> bool:
    """Whether the backward pass of every path reads what that path leaves in the variable `at`, or a view of it."""

    def base(value: Value) -> Value:
        return base(value.node.inputs[0]) if value.node and value.node.inputs and is_free(value.node) else value

    return all(
        at in path.values and base(path.values[at]) in {base(x) for node in step.graph.nodes for x in node.inputs}
        for path, step in steps.items()
    )


def _symbols_in(node: Node) -> list[sizes.Symbol]:
    return sorted(edit.used_symbols(Graph("", nodes=[node])), key=repr)


def _sum(a: Value, b: Value) -> Value:
    return to(widened(a) + widened(b), a.dtype)


class _Recall:
    """Gives the values that a turn had going forward, in the body of the backward loop.

    What costs nothing is worked out again, and so is what only a branch has. The forward loop keeps the rest.
    """

    def __init__(self, body: Body, position: Value, graph: Graph) -> None:
        self.body, self.graph, self.has_saved = body, graph, False
        inputs, count = [port.value for port in body.graph.inputs], len(body.node.outputs)
        self._position, self._nodes = position, {*body.graph.nodes}
        self._known = {body.position: position, **dict(zip(inputs[count:], body.node.inputs[count:]))}
        self._carried, self._changing = {*inputs[1:count]}, {*inputs[:count]}
        self._bindings: dict[sizes.Symbol, Node] = {}
        for node in body.graph.nodes:
            own = [x for x in _symbols_in(node) if x in self._bindings]
            used = [*node.inputs, *(self._bindings[symbol].inputs[0] for symbol in own)]
            for values in (self._carried, self._changing):
                if not values.isdisjoint(used):
                    values.update(node.outputs)
            if node.op is control.bind:
                self._bindings[edit.bound_symbols([node])[0]] = node
        self._bound: set[sizes.Symbol] = set()

    def gradients(self, steps: dict[Path, Step], keys: list[Hashable], depth: int = 0) -> list[Value]:
        first, *others = steps
        if all(self._computes(path) == self._computes(first) for path in others):
            step, new = steps[first], dict[Value, Value]()
            step.graph.outputs = [Output(step.found[key]) for key in keys]
            self._copy(first, edit.prune(step.graph).nodes, new)
            return [self._fetch(first, step.found[key], new) for key in keys]
        sides = [
            {x: step for x, step in steps.items() if x.turn.forks[depth].answer == answer} for answer in (True, False)
        ]
        if not all(sides):
            return self.gradients(steps, keys, depth + 1)
        predicate = self._fetch(first, first.turn.forks[depth].marker.inputs[0], {})
        arms, results = [Graph("then"), Graph("otherwise")], []
        for arm, side in zip(arms, sides):
            with building(arm):
                results.append(self.gradients(side, keys, depth + 1))
        return choose(self.body.t, predicate, arms, results)

    def _computes(self, path: Path) -> dict[Hashable, Value]:
        shared = self.body.ways[path].shared
        return {
            key: shared.get(path.values[key], path.values[key]) for key, x in path.tensors.items() if x.requires_grad
        }

    def _copy(self, path: Path, nodes: Sequence[Node], new: dict[Value, Value]) -> None:
        for node in nodes:
            for value in node.inputs:
                new[value] = self._fetch(path, value, new)
            for symbol in _symbols_in(node):
                self._bind(symbol)
            edit.copy_nodes([node], new)

    def _bind(self, symbol: sizes.Symbol) -> None:
        if symbol in self._bindings and symbol not in self._bound:
            self._bound.add(symbol)
            node = self._bindings[symbol]
            with building(self.graph):
                control.bind(self._shared(node.inputs[0]), **node.attrs)

    def _fetch(self, path: Path, value: Value, new: dict[Value, Value]) -> Value:
        if value in new:
            return new[value]
        way = self.body.ways[path]
        shared = way.shared.get(value, value)
        if shared.node in self._nodes or shared in self._changing or shared in self._known:
            self.has_saved = True
            with building(self.graph):
                return self._shared(shared)
        if value.node is None or (value.node.inputs and value.node not in way.nodes):
            return value  # from before the loop, or of the backward pass
        if not all(map(self._is_shared, way.nodes)):
            self.body.settler.lessons.give_up(
                self.body.settler.lesson, "indexing by a tensor in a branch, with gradients"
            )
        self._copy(path, [value.node], new)
        return new[value]

    def _is_shared(self, binding: Node) -> bool:
        """Whether the node binds no symbol that only a branch has."""
        return binding.op is not control.bind or edit.bound_symbols([binding])[0] in self._bindings

    def _shared(self, value: Value) -> Value:
        """A value of the forward body itself."""
        if value not in self._known:
            if (node := value.node) and self._is_cheap(node):
                self._known.update({x: self._shared(x) for x in node.inputs})
                for symbol in _symbols_in(node):
                    self._bind(symbol)
                edit.copy_nodes([node], self._known)
            else:
                self._known[value] = ops.gather(self.body.stacked(value), self._position)
        return self._known[value]

    def _is_cheap(self, node: Node) -> bool:
        result = node.outputs[0]
        if result not in self._changing:
            return True
        if result not in self._carried:
            return is_free(node) or (node.op is not control.call and not result.rank and not edit.subgraphs(node))
        whole = sizes.product(node.inputs[0].shape) if node.inputs else 0
        return is_free(node) and sizes.at_most(whole, sum(sizes.product(x.shape) for x in node.outputs))


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Differentiable, results: list[TracedTensor], *inputs: torch.Tensor) -> Any:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, None, *ctx.loop.backward(grads)
