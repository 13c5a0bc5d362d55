"""Rules for NumPy. What it computes from constants is a constant, so it really runs, once, while the call is recorded.

An array from outside the call is guarded by its contents if NumPy or Python reads it, and NumPy then gets a read-only
copy. If it only becomes a tensor, it is an input of the graph like any other.
"""

import contextlib
import copy
import functools
import math
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from drypoint._errors import Category
from drypoint.capture.rules.operators import ARRAY_MAKERS, operator_rule
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import Storage, is_generator_state
from drypoint.capture.tensors.tensor_reach import byte_range
from drypoint.capture.tracer import TorchTracer
from drypoint.host.tensors import apart, extent_of
from drypoint.ir import strides as layout
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.refusals import Unsupported
from drypoint.pytrace.rules.builtins import asks
from drypoint.pytrace.rules.io_and_random import drawn
from drypoint.pytrace.sources import MISSING, Source, items
from drypoint.pytrace.streams import STREAMS, Stream
from drypoint.pytrace.tracer import FAMILIES, Rule, rule
from drypoint.system import forks

_GUARDED_BYTES = 1 << 16
_CHANGES = 3  # of an array's contents, after which reading it is a graph break
_DISPATCHER = type(np.sum)
# These touch files or settings, or reach memory in ways that cannot be followed.
_IMPURE = frozenset(
    """fromfile tofile dump save savez savez_compressed savetxt load loadtxt genfromtxt memmap frombuffer from_dlpack
    resize setflags at nditer nested_iters shares_memory may_share_memory array2string array_repr array_str
    __repr__ __str__ __format__ __setstate__ __dlpack__ __buffer__ __getattribute__ __setattr__ __delattr__""".split()
)
_NOT_DRAWS = frozenset("seed shuffle set_state get_state spawn permuted".split())
_no_fork = forks.excluding_lock()

kinds.PINNED.add(_DISPATCHER)
kinds.SCALARS.update(type(np.dtype(code)) for code in "?bhilqBHILQefdFD")


def _notes(t: TorchTracer, key: Any) -> list[Any]:
    """A list that lasts as long as the recording."""
    if t.part(np, key) is MISSING:
        t.set_part(np, key, [])
    return t.part(np, key)


