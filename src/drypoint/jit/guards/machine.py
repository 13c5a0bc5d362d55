"""Load the native entry, test it against Python, and make functions of tables. Where it fails, Python does its work."""

import array
import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

import torch

from drypoint.backend import compiled_text
from drypoint.host import internals
from drypoint.jit.guards import instructions as words
from drypoint.jit.guards.assembler import ROOTS, Table
from drypoint.jit.guards.instructions import Opcode
from drypoint.jit.guards.interpreter_code import entry_text
from drypoint.pytrace.sources import Guard, Source, compile_guards, items
from drypoint.runtime.native.elf import Library
from drypoint.system.collector import paused
from drypoint.system.libraries import LoadError, function_address

Matcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_FAST_CALL = 0x80  # METH_FASTCALL
_NEWEST = (3, 14)
_DTYPE_NUMBERS = 128
_VERSION_OFFSET = object.__basicsize__ + 8  # in a dict, after its length


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_void_p))


class Machine:
    """The loaded code. It is never unloaded, since the functions that it has made may outlive this object."""

    def __init__(self) -> None:
        self._libraries = internals.native_libraries()
        self._torch = self._libraries[0]
        self._library = Library(compiled_text(entry_text), self._external)
        self._definition = _MethodDef(b"native_entry", self._library.symbols[words.ENTRY], _FAST_CALL, None)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        self._cpu = self._torch[f"{words.TORCH}device_type_cpu"]()
        self.dtype_numbers = {
            dtype: self._torch[f"{words.TORCH}dtype_{name}"]()
            for name, dtype in vars(torch).items()
            if type(dtype) is torch.dtype and hasattr(self._torch, f"{words.TORCH}dtype_{name}")
        }
        by_number = {number: dtype for dtype, number in self.dtype_numbers.items()}
        self._dtypes = tuple(by_number.get(number, object()) for number in range(_DTYPE_NUMBERS))
        handle_offset, keys_offset, keys = internals.tensor_offsets()
        self._header = {
            words.ROOTS: len(ROOTS),
            words.EXCEPTION: id(Exception),
            words.INT: id(int),
            words.TYPE_OFFSET: _type_offset(),
            words.HANDLE_OFFSET: handle_offset,
            words.KEYS_OFFSET: keys_offset,
            words.VERSIONED: id(dict) if _dicts_have_versions() else 0,
            words.VERSION_OFFSET: _VERSION_OFFSET,
            words.DTYPES: id(self._dtypes),
            **dict(enumerate((id(False), id(True)), words.BOOLS)),
            **dict(enumerate((id(torch.Tensor), id(torch.nn.Parameter)), words.CLASSES)),
            **dict(enumerate(keys, words.KEYS)),
        }
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _external(self, name: str) -> int:
        private = {words.WRAP: internals.WRAP_SYMBOL, words.REQUIRES_GRAD: internals.REQUIRES_GRAD_SYMBOL}
        name = private.get(name, name)
        homes = [] if name.startswith("Py") else [found for found in self._libraries if hasattr(found, name)]
        return function_address(name, homes[0] if homes else None)

    def function(self, table: Table, result: int) -> Matcher:
        """It follows `table`, and then returns what the word `result` stands for."""
        trail = array.array("q", [id(None)]) * (2 * (table.registers + words.AHEAD))
        large = table.registers > words.FEW_REGISTERS
        header = self._header | {words.REGISTERS: table.registers, words.TRAIL: trail.buffer_info()[0] * large}
        data = array.array("q", [header[word] for word in range(words.HEADER)]) + table.words
        data.extend((Opcode.RETURN | 1 << 8, result))
        return self._new_function(ctypes.addressof(self._definition), (bytearray(data), tuple(table.kept), trail), None)

    def empty(self, table: Table, dtype: torch.dtype, shape: Any, strides: Any) -> int:
        """The word for a new tensor. `shape` and `strides` are tuples, or sources of them."""
        return table.emit(Opcode.EMPTY, *map(table.operand, (shape, strides, self.dtype_numbers[dtype], self._cpu)))


