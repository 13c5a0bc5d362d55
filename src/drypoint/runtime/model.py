"""A loaded archive, called on NumPy arrays."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from drypoint.ir.edit import given_symbols
from drypoint.ir.signature import InputKind
from drypoint.ir.sizes import symbols
from drypoint.runtime.arrays import adopt, from_raw, raw_view
from drypoint.runtime.callbacks import Operators
from drypoint.runtime.entry import Entry
from drypoint.runtime.format.archive import Archive
from drypoint.runtime.format.safetensors import Stored
from drypoint.runtime.generation.choice import Sampler
from drypoint.runtime.generation.loop import generate
from drypoint.runtime.generation.settings import read_settings
from drypoint.runtime.native.arenas import OutOfMemory
from drypoint.runtime.ports import Port, input_ports, output_ports
from drypoint.runtime.programs import Program
from drypoint.runtime.state import State

_SMALL = 64 << 10  # bytes. A smaller weight is kept for `state_dict`, even if no call reads it.


class _Loaded(NamedTuple):
    """What all the copies of a model share."""

    entries: Mapping[str, Entry]
    extra_files: Mapping[str, bytes]
    threads: int


class Model:
    """A loaded archive, or one of its entry points. `runtime.load` makes one.

    Call it as the original was called, with arrays for tensors. If it has several entry points, call `model[name]`.
    Threads may call it at once. Calls that use the same changing state take turns.
    """

    __module__ = "drypoint.runtime"

    def __init__(self, loaded: _Loaded, state: State, names: Sequence[str]) -> None:
        self._loaded, self._state, self._names = loaded, state, tuple(names)
        self._parts = {name: Model(loaded, state, [name]) for name in names} if len(names) > 1 else {}
        self._addresses = [] if self._parts else self._entry.addresses(state)

    @property
    def _entry(self) -> Entry:
        if self._parts:
            listed = ", ".join(map(repr, self._names))
            raise TypeError(f"the model has the entry points {listed}; choose one, as in model[{self._names[0]!r}]")
        return self._loaded.entries[self._names[0]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self._entry
        try:
            outputs = entry.run(self._state, self._addresses, *entry.checker.check(args, kwargs, adopt))
            return entry.interface.result(outputs, classes=False)
        except MemoryError as error:
            raise OutOfMemory(str(error)) from None

    def _flat(self, leaves: list[Any]) -> list[Any]:
        """From the leaves of the arguments to the outputs of the graph."""
        return self._entry.run(self._state, self._addresses, *self._entry.checker.check_leaves(leaves, adopt))

    def keys(self) -> tuple[str, ...]:
        """The names of the entry points. A program that was saved by itself is "forward"."""
        return self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> "Model":
        """One entry point. It shares this model's state."""
        if name not in self._names:
            raise KeyError(f"there is no entry point {name!r}; choose from {', '.join(map(repr, self._names))}")
        return self._parts.get(name, self)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The leaves of the arguments, in order."""
        return input_ports(self._entry.ports, self._entry.interface)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The leaves of the result, in order."""
        return output_ports([type for type, _ in self._entry.executable.plan.outputs], self._entry.interface)

    @property
    def ranges(self) -> dict[str, tuple[int, int | None]]:
        """The least and the greatest value of each named size in `inputs` and `outputs`. None is no limit."""
        shapes = tuple(type.shape for type, _ in self._entry.executable.plan.outputs)
        return {each.name: (each.low, each.high) for each in (*given_symbols(self._entry.ports), *symbols(shapes))}

    @property
    def extra_files(self) -> Mapping[str, bytes]:
        """What was given to `save` as `extra_files`."""
        return self._loaded.extra_files

    def generate(
        self,
        ids: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yield the new tokens one by one, the end token included, from a file made with `--task generate`.

        A setting that is None is as the checkpoint has it. Each answer has its own cache, so several may run at once.

        Args:
            ids: The prompt's tokens, as a flat list or array. For Whisper, samples of sound.
            max_new_tokens: The most to yield.
            temperature: 0 takes the likeliest token each time.
            top_k: Draw only from this many of the likeliest tokens. 0 is all.
            top_p: Draw only from the fewest tokens whose probabilities add up to this.
            seed: Makes the draws repeatable.

        Raises:
            InputError: The prompt is not one that the model takes, or the cache is full before the answer ends.
        """
        settings = read_settings(self.extra_files)
        return generate(self, settings, ids, max_new_tokens, Sampler(settings, temperature, top_k, top_p, seed))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Parameters and persistent buffers by name: copies of those that calls change, read-only views of the rest.

        Large weights that no entry point reads are missing. Where entry points have one name for different tensors,
        the later ones are `entry/name`.
        """
        found: dict[str, np.ndarray] = {}
        arrays: dict[str | None, np.ndarray] = {}  # by their names in the file
        with self._state.turn():
            for label in self._names:
                entry = self._loaded.entries[label]
                for number, raw in sorted(entry.arrays(self._state).items()):
                    spec, stored = entry.specs[number], entry.names[number]
                    if spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and spec.persistent):
                        if stored not in arrays:
                            changes = stored in self._state.arrays
                            arrays[stored] = from_raw(raw.copy() if changes else raw.view(), entry.dtypes[number])
                            arrays[stored].flags.writeable = changes
                        for name in (str(spec.target), *spec.aliases):
                            if found.setdefault(name, arrays[stored]) is not arrays[stored]:
                                found[f"{label}/{name}"] = arrays[stored]
        return found

    def reset(self) -> None:
        """Put the state of all entry points back as the file has it, and start the random numbers again."""
        self._state.reset()

    def manual_seed(self, seed: int) -> None:
        """From here on the model draws what it would draw in PyTorch after `torch.manual_seed(seed)`."""
        self._state.seed(operator.index(seed))

    def copy(self) -> "Model":
        """A model with its own state, which starts as this one's is now. It shares the weights and the code."""
        return Model(self._loaded, self._state.copy(), self._names)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        if id(self._state) not in memo:  # entry points that are copied together go on sharing their state
            memo[id(self._state)] = self._state.copy()
        return Model(self._loaded, memo[id(self._state)], self._names)

    def __reduce__(self) -> Any:
        raise TypeError("a Model cannot be pickled: load the archive again; `mmap=True` shares its weights")

    def __repr__(self) -> str:
        calls = {name: f"({', '.join(self._loaded.entries[name].interface.arguments)})" for name in self._names}
        shown = "".join(f" {name}{call}" if self._parts else call for name, call in calls.items())
        return f"<drypoint.runtime.Model{shown}, {self._loaded.threads} thread(s)>"


