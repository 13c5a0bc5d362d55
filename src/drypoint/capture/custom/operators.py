"""Record calls of operators that are not torch's own, and the opaque objects that they take.

The body of such an operator is a black box. Its fake kernel says what it gives. Only where that leaves something open,
or where the program looks at a result, does a recording run the body, and the call's journal then keeps what it gave.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.custom.flush import Effects
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.symbols import Late
from drypoint.capture.tensors import probes
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import TracedTensor, View, view_of
from drypoint.capture.tensors.recipes import attributes
from drypoint.capture.tensors.subclasses import Subclasses
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.host import internals, journal, opaque
from drypoint.host.calls import (
    AUTOCASTS,
    BELOW_AUTOGRAD,
    GRAD,
    INFERENCE,
    MEASURED,
    NUMBERS,
    has_custom_calls,
    parts_of,
    revive,
    shown_name,
)
from drypoint.host.interpreter import ancestors, run_node
from drypoint.host.nested import flatten, mapped
from drypoint.host.prepared import PreparedCall
from drypoint.ir import control, sizes
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, TensorType, Value, add_node, building, cursor
from drypoint.pytrace import kinds
from drypoint.pytrace.contents import declared_slots
from drypoint.pytrace.refusals import Unsupported, category_of
from drypoint.pytrace.sources import MISSING, Source

_CPU = torch.device("cpu")
_OBJECT = View(torch.int64, (), (), 0, _CPU)
_DRAWS = "custom operators share the generator with the graph"


def _equal(value: Any, known: Any) -> bool:
    return bool(value == known)


class _FakeContext:
    """What `torch.library.get_ctx()` gives a fake kernel."""

    def __init__(self, tracer: TensorTracer) -> None:
        self._tracer = tracer
        self.sizes: list[Late] = []

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> Any:
        guess = sizes.hint(sizes.maximum(min, 2 if max is None else sizes.minimum(max, 2)))
        self.sizes.append(self._tracer.symbols.bound_later(guess, min, max))
        return self._tracer.numbers.of_size(self.sizes[-1].size)

    create_unbacked_symint = new_dynamic_size


class Operators:
    """The custom operators and the opaque objects of one recording."""

    def __init__(self, tracer: TensorTracer, subclasses: Subclasses) -> None:
        self.tracer, self.journal = tracer, journal.current()
        self.references: set[int] = set()  # the ids of those that the program has met
        self.made: dict[int, tuple[Any, Value]] = {}  # by id: what a fake kernel gave for an object, and its value
        self.effects = Effects(tracer, subclasses, self.made, self.journal is not None)
        self.autocast: torch.dtype | None = None  # as the program has it: inside the dispatcher it cannot be told
        self.below_autograd = False  # whether the program is inside an operator's kernel for autograd
        self.floats: dict[float, Any] = {}  # stand-ins, by the numbers that pass through the dispatcher for them
        self.asked: Any = None  # the operator whose `numbers` are to be left here, and not given to the dispatcher
        self.numbers: list[Any] = []
        self._kinds: dict[int, str] = {}  # by the id of a class
        self._inputs: dict[int, Value] = {}
        self._value_sources: set[int] = set()
        self.recorded = False  # whether the call has met a custom operator so far
        self._unseeded = self._draws = False
        self._done: set[Node] = set()
        journal.restart()

    # Opaque objects

    def meet(self, value: Any, source: Source) -> None:
        t = self.tracer
        if (kind := self._kinds.get(id(type(value)))) is None:
            kind = self._kinds[id(type(value))] = t.unwatched(opaque.kind_of, type(value))
        if kind == opaque.REFERENCE:
            self.references.add(id(value))
        elif kind == opaque.VALUE:
            self._value_sources.add(id(source))
            t.guard("{2}({0}, {1})", source, t.really(copy.deepcopy, value), _equal, label="{0} == {1}")

    def is_part_of_value(self, source: Any) -> bool:
        """Whether `source` leads into a value object, so that the recording is specialised on what it gives."""
        while self._value_sources and type(source) is Source and source.operands:
            if id(source) in self._value_sources:
                return True
            source = source.operands[0]
        return False

    def refuse_access(self, owner: Any, doing: str, name: str) -> None:
        ours = type(owner) is torch.Generator  # torch registers it as opaque, but its methods have rules
        if id(owner) in self.references and name != "__class__" and not ours:
            self.tracer.refuse(
                f"{doing} the attribute {name} of the opaque reference object {type(owner).__name__}",
                Category.OPAQUE_REFERENCE,
            )

    def operand(self, call: OperatorCall, value: Any) -> Any:
        t, kind = self.tracer, opaque.kind_of(type(value))
        if not kind:
            return None
        if kind == opaque.REFERENCE:
            return call.add_operand("object", value, self.reference(value), _OBJECT)
        settled = self.settled(value)
        try:
            if not self.journal:
                return "value", t.really(opaque.text_of, settled)
            if hasattr(settled, "__fx_repr__"):
                t.really(opaque.source_of, settled)
        except TypeError as error:
            t.interruption = error
            t.refuse(str(error))
        real = t.really(opaque.handle, settled)
        return call.add_operand("object", value, t.inputs.add_object(real, Source("{0}", real), "value"), _OBJECT)

    def reference(self, value: Any) -> Value:
        t = self.tracer
        if id(value) in self.made:
            return self.made[id(value)][1]
        if id(value) not in self._inputs:
            if (source := t.known.get(id(value))) is None:
                raise Unsupported(
                    f"making the opaque reference object {type(value).__name__} in the call", Category.OPAQUE_REFERENCE
                )
            holder = Source("{1}({0})", source, opaque.handle, label="{0}")
            self._inputs[id(value)] = t.inputs.add_object(t.really(opaque.handle, value), holder, str(source))
        return self._inputs[id(value)]

    def settled(self, value: Any) -> Any:
        """A copy of a value object as it is by now, with no stand-in in it."""
        t, cls = self.tracer, type(value)
        if cls in kinds.UNKNOWNS:
            return t.fixed(value)
        if kinds.is_constant(value) or kinds.is_pinned(value):
            return value
        if issubclass(cls, torch.Tensor) or id(value) in self.references:
            raise Unsupported("a value object that holds a tensor or a reference object")
        if kinds.container_base(value):
            return t.mapped(value, self.settled, copy=True)
        if kinds.native_base(cls) is not object or (id(value) in t.known and not t.effects and opaque.kind_of(cls)):
            return t.really(copy.deepcopy, value)
        made = object.__new__(cls)
        if cls.__dictoffset__:
            vars(made).update(self.settled(t.namespace(value)))
        for slot in declared_slots(cls):
            if (part := t.slot(value, slot, slot.__name__)) is not MISSING:
                slot.__set__(made, self.settled(part))
        return made

    # Calls

    def drawing(self) -> None:
        """The graph is about to draw random numbers. An operator may do so too, and must then take its turn."""
        if self._unseeded:
            self.tracer.policy.start_again_knowing(_DRAWS)
        self._draws = True

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        t = self.tracer
        asked, self.asked = self.asked is op, None
        if self.floats:
            args = [self.floats.get(x, x) if type(x) is float else x for x in args]
            kwargs = {name: self.floats.get(x, x) if type(x) is float else x for name, x in kwargs.items()}
            self.floats = {}
        if kernel := internals.composite_kernel(op):
            return t.recorder.listen(kernel, args, kwargs)
        if not self.autocast and (result := t.recorder.lowered(op, args, kwargs)) is not NotImplemented:
            return result
        call = OperatorCall(t, op, args, kwargs)
        if call.study.is_view or call.study.reshapes or call.generator:
            raise Unsupported(f"the custom operator {shown_name(str(op))}, which gives a view or takes a generator,")
        call.require_no_overlap()
        references = [x for x in call.operands if id(x) in self.references]
        if irreversible := bool(call.written or references or not internals.schema(op).returns):
            t.differs_from_autograd = f"the call runs {shown_name(str(op))}, which cannot be repeated"
        self.recorded, state, reach = True, [], None
        # A backward pass that runs after the call finds its effects made, and has torch's own generator.
        if cursor.graph is t.graph or t.recorder.borrowed is not None:
            reach = self.effects.precede(call, references, irreversible)
            state = [t.inputs.generator(None)] if self._draws or _DRAWS in t.notes else []
            self._unseeded |= not state
        result, parts = self._add_node(call, state)
        if reach:
            self.effects.follow(call, reach, parts)
        if asked:
            self.numbers = [part for part in parts if node_of(part)]
            parts = [node.kind(0) if (node := node_of(part)) else part for part in parts]
        return _refilled(result, call.written, iter(parts))

    def _add_node(self, call: OperatorCall, state: list[TracedTensor]) -> tuple[Any, list[Any]]:
        """Gives a result of the right form, and what to put in place of its parts."""
        t, inputs = self.tracer, [*call.values, *(x.state.read() for x in state)]
        words = [word for word, dtype in AUTOCASTS.items() if dtype is self.autocast] + self._modes()

        def attrs(results: Sequence[View | None]) -> dict[str, Any]:
            views = [x.state.view for x in call.written] + [seen or _OBJECT for seen in results]
            found = attributes(call, views, None, " ".join(words), bool(state))
            objects = {number for number, seen in enumerate(results, len(call.written)) if seen is None}
            types = enumerate(found["results"])
            return found | {"results": tuple(TensorType(DType.obj, ()) if n in objects else x for n, x in types)}

        fake, checks = None if self.autocast and self.journal else self._fake(call.op), list[Node]()
        if fake:
            result, late, checks = self._declared(call, fake)
            views = [*map(self._view, parts_of(result, call.written))]
            late = [size for size in late if {*sizes.symbols(size.size)} & {*sizes.symbols(tuple(views))}]
            words += [MEASURED] * any(size.size != size.symbol for size in late)
        else:
            result, views = self._measured(call, attrs([]), inputs)
            late, words = [], [*words, *[MEASURED] * bool(self.journal)]
        node = add_node(control.call, inputs, attrs(views))
        if any(not any(size.size in seen.shape for seen in views if seen) for size in late):
            raise Unsupported(
                f"{shown_name(str(call.op))}, none of whose results has a size that its fake kernel makes,",
                Category.FAKE_KERNEL,
            )
        if self.journal and (late or not fake):
            for size in late:
                del t.symbols.values[next(sizes.symbols(size.symbol)).name]
            self._run_through(node, guessed=late)
        bound = {*sizes.symbols(tuple(size.symbol for size in late))}
        if any(bound.intersection(sizes.symbols(tuple(check.attrs.values()))) for check in checks):
            cursor.graph.nodes += checks
        for tensor, value in (*zip(call.written, node.outputs), *zip(state, node.outputs[-1:])):
            t.recorder.write(tensor, value)
        values = node.outputs[len(call.written) :]
        return result, [*map(self._result, parts_of(result, call.written), views, values)]

    def _modes(self) -> list[str]:
        """The words for those that the body is to run in."""
        t = self.tracer
        entered = {BELOW_AUTOGRAD: self.below_autograd, INFERENCE: t.inference and not t.exports}
        entered[GRAD] = torch.is_grad_enabled() and not (t.differentiable or t.exports)
        return [word for word, holds in entered.items() if holds]

    def _fake(self, op: Any) -> Any:
        fake = internals.fake_kernel(op)
        return fake or (None if internals.schema(op).returns else lambda *args, **kwargs: None)

    def _declared(self, call: OperatorCall, fake: Any) -> tuple[Any, list[Late], list[Node]]:
        """What the fake kernel gives, the sizes that it leaves open, and the nodes that check what it says of them."""
        t, context = self.tracer, _FakeContext(self.tracer)
        scope, mark = t.scope_graph.nodes, len(t.scope_graph.nodes)
        with building(Graph("fake")), internals.fake_context(context):
            blanks = {id(x): t.recorder.tensor(Value(x.state.view.type), x.state.view) for x in call.written}

            def given(item: Any) -> Any:
                is_value = opaque.kind_of(type(item)) == opaque.VALUE
                return self.settled(item) if is_value else blanks.get(id(item), item)

            named = {name: mapped(given, item) for name, item in call.kwargs.items()}
            result = t.recorder.listen(fake, mapped(given, call.args), named)
        checks = scope[mark:] if context.sizes else []
        del scope[len(scope) - len(checks) :]
        originals = {id(blanks[id(x)]): x for x in call.written}
        return mapped(lambda part: originals.get(id(part), part), result), context.sizes, checks

    def _view(self, part: Any) -> View | None:
        """None for an object."""
        if isinstance(part, torch.Tensor):
            seen = part.state.view if type(part) is TracedTensor else view_of(part)
            return probes.like(seen, seen.shape)._replace(device=_CPU)
        if (kind := self.tracer.class_of(part)) in NUMBERS or kind is torch.SymBool:
            return View(NUMBERS.get(kind, torch.bool), (), (), 0, _CPU)
        if opaque.kind_of(kind) != opaque.REFERENCE:
            raise Unsupported(f"a {kind.__name__} as the result of a custom operator", category_of(kind))
        return None

    def _measured(
        self, call: OperatorCall, attrs: dict[str, Any], inputs: list[Value]
    ) -> tuple[Any, list[View | None]]:
        """Of an operator that does not say what it gives. A size that has been seen to change is left open."""
        t, name = self.tracer, shown_name(str(call.op))
        if not self.journal:
            if not internals.has_meta_kernel(call.op):
                raise Unsupported(
                    f"the custom operator {name}, which needs register_fake to say what it gives,", Category.FAKE_KERNEL
                )
            t.symbols.fix_all(tuple(call.symbols))
            blanks = [probes.blank(seen, t.symbols.value, 0, torch.device("meta")) for seen in call.views]
            args, kwargs = revive(call.arguments, blanks, t.symbols.value)
            result, written = call.op(*args, **kwargs), [blanks[number] for number in call.arguments.written]
        else:
            if cursor.graph is not t.graph:
                raise Unsupported(
                    f"{name}, which has no fake kernel, in a branch, a loop or a backward pass", Category.FAKE_KERNEL
                )
            self._run_through(None)
            operands, prepared = [*map(t.policy.evaluate, inputs)], PreparedCall(attrs, t.symbols.values)
            entry = t.really(internals.plainly, lambda: prepared.perform(prepared.lay_out(operands)))
            self.journal.position -= 1  # its node is still to come
            result, written = entry.result, list(entry.written)
        originals = dict(zip(map(id, written), call.written))
        result = mapped(lambda part: originals.get(id(part), part), result)
        views = [*map(self._view, parts_of(result, call.written))]
        if not self.journal:
            return result, views
        for number, seen in enumerate(views):
            if seen:
                key = (name, len(self._done), number, len(seen.shape))
                shape = [self._measured_size(call, (*key, axis), size) for axis, size in enumerate(seen.shape)]
                views[number] = probes.like(seen, tuple(shape))
        return result, views

    def _measured_size(self, call: OperatorCall, key: Any, size: Any) -> sizes.Size:
        t = self.tracer
        changed = t.history.changed(key, size) and not t.symbols.knowledge.static
        alike = [known for seen in call.views for known in seen.shape if type(known) is sizes.Sym]
        alike = [known for known in alike if t.symbols.value(known) == size]
        return alike[0] if alike else t.symbols.bound_later(size, 0).size if changed else size

    def _result(self, part: Any, seen: View | None, value: Value) -> Any:
        t = self.tracer
        if seen is None:
            stand_in = opaque.stand_in(part)
            self.references.add(id(stand_in))
            self.made[id(stand_in)] = stand_in, value
            return stand_in
        if not isinstance(part, torch.Tensor):
            t.speculated = True
            return t.number_in(t.recorder.tensor(value, seen))
        return t.recorder.tensor(value, seen)

    # Running operators while the call is recorded

    def catch_up(self, value: Value) -> None:
        """The program is about to look at `value`. Run the operators that it comes from, and all before them."""
        if not self.recorded:
            return
        needed = [node for node in ancestors([value], self.tracer.evaluator.values) if has_custom_calls([node])]
        if needed:
            places = {node: number for number, node in enumerate(self.tracer.graph.nodes)}
            if not self.journal or not all(node in places for node in needed):
                raise Unsupported("using in Python what a custom operator gives, where the operator cannot be run,")
            self._run_through(max(needed, key=places.__getitem__))

    def _run_through(self, last: Node | None, guessed: Sequence[Late] = ()) -> None:
        t = self.tracer
        assert self.journal
        if last is not None and cursor.graph is not t.graph and last not in t.graph.nodes:
            raise Unsupported("an operator whose sizes depend on data, in a branch, a loop or a backward pass,")
        try:
            t.really(internals.plainly, self._run_nodes, last)
        finally:
            self.journal.changes.undo()
            for size in guessed:
                t.symbols.values.setdefault(next(sizes.symbols(size.symbol)).name, sizes.hint(size.size))

    def _run_nodes(self, last: Node | None) -> None:
        t, evaluator = self.tracer, self.tracer.evaluator
        t.checked = True
        for node in t.graph.nodes:
            if node.ordered and node not in self._done:
                results = run_node(node, evaluator.evaluate(node.inputs), t.symbols.values)
                evaluator.values.update(zip(node.outputs, results))
                evaluator.pinned.update(node.outputs)
                self._done.add(node)
            if node is last:
                break


def _refilled(result: Any, written: Sequence[Any], parts: Any) -> Any:
    kept = {id(None), *map(id, flatten(list(written)))}
    return mapped(lambda part: part if id(part) in kept else next(parts), result)
