"""The rule for activation checkpointing. torch's own code runs on the twins, and calls back to have a region recorded.

So the region is recorded once more in each backward pass, with all that it changes, as eager would run it again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from drypoint._errors import Category
from drypoint.capture.autograd import callbacks
from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.draws import drawing_from
from drypoint.host.internals import TensorBase
from drypoint.ir import control
from drypoint.ir.graph import Value
from drypoint.pytrace import kinds
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.state import user_frame
from drypoint.pytrace.tracer import NAMED, rule
from drypoint.pytrace.undo import Effect


class _Checkpointed:
    """Called with its tensors: once for the forward pass, and again for each backward pass."""

    def __init__(self, t: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.t, self.function, self.args, self.kwargs = t, function, [*args], kwargs
        self.places = [at for at, x in enumerate(args) if issubclass(type(x), TensorBase)]
        self.random_state: Value | None = None
        self.reentrant = False
        self.results: list[Any] = []

    def __call__(self, *tensors: Any) -> None:
        t = self.t
        for at, tensor in zip(self.places, tensors):
            self.args[at] = t.released(tensor)
        if not self.results:
            self.results.append(t.watched(self._run))
            return
        outer, late = t.tape.random_state, len(t.symbols.late)
        t.tape.random_state = t.proxy(self.random_state) if self.random_state else outer
        t.tape.callbacks += 1
        if t.scope_graph is t.graph and not (t.exports or t.device):
            control.fence()  # or the compiler would keep the region's first results, in place of making them again
        try:
            with self._noted(tensors):
                t.watched(self._run)
        finally:
            t.tape.random_state = outer
            if len(t.symbols.late) > late:
                raise Unsupported("checkpointing code whose sizes depend on data")

    @contextlib.contextmanager
    def _noted(self, tensors: tuple[Any, ...]) -> Iterator[None]:
        """In a backward pass after the call, the region is a callback. Its results are the tensors that it saves."""
        t, autocast = self.t, (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
        name = "a reentrant checkpoint" if self.reentrant else "a checkpointed region"
        given = (self.function, tuple(self.args), self.kwargs, t.tape.random_state, autocast)
        with callbacks.noting(t, name, _saved_by, given, tensors) as noted:
            if noted is None:
                yield
                return
            if self.reentrant:  # eager would differentiate the new run, and not only take its tensors
                noted.callback.reentrant, noted.callback.arguments = True, None
            pack, unpack = internals.saving_hooks()
            with torch.autograd.graph.saved_tensors_hooks(lambda x: pack(t.unwatched(noted.callback.mark, x)), unpack):
                yield

    def _run(self) -> Any:
        return self.t.call(self.function, *self.args, **self.kwargs)


def _saved_by(function: Any, args: Any, kwargs: Any, random_state: Any, autocast: tuple[Any, bool]) -> list[Any]:
    """Really run a region again, and give the tensors that autograd saves in it."""
    saved = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with torch.enable_grad(), torch.autocast("cpu", *autocast), drawing_from(random_state), hooks:
        function(*args, **kwargs)
    return saved


def _checkpoint(t: TorchTracer, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    t.require_no_transform("a checkpoint")
    reentrant, keeps_random = kwargs.pop("use_reentrant", None), t.truth(kwargs.pop("preserve_rng_state", True))
    early_stop, check = t.truth(kwargs.pop("early_stop", True)), kwargs.pop("determinism_check", "default")
    debug, contexts = kwargs.pop("debug", False), kwargs.pop("context_fn", torch.utils.checkpoint.noop_context_fn)
    if reentrant is None:  # torch's own warning, by a call that does nothing else
        t.effects.append(Effect(_warn_of_default, (), {}))
    reentrant = reentrant is None or t.truth(reentrant)
    unusual = t.truth(debug) or contexts is not torch.utils.checkpoint.noop_context_fn or (reentrant and kwargs)
    if unusual or asks(t, internals.checkpoint_settings) != (None, None):
        t.refuse("a checkpoint with these settings")
    region = _Checkpointed(t, function, args, kwargs)
    region.reentrant, tensors = reentrant, [args[at] for at in region.places]
    if reentrant and not (torch.is_grad_enabled() and any(t.get_attribute(x, "requires_grad") for x in tensors)):
        t.call(torch.utils.checkpoint.check_backward_validity, args)
        return t.call(t.call(t.call(torch.no_grad), function), *args)
    if not torch.is_grad_enabled():
        return t.call(function, *args, **kwargs)

    def run(*tensors: Any) -> None:
        region.random_state = t.inputs.generator(None).state.read() if keeps_random else None
        outer, t.tape.reentrant = t.tape.reentrant, t.tape.reentrant or reentrant
        settings = {"early_stop": early_stop and not reentrant, "determinism_check": t.inspected(check)}
        torch.utils.checkpoint.checkpoint(region, *tensors, use_reentrant=False, preserve_rng_state=False, **settings)
        t.tape.reentrant = outer

    t.operate(run, *tensors)
    result = region.results[0]
    parts = result if type(result) is tuple else (result,)
    if reentrant and not t.exports and any(_lacks_history(t, part) for part in parts):
        t.refuse(
            "a reentrant checkpoint with a result that only the checkpoint gives a gradient history", Category.AUTOGRAD
        )
    if reentrant and any(_may_hold_tensors(t, part) for part in parts):
        t.refuse(
            "a reentrant checkpoint with nested results, to which eager gives no gradient history,", Category.AUTOGRAD
        )
    return result


def _lacks_history(t: TorchTracer, result: Any) -> bool:
    if not issubclass(type(result), TensorBase) or t.get_attribute(result, "requires_grad"):
        return False
    dtype = t.get_attribute(result, "dtype")
    return bool(dtype.is_floating_point or dtype.is_complex)


def _may_hold_tensors(t: TorchTracer, result: Any) -> bool:
    plain = issubclass(type(result), TensorBase) or kinds.is_constant(result) or type(result) in kinds.UNKNOWNS
    return not (plain or id(result) in t.known)


def _warn_of_default() -> None:
    torch.utils.checkpoint.checkpoint(lambda x: None, torch.empty(0, requires_grad=True), preserve_rng_state=False)


@rule(torch.is_grad_enabled)
def _is_grad_enabled(t: TorchTracer, _: Any) -> bool:
    """A reentrant checkpoint is recorded as the other kind. Only code that asks this could tell the difference."""
    if t.tape.reentrant:
        t.refuse("asking for the grad mode inside a reentrant checkpoint")
    if (frame := user_frame()) and not frame.f_code.co_filename.startswith(t.library):
        t.tape.asked_grad_mode = True
    return torch.is_grad_enabled()


NAMED["torch.utils.checkpoint", "checkpoint"] = _checkpoint
