"""The rule for a custom autograd Function: its `forward` and its `backward` are recorded like any other Python."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.autograd import callbacks
from drypoint.capture.tensors.memory import TracedTensor, View, is_wrapper
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.internals import TensorBase
from drypoint.ir import control, edit
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Graph, Output, add_node, scalar
from drypoint.pytrace.hooks import Abandoned
from drypoint.pytrace.kinds import is_unchanged
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.state import Read
from drypoint.pytrace.tracer import rule


class _Context:
    """The `ctx` that a custom Function is given."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._marks: dict[str, tuple[Any, ...]] = {}

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self._marks["save_for_backward"] = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self._marks["mark_dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._marks["mark_non_differentiable"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._marks["set_materialize_grads"] = (value,)

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward-mode gradients are never recorded."""

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors


def _is_own_container(t: TorchTracer, value: Any) -> bool:
    return type(value) in (list, dict, set) and id(value) not in t.known


def _detached(t: TorchTracer, context: _Context) -> _Context:
    """A copy, with copies of the containers that the call has put in it."""
    result = copy.copy(context)
    vars(result).update({name: value.copy() for name, value in vars(context).items() if _is_own_container(t, value)})
    return result


def _contents(t: TorchTracer, context: _Context) -> tuple[Any, ...]:
    """All that it and those containers hold, as nested tuples."""

    def listed(value: Any) -> Any:
        return tuple(value.items() if type(value) is dict else value) if _is_own_container(t, value) else value

    return tuple((name, listed(value)) for name, value in vars(context).items())


class _Application:
    """One call of a custom Function. Arguments that are not tensors go round autograd, untouched."""

    def __init__(self, t: TorchTracer, cls: Any, args: tuple[Any, ...]) -> None:
        self.t, self.cls, self.args = t, cls, args
        self.places = [at for at, x in enumerate(args) if issubclass(type(x), TensorBase)]
        self.context = _Context(())
        self.needed: set[int] = set()  # the places of those that need a gradient
        self.for_all = False  # whether every float is taken to need a gradient
        self.result: Any = None
        self.saved: tuple[Any, ...] = ()
        self.attached_reads: list[Read] = []  # what the backward that the graph carries has read

    def needs_gradient(self, tensor: TracedTensor) -> bool:
        return tensor.requires_grad or (self.for_all and tensor.is_floating_point() and not is_wrapper(tensor))

    def forward(self, tensors: Sequence[TracedTensor]) -> tuple[Any, ...]:
        t, context = self.t, self.context
        self.needed = {at for at, x in zip(self.places, tensors) if self.needs_gradient(x)}
        context.needs_input_grad = tuple(at in self.needed for at in range(len(self.args)))
        self.result = t.watched(self._forward)
        self.saved = t.lifted(context.saved_tensors)
        return t.lifted(tuple(x for x in self.parts() if issubclass(type(x), TensorBase)))

    def parts(self) -> tuple[Any, ...]:
        return self.result if type(self.result) is tuple else (self.result,)

    def _forward(self) -> Any:
        t, forward = self.t, self.t.get_attribute(self.cls, "forward")
        setup = t.get_attribute(self.cls, "setup_context")
        if not t.really(internals.has_own_context, self.cls):
            return t.call(forward, self.context, *self.args)
        result = t.call(forward, *self.args)
        t.call(setup, self.context, self.args, result)
        return result

    def _arguments(self, context: _Context, saved: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        context.saved_tensors, found = self.t.released(tuple(saved)), iter(tangents)
        return context, *[next(found) if issubclass(type(x), TensorBase) else None for x in self.parts()]

    def _record_backward(self, arguments: tuple[Any, ...]) -> list[Any]:
        t = self.t
        t.tape.callbacks += 1
        result = t.watched(t.call, t.watched(t.get_attribute, self.cls, "backward"), *arguments)
        result = result if isinstance(result, tuple) else (result,)
        if len(result) < len(self.args):
            raise RuntimeError(f"{self.cls.__name__}.backward gave too few gradients")
        return [t.lifted(result[at]) for at in self.places]

    def backward_to_attach(self, tangents: Sequence[Any]) -> list[Any]:
        """Eager makes no such call, so what it does to its `ctx` must not last."""
        t, context = self.t, _detached(self.t, self.context)
        with t.noting_reads(None if t.exports else self.attached_reads):
            return self._record_backward(self._arguments(context, self.saved, tangents))

    def backward(self, saved: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        t, arguments = self.t, self._arguments(self.context, saved, tangents)
        wanted = tuple(at if at in self.needed else None for at in self.places)
        name = f"{self.cls.__name__}.backward"
        real = self.cls if isinstance(self.cls, type) else self.cls.without_recording()
        before = _detached(t, self.context)
        with callbacks.noting(t, name, _call_backward, (arguments[0], real, wanted, *arguments[1:]), saved) as noted:
            found = self._record_backward(arguments)
            if noted is None:
                return found
            found = [noted.callback.mark(None if at is None else grad) for at, grad in zip(wanted, found)]
        t.tape.private += noted.made
        noted.callback.takes_none = not self.context._marks.get("set_materialize_grads", (True,))[0]
        noted.callback.changes_context = not is_unchanged(_contents(t, self.context), _contents(t, before))
        if callbacks.disagree(self.attached_reads, noted.reads):
            t.differs_from_autograd = f"{name} reads something that the call goes on to change"
        return found


def _call_backward(context: _Context, cls: Any, wanted: tuple[int | None, ...], *tangents: Any) -> list[Any]:
    """The real gradients of the Function's arguments at the places that are `wanted`."""
    result = cls.backward(context, *tangents)
    result = result if isinstance(result, tuple) else (result,)
    return [None if at is None else result[at] for at in wanted]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, application: _Application, *tensors: TracedTensor) -> Any:
        results, ctx.application = application.forward(tensors), application
        for method, args in application.context._marks.items():
            getattr(ctx, method)(*application.t.lifted(args))
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        return None, *ctx.application.backward(ctx.saved_tensors, tangents)


