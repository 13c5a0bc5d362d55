"""A loaded archive, called on NumPy arrays."""

import operator
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from drypoint._errors import ArchiveError, InputError
from drypoint.ir.dtypes import DType
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.plan import CheckKind, Plan, Step
from drypoint.ir.signature import CustomObjArgument, GeneratorArgument, InputKind, Interface
from drypoint.ir.sizes import evaluator
from drypoint.runtime.arrays import RAW, address_of, adopt, from_raw, raw_view, seeded_state, to_raw, write_back
from drypoint.runtime.callbacks import Host, Operators, Values, bind_operators, bind_values
from drypoint.runtime.format.archive import Archive
from drypoint.runtime.format.code import Code
from drypoint.runtime.native import threads as pools
from drypoint.runtime.native.arenas import OutOfMemory
from drypoint.runtime.native.executable import Executable


class Model:
    """Call it as the original was called, with arrays for tensors. `runtime.load` makes one.

    Threads may call it at once. Calls of a model that changes its state take turns.
    """

    __module__ = "drypoint.runtime"

    def __init__(
        self,
        archive: Archive,
        interface: Interface,
        code: Code,
        pool_code: bytes,
        threads: int,
        operators: Operators,
        objects: Mapping[str, Any],
    ) -> None:
        self._interface, self._threads, self._pool_code, self._seed = interface, threads, pool_code, 0
        self._checker = InputChecker(code.ports, interface)
        self._operators = bind_operators(code.plan, operators)
        self._values = bind_values(code.plan, Values(objects))
        self._specs, self._dtypes = interface.signature.ports, [port.value.dtype for port in code.ports.inputs]
        self._given = [number for number, spec in enumerate(self._specs) if spec.kind is InputKind.USER_INPUT]
        self._mutated = {number for number, port in enumerate(code.ports.inputs) if port.value in code.ports.mutations}
        self._saved = {name: raw_view(stored) for name, stored in archive.weights(code.ports, interface).items()}
        self._objects: list[Any] = []
        self._state = {
            number: self._initial(number, objects) for number in sorted({*range(len(self._specs))} - {*self._given})
        }
        self._stateful = not self._mutated.isdisjoint(self._state)
        self._addresses = [address_of(self._state[n]) if n in self._state else 0 for n in range(len(self._specs))]
        self._pool, self._lock = self._reserve_threads(), threading.RLock()
        self._executable = Executable(code.plan, code.image, self._addresses, self._pool.parallel, threads)
        self._pauses = any(type(step) is not Step for step in code.plan.steps)
        self._output_dtypes = [type.dtype for type, _ in code.plan.outputs]
        self._early_outputs = [
            (number, evaluator(code.plan.outputs[number][0].shape), RAW[self._output_dtypes[number]])
            for number in self._executable.layout.stages[-1].outputs
        ]

    def _initial(self, number: int, objects: Mapping[str, Any]) -> np.ndarray:
        spec = self._specs[number]
        if isinstance(spec.arg, GeneratorArgument):
            return seeded_state(self._seed)
        if isinstance(spec.arg, CustomObjArgument):
            if spec.target not in objects:
                advice = f"runtime.load(path, objects={{{spec.target!r}: ...}})"
                raise ArchiveError(f"the program holds a {spec.arg.class_fqn}, which no file can; give one: {advice}")
            self._objects.append(objects[str(spec.target)])
            return np.array(len(self._objects) - 1, np.int64)
        saved = self._saved[str(spec.target)]
        return saved.copy() if number in self._mutated else saved

    def _reserve_threads(self) -> pools.Pool:
        pool = pools.pool(lambda: self._pool_code)
        pool.reserve(self._threads)
        return pool

    def _turn(self) -> "threading.RLock":
        """After a fork, the parent's workers are gone, and so may be the thread that held the lock."""
        if not self._pool.is_current:
            with pools.lock():
                if not self._pool.is_current:
                    pool = self._reserve_threads()
                    self._executable.use_pool(pool.parallel)
                    self._lock, self._pool = threading.RLock(), pool
        return self._lock

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._interface.result(self._run(*self._checker.check(args, kwargs, adopt)), classes=False)
        except MemoryError as error:
            raise OutOfMemory(str(error)) from None

    def _flat(self, leaves: list[Any]) -> list[Any]:
        """From the leaves of the arguments to the outputs of the graph."""
        return self._run(*self._checker.check_leaves(leaves, adopt))

    def _run(self, given: list[Any], sizes: dict[str, int]) -> list[Any]:
        addresses, objects, inputs = self._addresses.copy(), self._objects.copy(), []
        for number, value in zip(self._given, given):
            if self._dtypes[number] is DType.obj:
                objects.append(value)
                inputs.append(np.array(len(objects) - 1, np.int64))
            else:
                if number in self._mutated:
                    self._require_writable(number, value, given)
                inputs.append(to_raw(value, self._dtypes[number]))
            addresses[number] = address_of(inputs[-1])
        outputs: list[Any] = [None] * len(self._output_dtypes)
        addresses += [0] * len(outputs)
        for number, shape, dtype in self._early_outputs:
            outputs[number] = np.empty(shape(sizes), dtype)
            addresses[len(self._specs) + number] = address_of(outputs[number])
        executable, turn = self._executable, self._turn()
        host = Host(executable.plan, self._operators, self._values, outputs, objects) if self._pauses else None
        if self._stateful:
            with turn:
                status = executable.run(addresses, self._threads, sizes, host)
        else:
            status = executable.run(addresses, self._threads, sizes, host)
        if status:
            raise failure(executable.plan, status)
        for number, value, raw in zip(self._given, given, inputs):
            if number in self._mutated and raw is not value and self._dtypes[number] is not DType.obj:
                write_back(value, raw, self._dtypes[number])
        return [
            objects[raw.item()] if dtype is DType.obj else from_raw(raw, dtype)
            for raw, dtype in zip(outputs, self._output_dtypes)
        ]

    def _require_writable(self, number: int, array: np.ndarray, given: list[Any]) -> None:
        name = self._specs[number].arg.name
        if not array.flags.writeable:
            raise InputError(f"{name}: the program changes it in place, so it must be a writable array, not read-only")
        if sum(isinstance(other, np.ndarray) and np.shares_memory(array, other) for other in given) > 1:
            raise InputError(f"{name}: the program changes it in place, so it may not share memory with another input")

    def state_dict(self) -> dict[str, np.ndarray]:
        """Parameters and persistent buffers by name: copies of those that calls change, read-only views of the rest."""
        found: dict[str, np.ndarray] = {}
        with self._turn():
            for number, raw in self._state.items():
                spec = self._specs[number]
                if spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and spec.persistent):
                    array = from_raw(raw.copy() if number in self._mutated else raw.view(), self._dtypes[number])
                    array.flags.writeable = number in self._mutated
                    found |= dict.fromkeys((str(spec.target), *spec.aliases), array)
        return found

    def reset(self) -> None:
        """Put the state back as the file has it, and start the random numbers again."""
        with self._turn():
            for number in self._mutated & self._state.keys():
                if (saved := self._saved.get(str(self._specs[number].target))) is not None:
                    self._state[number][...] = saved
            self.manual_seed(self._seed)

    def manual_seed(self, seed: int) -> None:
        """From here on the model draws what it would draw in PyTorch after `torch.manual_seed(seed)`."""
        with self._turn():
            self._seed = operator.index(seed)
            for number, state in self._state.items():
                if isinstance(self._specs[number].arg, GeneratorArgument):
                    state[...] = seeded_state(self._seed)

    def __reduce__(self) -> Any:
        raise TypeError("a Model cannot be copied or pickled: load the archive again; `mmap=True` shares its weights")

    def __repr__(self) -> str:
        return f"<drypoint.runtime.Model({', '.join(self._interface.arguments)}), {self._threads} thread(s)>"


def failure(plan: Plan, status: int) -> Exception:
    """`status` is what `Executable.run` gave."""
    if status < 0:
        return RuntimeError("a size that depends on the data is outside the range that the program allows")
    check = plan.checks[status - 1]
    if not check.error:
        problem = f"the archive has no native code for this input, where {check.message}"
        return RuntimeError(f"{problem}    # {check.location}\n  `drypoint.load` runs it on torch's kernels.")
    kind = IndexError if check.kind is CheckKind.INDEX_ERROR else RuntimeError
    return kind(check.message + (f"    # {check.location}" if check.location else ""))