def open_model(
    archive: Archive, programs: Mapping[str, Program], threads: int, operators: Operators, objects: Mapping[str, Any]
) -> Model:
    """Bind the programs to the archive's weights. Those that none of them reads take up no memory."""
    stored, read, changing = dict[str, Stored](), set[str | None](), set[str]()
    for program in programs.values():
        graph, names = program.code.ports, program.names
        stored |= {
            program.stored.stored_name(k): v for k, v in program.stored.weights(graph, program.interface).items()
        }
        read |= {names[number] for number in program.code.inputs_read()}
        changing |= {name for name, port in zip(names, graph.inputs) if name and port.value in graph.mutations}
    read |= changing
    unread = {name for name, tensor in stored.items() if name not in read and len(tensor.data) >= _SMALL}
    archive.fetch_weights(tensor for name, tensor in stored.items() if name not in unread)
    for name in unread:
        archive.discard(stored.pop(name))
    weights = {name: raw_view(tensor) for name, tensor in stored.items()}
    if unread and not archive.can_discard:
        weights = {name: array.copy() for name, array in weights.items()}
    constants: dict[str, int] = {}
    entries = {
        name: Entry(program, weights, changing, constants, threads, operators, objects)
        for name, program in programs.items()
    }
    loaded = _Loaded(entries, MappingProxyType(archive.extra_files()), threads)
    return Model(loaded, State({name: weights[name] for name in changing}), list(entries))
