"""The code that runs a plan: what `Executable` and `Frame` do in Python, generated from the same `Layout`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from drypoint.backend.c_library.arguments import check_arguments, parameters_of
from drypoint.backend.c_library.arithmetic import Evaluator, is_outside
from drypoint.backend.c_library.memory import MAX_BYTES, memory_for, release
from drypoint.backend.c_library.state import Tensors, kind_word
from drypoint.backend.c_library.tables import Kernels, Table
from drypoint.backend.c_library.threads import HANDLE
from drypoint.backend.c_library.writer import (
    ADDRESS,
    BLOCK_WORDS,
    CPU,
    DATA,
    ERROR,
    KIND,
    SHAPE,
    SIZE,
    TENSOR_WORDS,
    THREADS,
    Library,
    Routine,
)
from drypoint.codegen.llvm.builder import Index, Int, Pointer
from drypoint.ir import plan as words
from drypoint.ir.dtypes import DType
from drypoint.ir.edit import given_symbols
from drypoint.ir.graph import Graph
from drypoint.ir.plan import ALIGNMENT, BindStep, Plan
from drypoint.ir.signature import GeneratorArgument, Interface
from drypoint.ir.sizes import Symbol, hint, product
from drypoint.runtime.constants import constant_keys, without_constants
from drypoint.runtime.entry import failure
from drypoint.runtime.format.code import Code

_PAGE = 4096


class Compiled(NamedTuple):
    """An entry point, with its code for each of the library's CPUs.

    `function` is its name in C. `names` has, for each input of the graph, its name in the file if it is stored.
    """

    name: str
    function: str
    graph: Graph
    interface: Interface
    names: Sequence[str | None]
    code: Sequence[Code]


class Temporaries:
    """The blocks that all entry points share, since a handle makes one call at a time: one for each stage of a run."""

    def __init__(self, library: Library, entries: Sequence[Compiled]) -> None:
        stages = 1 + max(len(code.plan.late) for entry in entries for code in entry.code)
        self.scratch, self.stages = library.reserve_block(), [library.reserve_block() for _ in range(stages)]


class _Output(NamedTuple):
    """An output's words in a handle. The `spare` block serves while the caller gives the other back as an input."""

    shape: int
    block: int
    spare: int