@rule(internals.apply_function)
def apply_function(t: TorchTracer, _: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        t.refuse(f"keyword arguments to {cls.__name__}.apply")
    t.require_no_transform("a custom Function")
    application = _Application(t, cls, args)

    def run(*tensors: TracedTensor) -> tuple[TracedTensor, ...]:
        before = [None if is_wrapper(x) else x.state.read() for x in tensors]
        # Whoever calls an exported program may want gradients that the example did not.
        application.for_all = t.exports and not t.tape.attaching and not t.hides_gradients()
        results = _Custom.apply(application, *tensors)
        if application.for_all or (t.differentiable and torch.is_grad_enabled()):
            _attach_backward(t, application, tensors, before, results)
        return results

    results = iter(t.operate(run, *[args[at] for at in application.places]))
    parts = tuple(next(results) if issubclass(type(x), TensorBase) else x for x in application.parts())
    return parts if type(application.result) is tuple else parts[0]


def _gradients(t: TorchTracer, application: _Application, tangents: list[Any]) -> list[Any]:
    """A backward that cannot be exported becomes an error, for when a gradient is asked of the program."""
    name, effects, outer = application.cls.__name__, len(t.effects), t.tape.attaching
    if (note := ("no backward", name)) in t.notes:
        control.check(scalar(False, DType.bool), error=True, message=f"{name}.backward could not be exported")
        return [None] * len(application.places)
    t.tape.attaching = True
    try:
        found = application.backward_to_attach(tangents)
        if len(t.effects) > effects:
            raise Unsupported(f"{name}.backward, which changes Python objects,")
        return found
    except (Abandoned, Exception):
        if not t.exports or t.policy.has_learned() or t.interruption:
            raise
        t.refusal = None
        t.policy.start_again_knowing(note)
    finally:
        t.tape.attaching = outer


def _attach_backward(t: TorchTracer, application: _Application, tensors: Any, before: Any, results: Any) -> None:
    """Put the Function's own backward in the graph, for whoever differentiates that."""
    constant = t.lifted(application.context._marks.get("mark_non_differentiable", ()))
    tracked = [x for x in results if application.needs_gradient(x) and not any(x is other for other in constant)]
    wanted = [at for at, x in enumerate(tensors) if application.needs_gradient(x)]
    if not (tracked and wanted):
        return
    if any(map(is_wrapper, [*tracked, *(tensors[at] for at in wanted)])):
        if t.exports:
            raise Unsupported(
                f"{application.cls.__name__}.backward, which has gradients of a tensor subclass,",
                Category.TENSOR_SUBCLASS,
            )
        t.differs_from_autograd = "a custom backward has gradients of a tensor subclass"
        return
    values = [x.state.read() for x in tracked]
    with t.inside(Graph("backward")) as backward:
        tangents = {id(x): t.proxy(backward.add_input("gradient", x.state.view.type)) for x in tracked}
        given = [tangents[id(x)] if id(x) in tangents else torch.zeros_like(x) for x in results]
        found = _gradients(t, application, given)
        for at in wanted:
            like = View.of(before[at].type)
            shape = [*map(t.numbers.of_size, like.shape)]
            grad: Any = torch.zeros(shape) if found[at] is None else found[at].sum_to_size(shape)
            backward.outputs.append(Output(grad.to(like.dtype).state.read()))
    operands = [*values, *(before[at] for at in wanted)]
    operands += [value for value in edit.captured(backward) if value not in operands]
    seeds, backward.inputs = backward.inputs, []
    edit.close(backward, operands).inputs += seeds
    node = add_node(control.custom_backward, operands, {"count": len(values), "backward": edit.prune(backward)})
    for x, value in zip(tracked, node.outputs):
        state = x.state
        state.value, state.epoch, state.storage.rerouted = value, state.storage.epoch, True
        if state.view == state.storage.base and not any(state.storage is y.state.storage for y in tensors):
            state.storage.value = value
