"""The policy for graphs that must hold for any data: they have no guards, and Python never gets a tensor's contents."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, NoReturn, cast

import torch

from drypoint._errors import CaptureError, Category
from drypoint.capture.recording import Refused
from drypoint.capture.symbolic.numbers import Deferred, node_of
from drypoint.capture.symbolic.symbols import LIMIT, Knowledge
from drypoint.capture.tensors.call import OperatorCall
from drypoint.capture.tensors.memory import TracedTensor
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tensors.probes import Probe
from drypoint.capture.tensors.texts import Frozen
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.ir import control, sizes
from drypoint.ir import pointwise as pw
from drypoint.ir.graph import Value, scalar
from drypoint.pytrace import kinds
from drypoint.pytrace.reach import Reach
from drypoint.pytrace.sources import Source
from drypoint.pytrace.state import user_frame

_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep
_ADVICE = "write it with torch's operators, move it out of the exported code, or make it a custom operator."


def _is_exporting(t: TorchTracer) -> bool:
    """torch's optimizers take it to mean that Dynamo is tracing them, and then compute otherwise."""
    frame = user_frame()
    return not (frame and frame.f_code.co_filename.startswith(_OPTIMIZERS))


def _signature(t: TorchTracer, function: Any, **options: Any) -> inspect.Signature:
    """Libraries ask this in every layer, and it changes nothing."""
    if options or id(getattr(function, "__func__", function)) not in t.known:
        t.pin(inspect.signature)
        return t.twin(cast(FunctionType, inspect.signature))(function, **options)
    return t.learn(t.really(inspect.signature, function), Source("signature"))