class EntryWriter:
    """Writes the functions of one entry point. Its frame, symbols and outputs have one place for all CPUs."""

    def __init__(self, library: Library, entry: Compiled, tensors: Tensors, temporaries: Temporaries) -> None:
        self._library, self._entry, self._tensors, self._temporaries = library, entry, tensors, temporaries
        self._frame = library.reserve(8 * (1 + max(code.plan.words for code in entry.code))) - HANDLE
        self._first_output = self._frame + words.HEADER + len(entry.graph.inputs)
        self._types = [type for type, _ in entry.code[0].plan.outputs]
        self._outputs = [
            _Output(library.reserve(8 * len(type.shape)), library.reserve_block(), library.reserve_block())
            for type in self._types
        ]
        given = [symbol.name for symbol in given_symbols(entry.graph)]
        names = dict.fromkeys([*given, *(name for code in entry.code for name in code.plan.late)])
        self._symbols = {name: word for word, name in enumerate(names, library.reserve(8 * len(names)))}
        self._runs: list[str] = []  # for each CPU

    def _word_of(self, symbol: Symbol) -> int:
        return self._symbols[symbol.name]

    def add_cpu(self, code: Code, prefix: str, constants: dict[str, int]) -> str:
        """Write the code for the next CPU, whose object has its symbols under `prefix`. Gives the routine to open it.

        `constants` has the words of those that other entry points compute for that CPU, by key. This adds its own.
        """
        library, keys = self._library, constant_keys(code, self._entry.names)
        places = {word: constants[key] for word, key in keys.items() if key in constants}
        plan = without_constants(code, places)
        places |= {word: library.reserve(hint(region.sizes[0])) for word, region in plan.constants.items()}
        constants |= {key: places[word] for word, key in keys.items()}
        kernels = Kernels(library, prefix, code)

        k = Routine(library, library.unused_name("open"))
        self._fill_frame(k, plan, places)
        if plan.setup:
            table = kernels.load(k, plan.setup, plan.setup_arena, {})
            k.attempt(self._write_stage(table, -1))
            table.run(k, self._frame, k.address(k.model + table.word))
            for block in (self._temporaries.scratch, self._temporaries.stages[0]):
                release(k, k.model + block)
        table = kernels.load(k, plan.steps, plan.arena, plan.late)
        for number, output in enumerate(plan.outputs):
            table.layout.stage(output).outputs.append(number)
        self._runs.append(self._write_run(plan, table))
        return k.succeed()

    def _fill_frame(self, k: Routine, plan: Plan, constants: Mapping[int, int]) -> None:
        """Give the frame the words that no call changes."""
        frame, read = k.model + self._frame, set[int]().union(*(code.inputs_read() for code in self._entry.code))
        k.put(frame + HANDLE, k.model)
        k.put(frame + words.STATUS_ADDRESS, frame + words.STATUS)
        k.put(frame + words.PARALLEL, Pointer(k, "@parallel", DType.u8))
        k.put(frame + words.THREADS, (k.model + THREADS).load_index())
        for number, (spec, name) in enumerate(zip(self._entry.interface.signature.ports, self._entry.names)):
            if isinstance(spec.arg, GeneratorArgument):
                k.put(frame + (words.HEADER + number), k.model + self._tensors.generator)
            elif name is not None and number in read:
                k.put(frame + (words.HEADER + number), self._tensors.address(k, name))
        for word, place in constants.items():
            k.put(frame + word, k.model + place)
            if word in plan.constants and (data := plan.constants[word].data):
                k.libc("ptr", "memcpy", k.model + place, k.data(self._library.store(data)), len(data))

    def _write_stage(self, table: Table, number: int) -> str:
        """The routine that fills in the sizes known after step `number`, or at the start for -1, and finds memory."""
        k, stage = Routine(self._library, self._library.unused_name("stage")), table.layout.stages[number]
        frame, held, value = k.model + self._frame, k.local(len(stage.sizes)), Evaluator(k, self._word_of)
        values = [value(size) for size in stage.sizes]
        shapes = {output: [value(size) for size in self._types[output].shape] for output in stage.outputs}
        lengths = {n: value(product(self._types[n].shape) * self._types[n].dtype.itemsize) for n in stage.outputs}
        regions = {word: _largest(k, [values[i] for i in numbers]) for word, numbers in stage.regions.items()}
        scratch = _largest(k, [values[i] for i in stage.scratch])
        too_large = value.is_wrong | k.test(
            _largest(k, [scratch, *regions.values(), *lengths.values()]), "sgt", MAX_BYTES
        )
        k.fail_if(too_large, "can't allocate memory: at these sizes the program needs more than there can be")

        starts = {}
        used: Index = 0
        for word, size in regions.items():
            starts[word], used = used, used + _round_up(size, ALIGNMENT)
        address = memory_for(k, self._temporaries.stages[list(table.layout.stages).index(number)], used)
        for word, start in starts.items():
            k.put(frame + word, address + start)
        stride = k.max(_round_up(scratch, _PAGE), (frame + words.SCRATCH_STRIDE).load_index() if number >= 0 else 0)
        k.put(
            frame + words.SCRATCH, memory_for(k, self._temporaries.scratch, (k.model + THREADS).load_index() * stride)
        )
        k.put(frame + words.SCRATCH_STRIDE, stride)
        for output, shape in shapes.items():
            for axis, size in enumerate(shape):
                k.put(k.model + (self._outputs[output].shape + axis), k.max(size, 0))
            k.put(k.model + (self._first_output + output), memory_for(k, self._outputs[output].block, lengths[output]))
        table.fill(k, stage, values, held)
        return k.succeed()

    def _write_run(self, plan: Plan, table: Table) -> str:
        k = Routine(self._library, self._library.unused_name("run"))
        first = k.address(k.model + table.word)
        k.attempt(self._write_stage(table, -1))
        start = [k.scalar(first)]
        with k.repeat(start) as leave:
            status = table.run(k, self._frame, start[0].index)
            leave(k.test(status, "sge", 0))
            start[0] = k.scalar(words.BREAK - status)  # unless it is a pause, a long loop has taken a break
            for number, step in enumerate(plan.steps):
                if isinstance(step, BindStep):
                    with k.when(k.test(status, "eq", -1 - number), start):
                        self._bind(k, plan, step)
                        if number in table.layout.stages:
                            k.attempt(self._write_stage(table, number))
                        start[0] = k.scalar(first + 8 * table.layout.starts[number + 1])
        texts = ["", *(str(failure(plan, number + 1)) for number in range(len(plan.checks)))]
        message = k.data((k.table(map(self._library.store_text, texts)) + status).load_index())
        k.fail_if(k.test(status, "ne", 0), "%s", message)
        return k.succeed()

    def _bind(self, k: Routine, plan: Plan, step: BindStep) -> None:
        region = (k.model + (self._frame + step.address.word)).load_pointer(DType.u8)
        found = (region + Evaluator(k, self._word_of)(step.address.offset)).to(DType.i64).load_index()
        k.fail_if(is_outside(k, found, step.symbol), "%s", str(failure(plan, -1)))
        k.put(k.model + self._word_of(step.symbol), found)

    def write_function(self) -> None:
        """Write what users call, once every CPU has been added."""
        entry = self._entry
        k = Routine(self._library, entry.function, "ptr %model, ptr %inputs, ptr %outputs", "i32")
        inputs, outputs = Pointer(k, "%inputs", DType.i64), Pointer(k, "%outputs", DType.i64)
        parameters = parameters_of(entry.graph, entry.interface)
        k.return_if(k.is_null(k.model), "i32 1")
        for name, pointer, tensors in (("inputs", inputs, parameters), ("outputs", outputs, self._outputs)):
            if tensors:
                k.fail_if(k.is_null(pointer), "%s is NULL, but must point to %lld tensors", name, len(tensors))
        addresses = check_arguments(k, inputs, entry.graph, entry.interface, self._word_of)
        for parameter, address in zip(parameters, addresses):
            if parameter.port is not None:
                k.put(k.model + (self._frame + words.HEADER + parameter.port), address)
        for output in self._outputs:
            _move_aside(k, output, addresses)
        for number, run in enumerate(self._runs):
            with k.when(k.test((k.model + CPU).load_index(), "eq", number)):
                k.attempt(run)
        for number, (output, type) in enumerate(zip(self._outputs, self._types)):
            tensor = outputs + TENSOR_WORDS * number
            k.put(tensor + DATA, (k.model + (self._first_output + number)).load_index())
            k.put(tensor + KIND, kind_word(type.dtype, len(type.shape)))
            k.put(tensor + SHAPE, k.model + output.shape)
        k.put(k.model + ERROR, 0)
        k.succeed()


def _move_aside(k: Routine, output: _Output, inputs: Sequence[Int]) -> None:
    """If an input lies in the block of an output, swap that with its spare."""
    block, spare = k.model + output.block, k.model + output.spare
    start, size = (block + ADDRESS).load_index(), (block + SIZE).load_index()
    is_input = k.literal(False, DType.bool)
    for address in inputs:
        is_input |= k.test(address - start, "ult", size)
    with k.when(is_input):
        first, second = block.load(BLOCK_WORDS), spare.load(BLOCK_WORDS)
        block.store(second)
        spare.store(first)


def _largest(k: Routine, values: Sequence[Index]) -> Index:
    """0 if there are none, or all are negative."""
    known: Index = max([0, *(value for value in values if isinstance(value, int))])
    return functools.reduce(k.max, [value for value in values if isinstance(value, Int)], known)


def _round_up(value: Index, unit: int) -> Index:
    return (value + (unit - 1)) // unit * unit
