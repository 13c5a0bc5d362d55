"""Record a function, written in PyTorch, on the operands of a node."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch

from drypoint.capture.recording import Refused, attempt
from drypoint.capture.symbolic.symbols import Knowledge, Symbols
from drypoint.capture.tensors.inputs import Input, Inputs
from drypoint.capture.tensors.memory import GENERATOR_STATE, Storage, TracedTensor, View
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.dataless import DatalessPolicy
from drypoint.exporting.sizes.late_numbers import LateNumbers
from drypoint.host.calls import revive
from drypoint.host.nested import tensors_in
from drypoint.ir import control, sizes
from drypoint.ir.calls import Call
from drypoint.ir.conditions import Condition
from drypoint.ir.graph import Graph, Node, Value, cursor
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import Source

_late_names = (f"t{number}" for number in itertools.count())


class _Symbols(Symbols):
    """Those of a finished graph: nothing more may be assumed of them."""

    def name(self, key: Hashable, stem: str = "s") -> str:
        return next(_late_names)

    def choose(self, condition: Condition, expected: bool) -> bool:
        if not expected:
            raise Unsupported(f"a replacement that asks whether {condition}")
        control.check(condition.predicate(), error=True, message=f"the sizes must have {condition}")
        return True

    def restart(self) -> NoReturn:
        raise Unsupported("a replacement that holds only for some of the program's sizes")


class _Inputs(Inputs):
    def __init__(self, tracer: TorchTracer, constant: Callable[[Any], Value]) -> None:
        super().__init__(tracer)
        self.constant = constant
        self.state: TracedTensor | None = None

    def generator(self, generator: torch.Generator | None) -> TracedTensor:
        if self.state is None or generator is not None:
            raise Unsupported("drawing random numbers in the place of an operator that draws none")
        return self.state

    def _storage(self, real: torch.Tensor, seen: View, name: str | Source) -> Storage:
        value, source = self.constant(real), self.tracer.known[id(real)]
        storage = self.tracer.recorder.storage(seen, value)
        storage.outside, storage.serial = real, 0
        storage.before_write.append(_refuse_write)
        self.ports[value] = Input(value, real, source, source, storage)
        return storage


class _Policy(DatalessPolicy):
    def __init__(self, constant: Callable[[Any], Value]) -> None:
        super().__init__(Knowledge())
        self.constant = constant

    def make_parts(self) -> None:
        self.symbols, self.inputs = _Symbols(self.tracer, self.knowledge), _Inputs(self.tracer, self.constant)
        self.numbers = LateNumbers(self)


def _refuse_write() -> None:
    raise Unsupported("a replacement that changes a tensor which its operator does not")


def retrace(function: Callable[..., Any], node: Node, constant: Callable[[Any], Value]) -> list[Value] | None:
    """Add nodes for `function`, and give what stands for the node's results. None if it returns NotImplemented."""
    outer, policy = cursor.graph, _Policy(constant)
    tracer = TorchTracer(Graph(""), policy)
    shapes = tuple(value.shape for value in node.inputs)
    for symbol in sizes.symbols((shapes, tuple(node.attrs.values()))):
        tracer.symbols.values[symbol.name] = symbol.hint
    try:
        with torch.enable_grad():
            tracer.differentiable = True
            outcome = attempt(tracer, lambda: _record(tracer, function, node))
        if isinstance(outcome, Refused):
            raise policy.error_for(outcome)
        for made in tracer.graph.nodes if outcome is not None else ():
            made.location = node.location
            outer.nodes.append(made)
        return outcome
    finally:
        tracer.close()


def _record(tracer: Any, function: Callable[..., Any], node: Node) -> list[Value] | None:
    tracer.learn(function, Source("function"))
    if (call := Call.of(node)) is None:
        given = [tracer.proxy(value) for value in node.inputs]
        result = tracer.watched(lambda: tracer.call(function, *given))
        return None if result is NotImplemented else [tracer.value(x) for x in tensors_in(result)]
    arguments, given = call.arguments, []
    numbers = set(arguments.tagged("number"))
    for number, (value, strides) in enumerate(zip(node.inputs, call.strides)):
        seen = View.of(value.type)._replace(strides=strides)
        given.append(tracer.numbers.of_value(value) if number in numbers else tracer.recorder.tensor(value, seen))
        if number not in (*numbers, *arguments.written) and not (arguments.seeded and seen == GENERATOR_STATE):
            given[-1].state.storage.before_write.append(_refuse_write)
    tracer.inputs.state = given[-1] if arguments.seeded else None
    args, kwargs = revive(arguments, given, tracer.numbers.of_size)
    if (result := tracer.watched(lambda: tracer.call(function, *args, **kwargs))) is NotImplemented:
        return None
    written = [given[number] for number in arguments.written]
    fresh = [x for x in tensors_in(result) if not any(x is other for other in written)]
    return [tracer.value(x) for x in (*written, *fresh, *given[len(given) - arguments.seeded :])]
