"""What a recording is for, and so how it answers the questions that `compile` and `export` answer differently."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from drypoint._errors import Category
from drypoint.capture.symbolic.numbers import Numbers, node_of
from drypoint.capture.symbolic.symbols import LIMIT, Knowledge, Symbols
from drypoint.capture.tensors import operator_warnings, probes
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.dispatch import literal
from drypoint.capture.tensors.guarded_numbers import GuardedNumbers
from drypoint.capture.tensors.inputs import Inputs
from drypoint.capture.tensors.memory import TracedTensor, View
from drypoint.capture.tensors.probes import Probe
from drypoint.capture.tensors.recipes import Recipe, recipe_for
from drypoint.capture.tensors.texts import Frozen
from drypoint.host import internals
from drypoint.host.calls import laid_out
from drypoint.host.interpreter import ancestors
from drypoint.host.tensors import set_generator_state
from drypoint.ir import control
from drypoint.ir import pointwise as pw
from drypoint.ir.graph import Value, scalar
from drypoint.ir.sizes import Size
from drypoint.lowering.helpers import everywhere, widened
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.sources import MISSING, Source

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer

ModuleCall = Callable[[Any, Any], Any]  # takes the positional and the named arguments


class Policy:
    """The answers of `compile`: whatever this call does is taken, and guards or checks hold the recording to it.

    `export` and `trace` have subclasses. A policy serves one tracer, which builds its parts from it.
    """

    exports = False
    keeps_lowerings = True  # even where torch's kernel is faster
    freezes = False  # whether weights will be taken as constants
    files: tuple[str, ...] = ()  # folders, beside the recorder's own, whose code may run unseen
    is_blind = False  # whether this is a side of a branch that the call does not take, so that no data gets here
    is_under_transforms = False  # whether transforms of `torch.func` are around the call, and have been set aside
    tracer: TensorTracer
    symbols: Symbols
    inputs: Inputs
    numbers: Numbers

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self._paths: dict[int, str] = {}

    def make_parts(self) -> None:
        """Set `symbols`, `inputs` and `numbers`, once there is a `tracer`."""
        self.symbols, self.inputs = Symbols(self.tracer, self.knowledge), Inputs(self.tracer)
        self.numbers = GuardedNumbers(self.tracer, self.symbols, self.inputs, self)

    def close(self) -> None:
        """Let go of the user's objects."""
        vars(self).clear()

    def start_again_knowing(self, note: Hashable) -> NoReturn:
        """End this attempt. The next one finds `note` among its notes."""
        self.tracer.notes.add(note)
        self.symbols.restart()

    def start_again_despite_refusal(self) -> NoReturn:
        """End this attempt, for the next one will not meet what may have ended it already."""
        self.tracer.refusal = self.tracer.error = None
        self.symbols.restart()

    def forget_late_symbols(self) -> None:
        """The next attempt will meet others, under the same names."""
        for name in (name for key, name in self.knowledge.names.items() if type(key) is tuple and key[0] == "late"):
            self.knowledge.definitions.pop(name, None)
            self.knowledge.ranges.pop(name, None)

    def has_learned(self) -> bool:
        """Whether the refusal only asks for another attempt."""
        return self.symbols.learned

    def is_fixed_at_load(self, value: Value) -> bool:
        """Whether native code works it out only once."""
        if not self.freezes:
            return self.is_constant(value)
        read = [value, *(x for node in ancestors([value], ()) for x in node.inputs)]
        return all(self.inputs.is_weight(x) for x in read if x.node is None)

    # Values that Python looks at

    def is_constant(self, value: Value) -> bool:
        """Whether `value` is the same in every call."""
        return self.tracer.evaluator.is_constant(value)

    def evaluate(self, value: Value) -> torch.Tensor:
        """What `value` is in this call."""
        if self.is_blind and not self.is_constant(value):
            return self.guess(value)
        self.tracer.operators.catch_up(value)
        # The operators' warnings were noted when they were recorded.
        values, _ = self.tracer.really(
            operator_warnings.listen, self.tracer, internals.plainly, self.tracer.evaluator.evaluate, [value]
        )
        return values[0]

    def guess(self, value: Value) -> torch.Tensor:
        """Contents for a value of which nothing is known."""
        return self.tracer.really(probes.harmless, View.of(value.type), self.symbols.value)

    def decide(self, condition: Value) -> bool:
        """Whether `condition` holds. The recording then applies only where it comes out alike."""
        answer = self.tracer.really(bool, self.evaluate(condition))
        if not self.is_constant(condition):
            self._check(condition if answer else ~condition)
        return answer

    def _check(self, condition: Value) -> None:
        if self.is_blind:
            raise Unsupported("Python's use of a tensor's value on a side that the call does not take")
        control.check(condition, error=False, message=control.STEERED)
        self.tracer.checked = True

    def fix_value(self, value: Value) -> torch.Tensor:
        """What `value` is in this call. The recording then holds for those contents only."""
        real = self.evaluate(value)
        if not self.is_constant(value):
            found, known = widened(value), widened(self.tracer.really(literal, real))
            same = pw.eq(found, known)
            if found.dtype.kind == "f":
                same = (same & pw.eq(pw.signbit(found), pw.signbit(known))) | (pw.isnan(found) & pw.isnan(known))
            self._check(everywhere(same))
        return real

    def fixed_snapshot(self, value: Any) -> Any:
        """A snapshot with real tensors and numbers in it. The recording then holds for those only."""
        if type(value) is Frozen:
            return self.tracer.really(value.shown, self.fix_value(value.tensor.state.read()))
        if type(value) in kinds.UNKNOWNS:
            return self.tracer.fixed(value)
        return self.tracer.mapped(value, self.fixed_snapshot) if kinds.container_base(value) else value

    def size_of(self, value: Value, low: int = -LIMIT) -> Size:
        """An integer of the graph, as a size."""
        number = self.tracer.really(int, self.evaluate(value))
        if abs(number) >= LIMIT or self.symbols.knowledge.static:
            return self.tracer.really(int, self.fix_value(value))
        symbol, size = self.symbols.bound_later(number, 0 if number >= 0 else low, LIMIT)
        if size == symbol:
            control.bind(value, size=symbol)
        else:
            self.require_size(value, size)
        return size

    def require_size(self, value: Value, size: Size) -> None:
        """An earlier attempt has found an integer of the graph to be `size`."""
        control.check(pw.eq(value, scalar(size, value.dtype)), error=False, message=control.STEERED)
        self.tracer.checked = True

    def note_number_read(self, tensor: torch.Tensor) -> None:
        """Python is about to take the number in `tensor`."""

    def compute(self, function: Any, *args: Any) -> Any:
        """Arithmetic that the program's Python does on stand-ins."""
        return self.numbers.compute(function, *args)

    # Operators

    def operate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.tracer.record_operators(function, args, kwargs)

    def recipe(self, call: OperatorCall, key: Hashable, host: bool) -> Recipe | None:
        """How to record `call`. `key` is equal for calls of one operator with the same layouts and arguments."""
        return recipe_for(call, host)

    def probe_on_data(self, call: OperatorCall) -> Probe:
        """Run the operator of `call` on what its operands hold in this call."""
        size, numbers = self.symbols.value, set(call.arguments.tagged("number"))
        operands: list[Any] = []
        for number, (value, seen) in enumerate(zip(call.values, call.views)):
            real = laid_out(self.evaluate(value), [*map(size, seen.strides)], number in call.arguments.written)
            operands.append(real.item() if number in numbers else real)
        return probes.probe(call.op, call.arguments, operands, size, None)

    def failed(self, error: Exception, operands: list[Any]) -> NoReturn:
        """An operator raised. It may be that its C++ takes no symbolic sizes, so those go first."""
        if self.tracer.refusal is None:
            shapes = [
                x.state.view[1:4] if type(x) is TracedTensor else (node := node_of(x)) and node.size for x in operands
            ]
            self.symbols.fix_all(tuple(shapes))
            self.tracer.error = error
        self.tracer.refuse(
            f"an operator that raises {type(error).__name__} ({str(error).partition(chr(10))[0]})", Category.RAISES
        )

    def require_device(self, device: torch.device) -> None:
        """Refuse a device that the call cannot use."""
        if device.type in self.tracer.accelerators and self.tracer.device in (None, device):
            self.tracer.device = device
        elif device.type != "cpu" and device != self.tracer.blank_device:
            raise Unsupported(f"a tensor on {device.type}", Category.DEVICE)

    def is_visible(self, effect: Callable[..., Any]) -> bool:
        """Whether it matters that a replay has this effect only where eager has."""
        return effect is not set_generator_state

    # Python's objects and calls

    def meet(self, value: Any, source: Source) -> None:
        """The call has got hold of an object from outside."""

    def restored_objects(self) -> list[Any]:
        """What the objects from outside hold for this recording alone, without its having stored it there."""
        return []

    def resolve(self, function: Any, usual: Callable[[Any], Any]) -> Any:
        """What to call in the place of `function`. `usual` gives the tracer's own answer."""
        return usual(function)

    def check_native(self, function: Any) -> None:
        """The program is about to call C code that has no rule of its own."""

    def read_autograd_slot(self, tensor: torch.Tensor, descriptor: Any, name: str) -> Any:
        """A tensor's `requires_grad`, `grad_fn` or `is_leaf`. MISSING leaves it to the usual rule."""
        return MISSING

    def call_module(self, module: torch.nn.Module, usual: ModuleCall, args: Any, kwargs: Any) -> Any:
        """Record a call of `module`, as `usual` does."""
        return usual(args, kwargs)

    def variable(self, number: int | float, source: Source) -> Any:
        """The stand-in for a number that changes from call to call."""
        self.tracer.speculated = True
        return self.tracer.unwatched(self.numbers.of_source, number, source)

    def drawn_by_numpy(self, found: Any, source: Source) -> Any:
        """What the program gets for a random number or array."""
        return self.variable(found, source) if type(found) in (int, float) else self.tracer.learn(found, source)

    def as_one_node(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for a function that is allowed in the graph. Only a graph that users see needs the node."""
        return run

    def path_of(self, module: torch.nn.Module) -> str:
        """The name of `module` in the locations of nodes."""
        if id(module) not in self.tracer.known:
            return self.tracer.module_path
        if id(module) not in self._paths:
            self._paths[id(module)] = (
                self.tracer.unwatched(str, self.tracer.known[id(module)]).removeprefix("self").lstrip(".")
            )
        return self._paths[id(module)]