def _type_offset() -> int:
    offset, sample = object.__basicsize__ - 8, Machine
    if ctypes.c_int64.from_address(id(sample) + offset).value != id(type(sample)):
        raise LookupError("an object's class is not where it used to be")
    return offset


def _dicts_have_versions() -> bool:
    """Whether every change gives a dict a tag that no dict has had (PEP 509). From 3.13 on, it does not."""
    if sys.version_info >= (3, 13):
        return False
    sample, tags = type("Sample", (), {})(), []
    names = vars(sample)

    def note(mapping: dict[str, Any]) -> None:
        tags.append(ctypes.c_uint64.from_address(id(mapping) + _VERSION_OFFSET).value)

    for turn in range(40):  # enough for the interpreter to specialise the store
        sample.attribute = turn
        note(names)
        names["item"] = turn
        note(names)
        del names["item"]
        note(names)
    note(copy := names.copy())
    return len(set(tags)) == len(tags) and 0 not in tags and copy == names


def guarded(guards: Sequence[Guard]) -> Table:
    """A table that returns the number of the first guard that fails, and else goes on."""
    table = Table()
    with paused():
        for number, guard in enumerate(guards):
            table.owner = number
            table.test(guard.test)
    return table


def _matcher(loaded: Machine, guards: Sequence[Guard], wanted: Source) -> Matcher:
    table = guarded(guards)
    return loaded.function(table, table.operand(wanted))


def matcher(guards: Sequence[Guard], wanted: Source) -> Matcher:
    """As `compile_guards`, but native if it can be."""
    loaded = machine()
    return _matcher(loaded, guards, wanted) if loaded else compile_guards(guards, wanted)


@functools.cache
def machine() -> Machine | None:
    """None on a Python or a torch that the entry was not made for, or where it does not do just what Python does."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > _NEWEST:
        return None
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the table's objects are borrowed under the GIL
        return None
    try:
        with internals.undisturbed():
            loaded = Machine()
            tests = (_reads_as_python_does, _allocates)
            return loaded if all(internals.without_transforms(test, loaded) for test in tests) else None
    except (LoadError, LookupError, AttributeError, OSError, RuntimeError, TypeError):
        return None


def _reads_as_python_does(loaded: Machine) -> bool:
    base = torch.empty(2, 3, dtype=torch.float32, device="cpu")
    samples = [base, base.t(), base[1:], base.double(), base.to("meta"), torch.nn.Parameter(base), {}]
    tensor, other = Source("args[0]"), Source("kwargs[{0}]", "other")
    tests = [
        Source("{0}.is_cpu is {1}.is_cpu", tensor, other),
        Source("{0}.dtype is {1}.dtype", tensor, other),
        Source("{0}.shape == {1}.shape", tensor, other),
        Source("{0}.stride() == {1}.stride()", tensor, other),
        Source("{0}.requires_grad is {1}.requires_grad", tensor, other),
        Source("type({0}) is type({1})", tensor, other),
    ]
    guards = [Guard(test, None, 0) for test in tests]
    wanted = items([Source(f"{{0}}.{part}", tensor) for part in ("data_ptr()", "shape[1]", "stride(0)")])
    native, python = _matcher(loaded, guards, wanted), compile_guards(guards, wanted)
    calls = [(None, (a,), {"other": b}) for a in samples for b in (a, base)]
    counts = [*map(sys.getrefcount, samples)]
    return all(native(*call) == python(*call) for call in calls) and counts == [*map(sys.getrefcount, samples)]


def _allocates(loaded: Machine) -> bool:
    table = Table()
    made = loaded.function(table, loaded.empty(table, torch.int16, (2, 3), (1, 2)))(None, (), {})
    expected = torch.empty_strided((2, 3), (1, 2), dtype=torch.int16)
    if type(made) is not torch.Tensor or sys.getrefcount(made) != sys.getrefcount(expected):
        return False
    facts = [(t.shape, t.stride(), t.dtype, t.device, internals.dispatch_keys(t)) for t in (made, expected)]
    return facts[0] == facts[1]
