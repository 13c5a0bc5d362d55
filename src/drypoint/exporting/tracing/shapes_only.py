"""What `trace` adds to an export: modules that stay one node, users' shape rules, and shapes that are unknown."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.structures import taken_apart
from drypoint.capture.subgraphs import Subgraph, region
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import TracedTensor, View
from drypoint.capture.tensors.policy import ModuleCall
from drypoint.capture.tensors.probes import formed
from drypoint.capture.tensors.recipes import Recipe, attributes
from drypoint.exporting.tracing.explorer import Answers, PathGraph
from drypoint.exporting.tracing.memory import Memory
from drypoint.exporting.tracing.policy import PathPolicy
from drypoint.exporting.tracing.session import Session
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.transform.decompositions import LEAF_MODULE
from drypoint.host import internals
from drypoint.host.nested import flatten
from drypoint.ir import edit
from drypoint.ir.arguments import Arguments
from drypoint.ir.calls import add_call
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Node, Output, TensorType, Value, building, cursor

RULES: dict[int, tuple[Any, Callable[..., Any]]] = {}  # by the id of the target, which is kept beside its rule
_UNKNOWN = TensorType(DType.obj, ())
# What cannot be answered without a shape. The last three are the recorder's own ways to read a tensor.
_NEEDING = frozenset("size dim ndimension numel nelement stride unbind split chunk __get__ number_in <lambda>".split())


class Trace(Session):
    def __init__(self, root: Any, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: tuple[type, ...]) -> None:
        super().__init__(root, args, kwargs, None, ())
        self.leaves, self.device, self.policy_class = leaves, torch.device("meta"), _Policy


def _opaque(target: str, operands: Sequence[Value], results: Sequence[TensorType], body: Graph | None) -> Any:
    positional = tuple(("tensor", number) for number in range(len(operands)))
    return add_call(target, Arguments(positional), operands, results, body).outputs


class _Policy(PathPolicy):
    """The answers of `trace`."""

    export: Trace

    def __init__(self, export: Export, memory: Memory, plan: Answers) -> None:
        super().__init__(export, memory, plan)
        self._unknown: dict[Value, str] = {}  # the operator that each such value goes back to
        self._ruling: set[int] = set()  # a rule may call what it is the rule of
        self._spare: set[Node] = set()  # those of leaves, which stay beside them only to compute the state they keep

    def record(self) -> PathGraph:
        self.tracer.recorder.intercept = self._intercept
        self.tracer.long_loop = math.inf  # so that a summary counts every turn
        recording = super().record()
        recording.nodes = self._without_spare(recording.nodes, recording.results.values())
        return recording

    def _without_spare(self, nodes: list[Node], results: Iterable[Value]) -> list[Node]:
        return edit.needed_for(nodes, results, lambda node: node not in self._spare)

    def _rule(self, *targets: Any) -> Callable[..., Any] | None:
        rules = (RULES[id(target)][1] for target in targets if id(target) in RULES)
        return next((rule for rule in rules if id(rule) not in self._ruling), None)

    def _by_rule(self, rule: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Subgraph:
        """Of what it records, only the types of the results are kept."""
        self.tracer.pin(rule)
        self._ruling.add(id(rule))
        try:
            return region(self.tracer, "rule", lambda _: self.tracer.call(rule, *args, **kwargs))
        finally:
            self._ruling.remove(id(rule))

    def _stand_in(self, target: str, given: Any, found: Subgraph, body: Graph | None) -> Any:
        """One node, on the tensors in `given`, in place of what was `found`."""
        operands = [
            self.tracer.value(leaf) for leaf in taken_apart(self.tracer, given)[0] if isinstance(leaf, torch.Tensor)
        ]
        values = [value for leaf, value in zip(found.leaves, found.values) if value and isinstance(leaf, torch.Tensor)]
        changed = found.changed if body else {}
        values += [new for _, new in changed.values()]
        if body:
            nodes, copies = body.nodes, dict[Value, Value]()
            with building(Graph(body.name)) as body:
                edit.copy_nodes(self._without_spare(nodes, values), copies)
            body.outputs = [Output(copies.get(value, value)) for value in values]
            cursor.graph.nodes += nodes
            self._spare.update(nodes)
            operands = edit.close_over([edit.prune(body)], operands)
        results = iter(_opaque(target, operands, [value.type for value in values], body))
        leaves = [self._holding(next(results), target) if isinstance(x, torch.Tensor) else x for x in found.leaves]
        for storage, value in zip(changed, results):
            self.tracer.recorder.overwrite(storage, value)
        return found.tree.unflatten(leaves)

    def _holding(self, value: Value, origin: str) -> TracedTensor:
        if value.dtype is not DType.obj:
            return self.tracer.proxy(value)
        self._unknown[value] = origin
        return self.tracer.recorder.tensor(value, View.of(TensorType(DType.f32, ())))

    def call_module(self, module: torch.nn.Module, usual: ModuleCall, args: Any, kwargs: Any) -> Any:
        rule, path = self._rule(module, *type(module).__mro__), self.path_of(module)
        if not rule and (module is self.export.function or not issubclass(type(module), self.export.leaves)):
            return super().call_module(module, usual, args, kwargs)

        def record() -> Any:
            if rule:
                found = self._by_rule(rule, (module, *args), kwargs)
            else:
                found = region(self.tracer, "leaf", lambda _: usual(args, kwargs), effects=True)
            outer, self.tracer.module_path = self.tracer.module_path, path
            self.tracer.locate()
            self.tracer.module_path = outer
            name = path if id(module) in self.export.catalogue.paths else type(module).__name__
            return self._stand_in(LEAF_MODULE + name, (args, kwargs), found, None if rule else found.graph)

        return self.tracer.unwatched(record)

    def resolve(self, function: Any, usual: Callable[[Any], Any]) -> Any:
        is_operator = issubclass(type(function), internals.OpOverload | internals.OpOverloadPacket)
        if id(function) not in RULES or is_operator or issubclass(type(function), type | torch.nn.Module):
            return super().resolve(function, usual)
        if not (rule := self._rule(function)):
            return super().resolve(function, usual)

        def record(*args: Any, **kwargs: Any) -> Any:
            found = self._by_rule(rule, args, kwargs)
            self.tracer.locate()
            return self._stand_in(f"function.{getattr(function, '__name__', 'call')}", (args, kwargs), found, None)

        return functools.partial(self.tracer.unwatched, record)

    def _intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if rule := self._rule(op, op.overloadpacket):
            found = self.tracer.recorder.listen(
                self._by_rule, (rule, self.tracer.released(args), self.tracer.released(kwargs)), {}
            )
            call = OperatorCall(self.tracer, op, args, kwargs)
            form, tensors = formed(found.tree.unflatten(self.tracer.lifted(found.leaves)), call.written)
            views = [View.of(x.state.view.type) for x in tensors]
            return self.tracer.recorder.emit(call, Recipe(attributes(call, views, None, "", False), form, views))
        if op.namespace == "aten" or internals.has_shape_rule(op):
            return NotImplemented
        advice = "so its shape is unknown; give one with drypoint.register_meta"
        self.export.warnings[f"{op} has no shape rule, {advice}"] = None
        count = len(internals.schema(op).returns)
        values = _opaque(str(op), self._operands([*args, *kwargs.values()]), [_UNKNOWN] * count, None)
        results = tuple(self._holding(value, str(op)) for value in values)
        return results[0] if count == 1 else results or None

    def _operands(self, arguments: Sequence[Any]) -> list[Value]:
        return [self.tracer.value(part) for part in flatten(arguments) if isinstance(part, torch.Tensor)]

    def operate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = self._operands([*args, *kwargs.values()]) if self._unknown else []
        if not (origins := [self._unknown[value] for value in operands if value in self._unknown]):
            return super().operate(function, args, kwargs)
        while isinstance(function, functools.partial):
            function = function.args[-1] if function.args else function.func
        if (name := getattr(function, "__name__", "call")) in _NEEDING:
            self._needs_shape(origins[0])
        self.tracer.locate()
        return self._holding(_opaque(f"function.{name}", operands, [_UNKNOWN], None)[0], origins[0])

    def _needs_shape(self, origin: str) -> NoReturn:
        problem = f"this needs a shape that is unknown, because {origin} has no shape rule"
        self.stop(Category.UNKNOWN_SHAPE, problem, "give it one with drypoint.register_meta(operator, rule).")