class DatalessPolicy(Policy):
    """The answers for a graph that stands alone. Where Python would need a tensor's contents, the recording stops."""

    exports = True
    files = (os.path.dirname(__file__) + os.sep,)
    tracer: TorchTracer
    answers: ClassVar[dict[int, Callable[..., Any]]] = {
        id(torch.compiler.is_compiling): _is_exporting,
        id(torch.compiler.is_exporting): _is_exporting,
        id(inspect.signature): _signature,
    }

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__(knowledge)
        self.computing = False  # whether it is Python that asks about numbers, and not an operator
        self.restarting = False  # whether the refusal only asks for another attempt
        self.probed: Exception | None = None  # what one of torch's real kernels has raised
        self.problem: CaptureError | None = None
        self._blind_guess = False
        self._examined: set[int] = set()  # ids of classes

    def variable(self, number: int | float, source: Any) -> Any:
        self._refuse_noise("Python's")

    def check_native(self, function: Any) -> None:
        name = getattr(function, "__qualname__", "")
        is_of_torch = type(function) in kinds.C_CALLABLES  # NumPy's generators are written in Cython
        if name.startswith(("RandomState.", "Generator.")) and not is_of_torch:
            self._refuse_noise("NumPy's")

    def _refuse_noise(self, whose: str) -> NoReturn:
        hint = "draw with torch, as in torch.randn(...), or pass the numbers in as an argument."
        self.stop(Category.CHANGING_STATE, f"this uses {whose} random generator, which a program does not have", hint)

    def meet(self, value: Any, source: Source) -> None:
        self._watch_keys_of(value if issubclass(type(value), type) else type(value))

    def _watch_keys_of(self, cls: type) -> None:
        """Any dict or set may hash and compare an instance. If that can change something, all frames are watched."""
        if not self.tracer.watches_frames and id(cls) not in self._examined:
            self._examined.add(id(cls))
            if self.tracer.really(self._changes_as_key, cls):
                self.tracer.watch_frames()

    def _changes_as_key(self, cls: type) -> bool:
        methods = [method for method in (cls.__hash__, cls.__eq__) if type(method) is FunctionType]
        own = [method for method in methods if not method.__code__.co_filename.startswith(self.tracer.library)]
        return bool(own) and Reach(self.tracer, own).may_change_anything()

    def compute(self, function: Any, *args: Any) -> Any:
        outer, self.computing = self.computing, True
        try:
            return super().compute(function, *args)
        finally:
            self.computing = outer

    def resolve(self, function: Any, usual: Callable[[Any], Any]) -> Any:
        if answer := self.answers.get(id(function)):
            return functools.partial(answer, self.tracer)
        if type(function) is type and issubclass(function, BaseException):
            make = usual(function)
            return lambda *args, **kwargs: make(*self.tracer.unwatched(lambda: [*map(self._shown, args)]), **kwargs)
        return usual(function)

    def _shown(self, part: Any) -> Any:
        """A part of an exception's message. Nothing is fixed for its sake."""
        if type(part) is Deferred:
            with contextlib.suppress(Exception):
                return self.tracer.really(part.function, *self._shown(part.args))
            return "(a message with values that are known only at run time)"
        if type(part) in (*kinds.CONTAINERS, *kinds.TUPLES):
            return self.tracer.mapped(part, self._shown)
        if (node := node_of(part)) and node.size is not None:
            return self.symbols.value(node.size)
        return "?" if node or type(part) is Frozen else part

    # Ways for a path to end

    def start_again(self) -> NoReturn:
        self.restarting = self.tracer.refusal is None
        self.tracer.refuse("what has been found out")

    def stop(self, category: Category, problem: str, hint: str) -> NoReturn:
        if self.tracer.refusal is None:
            self.problem = CaptureError(category, problem, *(self.tracer.place() or ("", 0))[:2], hint)
        self.tracer.refuse(problem)

    def needs_data(self, problem: str) -> NoReturn:
        self.stop(Category.DATA_DEPENDENT, problem, "keep it a tensor or a size, or use drypoint.cond or while_loop.")

    def eager_raises(self, error: Exception) -> NoReturn:
        if self.tracer.refusal is None:
            self.tracer.error = error
        self.tracer.refuse(str(error))

    def failed(self, error: Exception, operands: list[Any]) -> NoReturn:
        shapes = tuple(x.state.view.shape for x in operands if type(x) is TracedTensor)
        ones = [
            s for s in sizes.symbols(shapes) if self.symbols.values[s.name] == 1 and s.name not in self.symbols.late
        ]
        if self.tracer.refusal is None and error is not self.probed:
            self.symbols.fix_all(tuple(ones))  # eager may broadcast them
        if isinstance(error, RuntimeError | IndexError | ValueError) and not internals.wants_plain_numbers(error):
            self.eager_raises(error)
        super().failed(error, operands)

    def error_for(self, refused: Refused) -> Exception:
        """What to raise for a recording that was refused: eager's own error, or one that says what is in the way."""
        if error := self.problem or refused.error:
            return error
        cause, (file, line) = refused.refusal.site
        return CaptureError(refused.refusal.category, f"{cause} cannot be exported", file, line, _ADVICE)

    # Data. It serves only to guess the sizes that depend on it.

    def has_data(self) -> bool:
        return False

    def evaluate(self, value: Value) -> torch.Tensor:
        if self.is_constant(value):
            return super().evaluate(value)
        if self.has_data() and not self._blind_guess:
            with contextlib.suppress(Exception):
                if (found := super().evaluate(value)).shape == tuple(map(self.symbols.value, value.shape)):
                    return found
        return self.guess(value)

    def probe_on_data(self, call: OperatorCall) -> Probe:
        """Sizes that depend on data are guessed without it if they can be, so that every path guesses alike."""
        if call.study.reads_data and not self._blind_guess:
            self._blind_guess = True
            try:
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    return super().probe_on_data(call)
            finally:
                self._blind_guess = False
        try:
            return super().probe_on_data(call)
        except Exception as error:
            self.probed = error
            raise

    def fix_value(self, value: Value) -> torch.Tensor:
        if not self.is_constant(value):
            self.needs_data("Python needs the value of a tensor, and a program must hold for any")
        return self.evaluate(value)

    def decide(self, condition: Value) -> bool:
        return self.tracer.really(bool, self.fix_value(condition))

    def size_of(self, value: Value, low: int = -LIMIT) -> sizes.Size:
        guess = self.tracer.really(int, self.evaluate(value)) if self.has_data() else 2
        symbol, size = self.symbols.bound_later(max(low, min(guess, LIMIT)), low, LIMIT)
        if size == symbol:
            control.bind(value, size=symbol)
        else:
            self.require_size(value, size)
        return size

    def require_size(self, value: Value, size: sizes.Size) -> None:
        control.check(pw.eq(value, scalar(size, value.dtype)), error=True, message=f"an integer must be {size}")
