"""Keep a graph's write-back of a whole tensor from undoing what another thread has written to it meanwhile.

No input is changed before a graph's last check. So one that the program changes earlier is copied, and the copy is
written over all of it at the end. Among threads, such a graph runs on a draft, and only what it has changed is merged.
"""

import ctypes
from typing import NamedTuple

import numpy as np
import torch

from drypoint.capture.tensors.memory import is_generator_state
from drypoint.host.tensors import extent_of
from drypoint.ir import sizes
from drypoint.ir import strides as layout
from drypoint.ir.graph import Graph, Input
from drypoint.ir.kernels import Loop, leaves
from drypoint.ir.plan import HEADER, Argument, Plan, Step, step_number

_FEW, _SMALL = 4, 1 << 16  # tensors, and bytes in each


class Writes(NamedTuple):
    """Among the inputs that are written back, the numbers of those that are `drafted`, and of those that are only
    `watched` through their versions. A run that writes to drafts alone `is_revocable`: it can simply be dropped."""

    drafted: list[int]
    watched: list[int]
    is_revocable: bool


def writes_of(graph: Graph, plan: Plan | None, may_go_stale: bool) -> Writes:
    """With no `plan`, nothing is drafted. A call that `may_go_stale` gets drafts of all its writes, if few."""
    values = [port.value for port in graph.inputs]
    written = {at for at, value in enumerate(values) if value in graph.mutations and not is_generator_state(value)}
    if plan and may_go_stale and len(written) <= _FEW and all(_is_small(graph.inputs[at]) for at in written):
        return Writes(sorted(written), [], True)
    late = [at for at in _written_back(graph, plan) if at in written] if plan else []
    if len(late) == len(written):
        return Writes(late, [], True)
    single = [at for at in late if sizes.product(values[at].shape) == 1]  # such as step counts: nothing to merge
    return Writes([at for at in late if at not in single], single, False)


def _is_small(port: Input) -> bool:
    span = layout.span(port.value.shape, port.strides or layout.dense(port.value.shape))
    return isinstance(span, int) and span * port.value.dtype.itemsize <= _SMALL


def _written_back(graph: Graph, plan: Plan) -> list[int]:
    """The numbers of the inputs that the plan reads in one step, and overwrites whole in a later one."""
    uses: dict[int, list[Step]] = {}
    for step in plan.steps:
        for word in {address.word for address in step.addresses} if type(step) is Step else ():
            uses.setdefault(word, []).append(step)  # type: ignore[arg-type]
    found = []
    for number, port in enumerate(graph.inputs):
        steps = uses.get(HEADER + number, [])
        if port.value in graph.mutations and len(steps) > 1:
            if _unread_elements(plan, steps[-1], HEADER + number) == sizes.product(port.value.shape):
                found.append(number)
    return found


def _unread_elements(plan: Plan, step: Step, word: int) -> sizes.Size | None:
    """How many elements a step stores at `word`, if it is a plain loop that loads none from there."""
    kernel = plan.kernels[step.kernel]
    if not isinstance(kernel, Loop) or kernel.reduced or kernel.serial:
        return None
    own = {Argument("memory", number) for number, address in enumerate(step.addresses) if address.word == word}
    if any(leaf.buffer in own for store in kernel.stores for leaf in leaves(store.value)):
        return None
    given = {step_number(position): value for position, value in enumerate(step.numbers)}
    return sizes.substitute(sizes.product(kernel.shape), lambda symbol: given.get(symbol, sizes.of(symbol)))


class Draft:
    """A copy of a tensor's memory, at `address`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        length = tensor.nbytes if tensor.is_contiguous() else extent_of(tensor)
        memory = (ctypes.c_char * length).from_address(tensor.data_ptr())
        bits = f"u{min(tensor.element_size(), 8)}"  # so that NaN equals NaN
        self._memory = np.frombuffer(memoryview(memory), bits)
        self._before = self._memory.copy()
        self._draft = self._before.copy()
        self.address = self._draft.ctypes.data

    @property
    def clashes(self) -> bool:
        """Whether another thread has changed an element that the graph has changed too."""
        theirs = self._memory != self._before
        return bool(theirs.any() and (theirs & (self._draft != self._before)).any())

    def merge(self) -> None:
        """Write the elements that the graph has changed to the tensor."""
        np.copyto(self._memory, self._draft, where=self._draft != self._before)