def _fingerprint(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, array.strides, array.tobytes()


def _contents(t: TorchTracer, array: np.ndarray) -> np.ndarray:
    """What C code may read in place of `array`."""
    if array.dtype.kind not in "biufc":
        t.refuse(f"a NumPy array of {array.dtype.name}", Category.NUMPY)
    if id(array) not in t.known:
        return array
    if t.part(array, _contents) is MISSING:
        source, found = t.known[id(array)], _fingerprint(array)
        if array.nbytes > _GUARDED_BYTES:
            t.refuse("reading a large NumPy array from outside the call", Category.NUMPY)
        if all(t.history.changed((source.key, _contents, number), hash(found)) for number in range(_CHANGES)):
            t.refuse("reading a NumPy array whose contents keep changing", Category.NUMPY)
        t.guard("{1}({0}) == {2}", source, _fingerprint, found, label="{0} has the same contents")
        t.set_part(array, _contents, frozen := array.copy("K"))
        frozen.flags.writeable = False
        t.final_checks[id(array)] = functools.partial(_require_unchanged, t, array)
    if t.reads is not None:
        t.note_read(_fingerprint(array), _fingerprint, array)
    return t.part(array, _contents)


def _first_byte(array: np.ndarray) -> int:
    return byte_range(array).start


def _require_unchanged(t: TorchTracer, array: np.ndarray) -> None:
    """NumPy has read a copy of `array`, so the call must change no tensor that shares the array's memory."""
    ports = t.inputs.ports.values()
    written = [port for port in ports if port.storage and port.storage.epoch and not is_generator_state(port.value)]
    if not (written and array.size):
        return
    own, only_the_array = byte_range(array), frozenset([0])
    starts, extents = [port.real.data_ptr() for port in written], [extent_of(port.real) for port in written]
    if not apart([own.start, *starts], [len(own), *extents], only_the_array):
        t.refuse("reading a NumPy array from outside the call, and changing a tensor on its memory,", Category.NUMPY)
    addresses = items([Source("{1}({0})", t.known[id(array)], _first_byte), *(port.address for port in written)])
    views = [port.storage.base for port in written if port.storage]
    spans = [layout.span(seen.shape, seen.strides) * seen.dtype.itemsize for seen in views]
    lengths, label = t.symbols.expressions((len(own), *spans)), "a NumPy array overlaps no tensor that is changed"
    t.guard("{1}({0}, {2}, {3})", addresses, apart, lengths, only_the_array, label=label)


protocols.READERS[np.ndarray] = _contents


def _is_plain(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    if type(value) in (list, tuple) or (isinstance(value, tuple) and type(value).__module__.startswith("numpy")):
        return all(map(_is_plain, value))
    number = isinstance(value, type) and (value in kinds.SCALARS or issubclass(value, np.generic))
    return number or type(value) is np.flatiter or kinds.is_constant(value)


def _on_constants(t: TorchTracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if any(map(t.is_early, args)) and (number := _on_changing_numbers(t, function, args, kwargs)) is not MISSING:
        return number
    if t.exports and not kwargs and len(args) == 1 and (number := _on_sizes(t, function, *args)) is not MISSING:
        return number
    args, kwargs = t.inspected(args), t.inspected(kwargs)
    if not all(type(x) is np.ufunc or _is_plain(x) for x in (*args, *kwargs.values())):
        t.refuse(f"NumPy's {name} on other things than numbers and arrays", Category.NUMPY)
    underflows = []

    def run() -> Any:
        with np.errstate(all="raise", under="call", call=lambda *report: underflows.append(report)):
            return function(*args, **kwargs)

    try:
        result = t.unwatched(run)
    except (FloatingPointError, Warning):
        t.refuse(f"NumPy's {name} giving a warning", Category.NUMPY)
    except ValueError as error:
        if "read-only" in str(error):
            t.refuse("changing a NumPy array from outside the call", Category.NUMPY)
        raise
    if underflows and not asks(t, _ignores_underflow):
        t.refuse(f"NumPy's {name} giving a warning", Category.NUMPY)
    if not (_is_plain(result) or hasattr(type(result), "__next__")):
        t.refuse(f"the {type(result).__name__} that NumPy's {name} gives", Category.NUMPY)
    if any((owner := alive()) is not None and owner.tobytes() != data for alive, data, _ in _notes(t, _as_tensor)):
        t.refuse("changing a NumPy array that a tensor shares", Category.NUMPY)
    return result


def _on_changing_numbers(t: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A schedule, such as `np.exp(-step / 50)` or `table[step]`, is worked out again before each call. Else MISSING."""
    args = tuple([x if t.is_early(x) else t.inspected(x) for x in args])
    if kwargs or not all(t.is_early(x) or _is_plain(x) for x in args):
        return MISSING
    args = tuple([x if t.is_early(x) else t.really(_private, x) for x in args])
    strict = functools.partial(_strictly, function)
    try:
        sample = t.unwatched(lambda: strict(*map(t.numbers.number, args)))
    except Exception:
        return MISSING
    if type(sample) not in kinds.VARYING:
        return MISSING
    return t.derived(t.really(functools.update_wrapper, strict, function, ("__name__",), ()), *args)


def _on_sizes(t: TorchTracer, function: Any, x: Any) -> Any:
    """An exported program has no NumPy to call, and gets Python's numbers in the place of NumPy's. Else MISSING."""
    if function is np.prod and type(x) in (list, *kinds.TUPLES):
        factors = list(t.iterable(x))
        if any(map(node_of, factors)) and all(t.class_of(factor) is int for factor in factors):
            return t.call(math.prod, factors)
    elif node_of(x) and (function is np.sqrt or (function in (np.ceil, np.floor) and t.class_of(x) is float)):
        return t.compute(float, t.compute(getattr(math, function.__name__), x))
    return MISSING


def _private(value: Any) -> Any:
    """A copy that nothing can change."""
    value = copy.deepcopy(value)
    if type(value) is np.ndarray:
        value.flags.writeable = False
    return value


def _ignores_underflow() -> bool:
    return np.geterr()["under"] == "ignore"


def _strictly(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with np.errstate(all="raise", under="ignore" if _ignores_underflow() else "raise"):
        return function(*args, **kwargs)


rule(np.ndarray.__len__)(lambda t, length, x: t.field(x, "shape")[0] if t.field(x, "ndim") else length(np.zeros(())))
rule(np.isscalar, np.round)(_on_constants)


def _as_tensor(t: TorchTracer, array: np.ndarray) -> torch.Tensor:
    """One that shares the array's memory."""
    if id(array) in t.known:
        source = Source("{1}({0})", t.known[id(array)], torch.from_numpy, label="{0}")
        return t.learn(t.really(torch.from_numpy, array), source)
    if min(array.strides, default=0) < 0:
        t.refuse("a tensor on a reversed NumPy array", Category.NUMPY)
    owner = array.base if type(array.base) is np.ndarray else array
    tensor = t.operate(lambda: t.recorder.constant(t.really(torch.from_numpy, array.copy("K"))))
    storage, alive = tensor.state.storage, weakref.ref(owner)
    if not array.flags.writeable:  # a part of one from outside
        _keep_apart(storage)
    for other, _, earlier in _notes(t, _as_tensor):
        if other() is owner:
            _keep_apart(storage, earlier)
    storage.before_write.append(lambda: None if alive() is None else _refuse_write())
    _notes(t, _as_tensor).append((alive, owner.tobytes(), storage))
    return tensor


def _refuse_write() -> None:
    raise Unsupported("changing a tensor that shares memory with a NumPy array", Category.NUMPY)


def _keep_apart(*storages: Storage) -> None:
    """Their memory is shared in eager, so they can be neither changed nor let out."""
    for storage in storages:
        storage.before_write.append(_refuse_write)
        storage.copy_of = storage


def _make_tensor(t: TorchTracer, function: Any, array: np.ndarray, args: Any, kwargs: dict[str, Any]) -> Any:
    """The real function, given a small array in place of `array`, tells the dtype and whether it copies."""
    sample = t.really(np.ones, (1,) * t.field(array, "ndim"), t.field(array, "dtype"))

    def blank(x: Any) -> Any:
        if issubclass(type(x), torch.Tensor):
            return t.really(torch.zeros, 0, dtype=t.get_attribute(x, "dtype"))
        return sample if x is array else t.inspected(x)

    like = t.really(function, *map(blank, args), **{name: blank(x) for name, x in kwargs.items()})
    shares, dtype, device, tracked = t.really(
        lambda: (like.data_ptr() == sample.ctypes.data, like.dtype, like.device, like.requires_grad)
    )
    if shares and not tracked:
        return _as_tensor(t, array)
    tensor = _as_tensor(t, array if shares or id(array) in t.known else array.copy("K"))
    return t.operate(lambda x: x.to(device, dtype, copy=not shares).detach().requires_grad_(tracked), tensor)


ARRAY_MAKERS[np.ndarray] = _make_tensor


def _bits(generator: Any) -> Any:
    """The bit generator, which holds the state, and which several generators may share."""
    return generator._bit_generator if type(generator) is np.random.RandomState else generator.bit_generator


def _state(generator: Any) -> Any:
    return (
        generator.get_state(legacy=False) if type(generator) is np.random.RandomState else generator.bit_generator.state
    )


def _set_state(generator: Any, state: Any) -> None:
    if type(generator) is np.random.RandomState:
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _catch_up(generator: Any, ahead: Any) -> None:
    _set_state(generator, _state(ahead))


def _are_equal(a: Any, b: Any) -> bool:
    """For two states of a generator, which are dicts with arrays in them."""
    if type(a) is dict:
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    return a.tobytes() == b.tobytes() if type(a) is np.ndarray else a == b


class _NumPyStream(Stream):
    def __init__(self, generator: Any) -> None:
        super().__init__(generator)
        self._start = _state(generator)

    @staticmethod
    @contextlib.contextmanager
    def lock(generator: Any) -> Iterator[None]:
        """Every draw takes it. Where NumPy's is not reentrant, setting the state under it could hang."""
        lock = _bits(generator).lock
        with _no_fork, lock if type(lock) is type(_no_fork) else contextlib.nullcontext():
            yield

    def take(self, copy: Any) -> bool:
        self._end = _state(copy)
        return self._move(self._start, self._end)

    def give_back(self) -> None:
        with self.lock(self.generator):
            self._move(self._end, self._start)

    def _move(self, old: Any, new: Any) -> bool:
        if is_old := _are_equal(_state(self.generator), old):
            _set_state(self.generator, new)
        return is_old


STREAMS[_catch_up] = _NumPyStream


def _claim_bits(t: TorchTracer, generator: Any) -> None:
    """Draws advance a copy of `generator`, so the call must get at its state in no other way."""

    def require_unread() -> None:
        if "state" in t.parts_met().get(id(bits), ()):
            t.refuse("reading the state of a NumPy generator that the call draws from", Category.NUMPY)

    bits = t.learn(_bits(generator), Source("{1}({0})", t.known[id(generator)], _bits, label="{0}.bit_generator"))
    t.compare(bits)
    if not t.first(bits, _claim_bits):
        t.refuse("drawing from two NumPy generators that share their bit generator", Category.NUMPY)
    t.final_checks[id(bits)] = require_unread


def _draw(t: TorchTracer, function: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Guards draw from a copy of the generator, and an effect brings the original up to it."""
    fixed, kwargs = t.inspected(tuple([x for x in args if not t.is_early(x)])), t.inspected(kwargs)
    if id(generator) not in t.known or not kinds.is_constant((*fixed, *kwargs.values())):
        t.refuse(f"NumPy's {function.__name__} on a new generator, or on other things than numbers,", Category.NUMPY)
    if (ahead := t.part(generator, _draw)) is MISSING:
        _claim_bits(t, generator)
        t.set_part(generator, _draw, ahead := t.really(copy.deepcopy, generator))
        t.register(ahead, Source("{1}({0})", t.known[id(generator)], copy.deepcopy, label="{0}"))
        t.effect(_catch_up, generator, ahead)
    found, source = drawn(t, functools.partial(function, **kwargs), ahead, args)
    if type(found) not in (int, float, np.ndarray):
        t.refuse(f"drawing a {type(found).__name__} from NumPy", Category.NUMPY)
    return t.policy.drawn_by_numpy(found, source)


@rule(torch.from_numpy)
def _from_numpy(t: TorchTracer, function: Any, array: Any) -> Any:
    """An export has only a stand-in for a random array."""
    return operator_rule(t, function, t.fixed(array) if type(array) in kinds.UNKNOWNS else array)


def _is_of_generator(function: Any) -> bool:
    name = getattr(function, "__qualname__", "")
    return name.startswith(("RandomState.", "Generator.")) and "numpy.random" in sys.modules


def is_numpy_draw(function: Any) -> bool:
    if not _is_of_generator(function) or (name := function.__name__) in _NOT_DRAWS or name[0] == "_":
        return False
    return any(vars(cls).get(name) is function for cls in (np.random.RandomState, np.random.Generator))


def _numpy_callable(function: Any) -> Rule | None:
    name, owner = getattr(function, "__name__", ""), getattr(function, "__objclass__", None)
    if _is_of_generator(function):
        return _draw if is_numpy_draw(function) else None
    module = getattr(owner or function, "__module__", None) or ""
    theirs = type(function) is np.ufunc or (module.partition(".")[0] == "numpy" and "random" not in module)
    settings = name.startswith(("set_", "seterr", "get_", "geterr", "_set", "_get", "_make_extobj"))
    return _on_constants if theirs and name not in _IMPURE and not settings else None


FAMILIES.append(_numpy_callable)
