"""One entry point of a loaded archive. It holds no state, so all copies of a model share it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from drypoint._errors import ArchiveError, InputError
from drypoint.ir.dtypes import DType
from drypoint.ir.input_checks import InputChecker
from drypoint.ir.plan import CheckKind, Plan, Step
from drypoint.ir.signature import CustomObjArgument, GeneratorArgument, InputKind
from drypoint.ir.sizes import evaluator
from drypoint.runtime.arrays import RAW, address_of, from_raw, to_raw, write_back
from drypoint.runtime.callbacks import Host, Operators, Values, bind_operators, bind_values
from drypoint.runtime.constants import constant_keys, without_constants
from drypoint.runtime.native import threads as pools
from drypoint.runtime.native.executable import Executable
from drypoint.runtime.programs import Program
from drypoint.runtime.state import GENERATOR, State


class Entry:
    """A program's code, bound to the weights that stay as they are.

    `weights` are the file's tensors, of which calls overwrite those in `changing`. `constants` has the addresses of
    what the file's other entry points have computed at load, by key. This one adds its own.
    """

    def __init__(
        self,
        program: Program,
        weights: Mapping[str, np.ndarray],
        changing: Collection[str],
        constants: dict[str, int],
        threads: int,
        operators: Operators,
        objects: Mapping[str, Any],
    ) -> None:
        code, self.interface, self.names = program.code, program.interface, program.names
        self.ports, self._threads, self._pool_code = code.ports, threads, program.pool
        self.checker = InputChecker(code.ports, self.interface)
        self._operators = bind_operators(code.plan, operators)
        self._values = bind_values(code.plan, Values(objects))
        self.specs, self.dtypes = self.interface.signature.ports, [port.value.dtype for port in code.ports.inputs]
        self._given = [number for number, spec in enumerate(self.specs) if spec.kind is InputKind.USER_INPUT]
        self._mutated = {number for number, port in enumerate(code.ports.inputs) if port.value in code.ports.mutations}
        self._objects: list[Any] = []
        self._fixed: dict[int, np.ndarray] = {}
        self._state_keys: dict[int, str] = {}
        for number, (spec, name) in enumerate(zip(self.specs, self.names)):
            if isinstance(spec.arg, GeneratorArgument):
                self._state_keys[number] = GENERATOR
            elif name is not None and name in changing:
                self._state_keys[number] = name
            elif name is not None and name in weights:
                self._fixed[number] = weights[name]
            elif isinstance(spec.arg, CustomObjArgument) and spec.kind is not InputKind.USER_INPUT:
                self._fixed[number] = self._hold(str(spec.target), spec.arg, objects)
        self._stateful = not code.inputs_read().isdisjoint(self._state_keys)
        self._pool = self._reserve_threads()
        keys = constant_keys(code, self.names)
        found = {word: constants[key] for word, key in keys.items() if key in constants}
        plan, inputs = without_constants(code, found), self._addresses(self._fixed)
        self.executable = Executable(plan, code.image, inputs, self._pool.parallel, threads, found)
        constants |= {
            keys[word]: address for word, address in self.executable.constant_addresses.items() if word in keys
        }
        self._pauses = any(type(step) is not Step for step in plan.steps)
        self._output_dtypes = [type.dtype for type, _ in plan.outputs]
        self._early_outputs = [
            (number, evaluator(plan.outputs[number][0].shape), RAW[self._output_dtypes[number]])
            for number in self.executable.layout.stages[-1].outputs
        ]

    def _hold(self, target: str, arg: CustomObjArgument, objects: Mapping[str, Any]) -> np.ndarray:
        if target not in objects:
            advice = f"runtime.load(path, objects={{{target!r}: ...}})"
            raise ArchiveError(f"the program holds a {arg.class_fqn}, which no file can; give one: {advice}")
        self._objects.append(objects[target])
        return np.array(len(self._objects) - 1, np.int64)

    def arrays(self, state: State) -> dict[int, np.ndarray]:
        """The inputs of the graph that the caller does not give, by position. Weights that are left out are missing."""
        return self._fixed | {number: state.arrays[key] for number, key in self._state_keys.items()}

    def addresses(self, state: State) -> list[int]:
        return self._addresses(self.arrays(state))

    def _addresses(self, arrays: Mapping[int, np.ndarray]) -> list[int]:
        return [address_of(arrays[number]) if number in arrays else 0 for number in range(len(self.specs))]

    def _reserve_threads(self) -> pools.Pool:
        pool = pools.pool(lambda: self._pool_code)
        pool.reserve(self._threads)
        return pool

    def _use_new_pool(self) -> None:
        """After a fork, the parent's workers are gone."""
        with pools.lock():
            if not self._pool.is_current:
                pool = self._reserve_threads()
                self.executable.use_pool(pool.parallel)
                self._pool = pool

    def run(self, state: State, addresses: list[int], given: list[Any], sizes: dict[str, int]) -> list[Any]:
        """The outputs of the graph. `addresses` are those for `state`; `given` and `sizes` come from the checker."""
        addresses, objects, inputs = addresses.copy(), self._objects.copy(), []
        suspects = given if self._mutated and not _plainly_apart(given) else []
        for number, value in zip(self._given, given):
            if self.dtypes[number] is DType.obj:
                objects.append(value)
                inputs.append(np.array(len(objects) - 1, np.int64))
            else:
                if number in self._mutated:
                    self._require_writable(number, value, suspects)
                inputs.append(to_raw(value, self.dtypes[number]))
            addresses[number] = address_of(inputs[-1])
        outputs: list[Any] = [None] * len(self._output_dtypes)
        addresses += [0] * len(outputs)
        for number, shape, dtype in self._early_outputs:
            outputs[number] = np.empty(shape(sizes), dtype)
            addresses[len(self.specs) + number] = address_of(outputs[number])
        executable = self.executable
        if not self._pool.is_current:
            self._use_new_pool()
        host = Host(executable.plan, self._operators, self._values, outputs, objects) if self._pauses else None
        if self._stateful:
            with state.turn():
                status = executable.run(addresses, self._threads, sizes, host)
        else:
            status = executable.run(addresses, self._threads, sizes, host)
        if status:
            raise failure(executable.plan, status)
        for number, value, raw in zip(self._given, given, inputs):
            if number in self._mutated and raw is not value and self.dtypes[number] is not DType.obj:
                write_back(value, raw, self.dtypes[number])
        return [
            objects[raw.item()] if dtype is DType.obj else from_raw(raw, dtype)
            for raw, dtype in zip(outputs, self._output_dtypes)
        ]

    def _require_writable(self, number: int, array: np.ndarray, suspects: list[Any]) -> None:
        name = self.specs[number].arg.name
        if not array.flags.writeable:
            raise InputError(f"{name}: the program changes it in place, so it must be a writable array, not read-only")
        if sum(isinstance(other, np.ndarray) and np.shares_memory(array, other) for other in suspects) > 1:
            raise InputError(f"{name}: the program changes it in place, so it may not share memory with another input")


def _plainly_apart(given: list[Any]) -> bool:
    """Whether the arrays are contiguous and none overlaps the next, which is quicker than comparing each pair."""
    end = 0
    for array in sorted([each for each in given if isinstance(each, np.ndarray)], key=address_of):
        start = address_of(array)
        if start < end or not array.flags.c_contiguous:
            return False
        end = start + array.nbytes
    return True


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
