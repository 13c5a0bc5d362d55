"""Rules for `torch.distributed`. An `all_reduce` is an operator of the graph that runs exactly once a call."""

import functools
from typing import Any

import torch
import torch.distributed as distributed

from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.tracer import NAMED

TARGET, EAGER_TARGET = "drypoint.all_reduce.default", "c10d.allreduce_.default"
_MODULE = "torch.distributed.distributed_c10d"
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("drypoint", "FRAGMENT")
    library.define("all_reduce(Tensor(a!) tensor, str reduction, str group) -> ()")
    library.impl("all_reduce", _reduce, "CPU")
    library.impl("all_reduce", torch.library.fallthrough_kernel, "Autograd")
    return library


def _reduce(tensor: torch.Tensor, reduction: str, group: str) -> None:
    distributed.all_reduce(tensor, getattr(distributed.ReduceOp, reduction), internals.process_group(group))


def _describe(reduction: Any, group: Any) -> tuple[str, str] | None:
    """Their names, if both have one."""
    group = distributed.group.WORLD if group is None else group
    reduction = distributed.ReduceOp.SUM if reduction is None else reduction
    names = [name for name in _REDUCTIONS if reduction == getattr(distributed.ReduceOp, name)]
    return (names[0], group.group_name) if names and isinstance(group, distributed.ProcessGroup) else None


def _all_reduce(t: TorchTracer, _: Any, tensor: Any, op: Any = None, group: Any = None, async_op: Any = False) -> None:
    names = asks(t, _describe, op, group)
    if names is None or t.truth(async_op) or t.get_attribute(tensor, "dtype").is_complex:
        t.refuse("this kind of all_reduce")
    t.really(_library)
    t.call(t.really(lambda: torch.ops.drypoint.all_reduce.default), tensor, *names)


if distributed.is_available():
    protocols.TRANSPARENT.add(distributed.ProcessGroup)  # guards ask again whatever a call learns of one
    kinds.SCALARS.add(distributed.ReduceOp.RedOpType)
NAMED[_MODULE, "all_reduce"] = _all_reduce
NAMED.update({(_MODULE, name): asks for name in ("get_rank", "get_world_size", "is_initialized", "get_backend")})
