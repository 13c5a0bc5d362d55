"""Notice the kernels that `torch.library` registers from Python, though torch tells nobody of them.

torch keeps a set of their names. A new one makes it longer, and one that goes takes its `_Entry` with it.
"""

import itertools
import weakref

from drypoint.host import internals

_MISSED = -1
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
_length, _overridden = _MISSED, ""  # those of the latest look at the set


def _note_removal(_: object) -> None:
    global _length
    _length = _MISSED


def _number_of(name: str) -> int:
    """It is new for each registration under `name`, which is in the set."""
    if name not in _entries or (entry := _entries[name]()) is None:
        entry = _Entry(name)
        entry.number, _entries[name] = next(_numbers), weakref.ref(entry, _note_removal)
        if name in _kernels:  # unless the collector has just freed its library
            _kernels.discard(name)
            _kernels.add(entry)
    return entry.number


def overridden_operator() -> str:
    """One of torch's own operators that has a kernel in Python for the CPU. Empty if there is none."""
    return _overridden if len(_kernels) == _length else _look_again()


def _look_again() -> str:
    global _length, _overridden
    names = [name[:] for name in list(_kernels)]  # plain copies, which keep no entry alive
    parts = [name.split("/") for name in names]
    found = [f"aten::{name}" for space, name, key in parts if space == "aten" and key in _CPU_KEYS]
    _length, _overridden = len(names), min(found, default="")
    for name in names:
        _number_of(name)
    return _overridden


def recorded_kernels(operator: str) -> str:
    """A text that changes when `operator` gains, loses or changes a composite or autograd kernel in Python."""
    names = [f"{operator.replace('::', '/')}/{key}" for key in _RECORDED_KEYS]
    numbers = [_number_of(name) for name in names if name in _kernels]
    return f"{numbers} {internals.dispatch_table(operator)}" if numbers else ""
