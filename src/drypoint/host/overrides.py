"""Notice the kernels that `torch.library` registers from Python, though torch tells nobody of them.

torch keeps a set of their names. A new one makes it longer, and one that goes takes its `_Entry` with it.
"""

import itertools
import weakref

from drypoint.host import internals
from drypoint.pytrace.sources import Source

# The dispatch keys that an operator on plain CPU tensors can pass through. The empty one is the default.
_CPU_KEYS = frozenset(
    """CPU CompositeImplicitAutograd CompositeExplicitAutograd CompositeExplicitAutogradNonFunctional Autograd
    AutogradCPU AutocastCPU ADInplaceOrView BackendSelect Conjugate Negative""".split()
) | {""}
_RECORDED_KEYS = ("", "CompositeImplicitAutograd", "Autograd", "AutogradCPU")  # a recording goes into these kernels


class _Entry(str):
    """A name in torch's set. It dies when its kernel is taken out, even if another follows."""

    number: int


_kernels = internals.PYTHON_KERNELS
_entries: dict[str, weakref.ref[_Entry]] = {}
_numbers = itertools.count()
_latest: dict[int, str] = {}  # by the length of the set, what the latest look found. A removal clears it.


def _number_of(name: str) -> int:
    """It is new for each registration under `name`, which is in the set."""
    if name not in _entries or (entry := _entries[name]()) is None:
        entry = _Entry(name)
        entry.number, _entries[name] = next(_numbers), weakref.ref(entry, lambda _: _latest.clear())
        if name in _kernels:  # unless the collector has just freed its library
            _kernels.discard(name)
            _kernels.add(entry)
    return entry.number


def overridden_operator() -> str:
    """One of torch's own operators that has a kernel in Python for the CPU. Empty if there is none."""
    found = _latest.get(len(_kernels))
    return _look_again() if found is None else found


def still_overridden(name: str) -> Source:
    """The test that `overridden_operator` gives `name`. It runs no Python while the set is unchanged."""
    latest = Source("{0}({1})", _latest.get, Source("len({0})", _kernels))
    label = "torch's operators have the same kernels"
    return Source("{0} is {1} or {2}({0}, {1})", latest, name, lambda *_: overridden_operator() == name, label=label)


def _look_again() -> str:
    names = [name[:] for name in list(_kernels)]  # plain copies, which keep no entry alive
    parts = [name.split("/") for name in names]
    found = [f"aten::{name}" for space, name, key in parts if space == "aten" and key in _CPU_KEYS]
    _latest.clear()
    _latest[len(names)] = first = min(found, default="")
    for name in names:
        _number_of(name)
    return first


def recorded_kernels(operator: str) -> str:
    """A text that changes when `operator` gains, loses or changes a composite or autograd kernel in Python."""
    names = [f"{operator.replace('::', '/')}/{key}" for key in _RECORDED_KEYS]
    numbers = [_number_of(name) for name in names if name in _kernels]
    return f"{numbers} {internals.dispatch_table(operator)}" if numbers else ""
