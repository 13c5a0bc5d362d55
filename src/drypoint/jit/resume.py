"""Run a call in Python when other attempts at it have run some of its custom operators already."""

import functools
from typing import Any

import torch

from drypoint.capture.rules import collectives
from drypoint.host import internals, journal
from drypoint.host.calls import resume_drawing
from drypoint.host.journal import Journal
from drypoint.host.nested import tensors_in
from drypoint.host.schemas import changed_arguments
from drypoint.jit.graph_breaks import lightly
from drypoint.pytrace.hooks import active
from drypoint.pytrace.rules import io_and_random


class _Consuming(internals.DispatchMode):
    def __init__(self, log: Journal) -> None:
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        log, kwargs = self.log, kwargs or {}
        if log.is_behind and any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # the subclass goes first, and may call an operator
        if not log.is_behind or op.namespace in ("aten", "prims", "profiler"):
            return op(*args, **kwargs)
        if kernel := internals.composite_kernel(op):
            with self:
                return kernel(*args, **kwargs)
        if log.position == len(log.entries) - 1:
            log.changes.catch_up()
        if str(op) == collectives.EAGER_TARGET:
            args[0][0].detach().copy_(*log.next(collectives.TARGET, _unreachable).written)
            return args[0], internals.finished_work(args[0])
        entry = log.next(str(op), _unreachable)
        written = dict(zip(map(id, entry.written), tensors_in(changed_arguments(op, args, kwargs))))
        for copy in entry.written:
            written[id(copy)].copy_(copy)
        resume_drawing(entry)
        if type(entry.result) is tuple:
            return tuple(written.get(id(part), part) for part in entry.result)
        return written.get(id(entry.result), entry.result)


def _unreachable() -> Any:
    raise AssertionError("the journal has run out")


def _silently(log: Journal, callee: Any) -> Any:
    """What the call has printed or logged before an operator is not let out a second time."""
    if log.position > log.shown:
        return callee
    if type(callee) is not functools.partial and io_and_random.is_output(callee):
        return lambda *args, **kwargs: None
    return lightly(callee)


def in_python(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    log = journal.current()
    if log is None or not log.entries:
        return journal.under(None, function, *args, **kwargs)
    log.restart()
    outer, active.descend = active.descend, functools.partial(_silently, log)
    try:
        with _Consuming(log):
            return journal.under(None, _silently(log, function), *args, **kwargs)
    finally:
        active.descend = outer
