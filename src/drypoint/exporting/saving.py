"""An `ExportedProgram` to and from a `.dry` archive."""

import contextlib
import dataclasses
import enum
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from drypoint._errors import ArchiveError, InputError
from drypoint._files import writing
from drypoint.backend.cross_compile import entry_for, platforms
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.sharing import SharedTensors, alone, share
from drypoint.exporting.transform.interface import assemble
from drypoint.host import opaque
from drypoint.host.dtypes import FROM_TORCH, TO_TORCH
from drypoint.ir import ops
from drypoint.ir.calls import Call
from drypoint.ir.edit import copied, host_calls
from drypoint.ir.graph import Graph, Input, IRError, Value
from drypoint.ir.input_checks import leaves_of_call
from drypoint.ir.parser import parse_graph
from drypoint.ir.printer import print_graph
from drypoint.ir.signature import (
    ConstantArgument,
    CustomObjArgument,
    Foreign,
    InputKind,
    Interface,
    TensorArgument,
)
from drypoint.ir.trees import class_name
from drypoint.ir.value_objects import VALUE_OBJECT, value_in_file
from drypoint.runtime.callbacks import needs_torch, operator_name
from drypoint.runtime.format.archive import (
    SOLE_ENTRY,
    Archive,
    EntryPoint,
    File,
    SavedEntry,
    is_weight,
    naming,
    write_archive,
)
from drypoint.runtime.format.interface import to_data
from drypoint.runtime.format.safetensors import Stored

Programs = ExportedProgram | Mapping[str, ExportedProgram]
_FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_NUMBERS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}


def save(
    program: Programs,
    file: File,
    *,
    targets: str | Iterable[str] | None = None,
    extra_files: Mapping[str, bytes | str] | None = None,
) -> None:
    """Write `program` as one archive, which `drypoint.runtime` runs with only NumPy.

    A path is replaced at once or not at all, and keeps its permissions. The same program always gives the same bytes.
    If some operators have no native code, a warning names them: such a file runs only after `drypoint.load`.

    Args:
        program: What `export` or `trace` gave, with real weights, or a dict of such programs by the names of their
            entry points. Tensors that came from one tensor of a model are stored once, and state is shared.
        file: A path, or a file open for writing bytes.
        targets: The CPUs to carry code for: any of "avx512", "avx2", "x86_64" and "aarch64". "default" is the first
            two on x86-64 and the last on Arm. A program that gains by a CPU's integer or bfloat16 dot products gets
            code for those too. The code is for this system, and from macOS for Linux. Name another alone, as in
            "windows", or with a CPU, as in "linux-avx2". With none, the code is built when the file is loaded.
        extra_files: Contents to carry along, such as a tokenizer, by file name. Text is stored as UTF-8.
    """
    write(program, file, targets, lambda stage: None, extra_files)


def write(
    saved: Programs,
    file: File,
    targets: Any,
    progress: Callable[[str], None],
    extra_files: Mapping[str, bytes | str] | None = None,
) -> None:
    programs, extra = _by_name(saved), {name: _contents(name, data) for name, data in (extra_files or {}).items()}
    if not isinstance(file, str | os.PathLike) and (not hasattr(file, "write") or hasattr(file, "encoding")):
        raise TypeError(f"expected a path, or a file opened in binary mode, not a {type(file).__name__}")
    for program in programs.values():
        program.validate()
    targets = list(targets) if isinstance(targets, Iterator) else targets
    asked = [where for program in programs.values() for where in platforms(targets, program.graph)]
    called = {node.attrs["target"] for program in programs.values() for node in host_calls(program.graph)}
    if on_torch := sorted(filter(needs_torch, called)):
        names = ", ".join(map(operator_name, on_torch))
        advice = "`drypoint.load` runs this archive; `drypoint.runtime` does only if it is given them in `ops`"
        warnings.warn(f"drypoint.save: these operators need torch: {names}. {advice}.", stacklevel=3)
    is_named = isinstance(saved, Mapping)
    shared = share(programs) if is_named else alone(SOLE_ENTRY, programs[SOLE_ENTRY])
    weights, entries = _stored_weights(programs, shared), []
    with writing(file) if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as out:
        for name, program in programs.items():
            described, (text, graph) = to_data(program.interface, describe_constant), _as_stored(program)
            frozen, code = {key for key, stored in shared.names[name].items() if stored not in shared.changing}, []
            for where in dict.fromkeys(asked):
                progress(f"compiling {name if is_named else 'the program'} for {where.label} {where.target.name}")
                code.append(entry_for(graph, program.interface, where, frozen, shares=len(programs) > 1))
            label = name if is_named else None
            entries.append(SavedEntry(label, described, text, shared.names[name], _stored_examples(program), code))
        progress("writing")
        write_archive(out, entries, weights, extra)


def _by_name(saved: Programs) -> Mapping[str, ExportedProgram]:
    programs = saved if isinstance(saved, Mapping) else {SOLE_ENTRY: saved}
    if not programs:
        raise ValueError("drypoint.save got an empty dict; give it at least one program")
    for name, program in programs.items():
        if not isinstance(program, ExportedProgram):
            raise TypeError(f"drypoint.save takes what drypoint.export returns, not a {type(program).__name__}")
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of an entry point is a string that is not empty, not {name!r}")
    return programs


def _contents(name: str, data: bytes | str) -> bytes:
    if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name an extra file; use up to 100 letters, digits, '_', '.' and '-'")
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def _as_stored(program: ExportedProgram) -> tuple[str, Graph]:
    """The graph's text, and the graph that this gives back. The code is then that of the graph which the file holds."""
    text = print_graph(dataclasses.replace(program.graph, inputs=[Input(port.value) for port in program.graph.inputs]))
    try:
        graph = parse_graph(text)
        program.interface.verify(graph)
    except IRError as error:
        raise ArchiveError(f"the graph holds something that a file cannot: {error}") from None
    return text, graph


def without_unread_weights(program: ExportedProgram) -> ExportedProgram:
    """The same program, less the parameters and buffers that it does not read. It shares the rest."""
    read = {value.name for value in program.inputs_read()}
    specs = [spec for spec in program.graph_signature.input_specs if not is_weight(spec) or spec.arg.name in read]
    graph, names = copied(program.graph, Graph), {spec.arg.name for spec in specs}
    graph.inputs = [port for port in graph.inputs if port.value.name in names]
    lean = ExportedProgram(graph, assemble(graph, program.interface, specs), {}, {}, program.example_inputs)
    lean.traces = program.traces
    for spec in lean.state_specs:
        lean.adopt(spec, program.state(spec))
    return lean


def _stored(name: str, tensor: torch.Tensor) -> Stored:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device: load weights into the program before saving it")
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
    return Stored(FROM_TORCH[tensor.dtype], tuple(tensor.shape), data)


def _stored_weights(programs: Mapping[str, ExportedProgram], shared: SharedTensors) -> dict[str, Stored]:
    whole = set()
    for name, program in programs.items():
        values, ports = _read_whole(program.graph), zip(program.graph_signature.ports, program.graph.inputs)
        whole |= {
            shared.names[name][str(spec.target)] for spec, port in ports if is_weight(spec) and port.value in values
        }
    return {name: _stored(name, tensor)._replace(table=name not in whole) for name, tensor in shared.tensors.items()}


def _read_whole(graph: Graph) -> set[Value]:
    """The values that are used other than by picking some of their rows."""
    found = set(graph.results())
    for node in graph.nodes:
        if (call := Call.of(node)) and call.body:
            inside = _read_whole(call.body)
            found.update(value for value, port in zip(node.inputs, call.body.inputs) if port.value in inside)
        else:
            found.update(node.inputs[1:] if node.op is ops.gather else node.inputs)
    return found


def _stored_examples(program: ExportedProgram) -> dict[str, Stored] | None:
    """None unless the program has them, and they are all data."""
    interface, examples = program.interface, {}
    try:
        leaves = leaves_of_call(interface.arguments, interface.positional, *(program.example_inputs or ((), {})))
    except InputError:
        return None
    for number, (spec, leaf) in enumerate(zip(interface.user_inputs, leaves)):
        if isinstance(spec.arg, ConstantArgument):
            continue
        tensor = torch.tensor(leaf, dtype=_NUMBERS[type(leaf)], device="cpu") if type(leaf) in _NUMBERS else leaf
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.dtype is torch.complex128:
            return None
        examples[str(number)] = _stored(spec.arg.name, tensor)
    return examples


def load(file: File, *, verify: bool = False, objects: Mapping[str, Any] | None = None) -> Any:
    """The program in an archive, with its own copy of the weights. None of the file's code is run, then or later.

    If a dict of programs was saved, this gives such a dict. Its programs share their weights and their state.

    Args:
        file: A path, or a file open for reading bytes.
        verify: Check the weights against their SHA-256, not against the quicker CRC-32 that each load uses.
        objects: The opaque reference objects that the program held, by name. They can also be put in
            `program.constants` later.

    Raises:
        ArchiveError: The file is damaged, foreign or too new.
    """
    with naming(file):
        archive = Archive(file, verify=verify)
        programs, tensors = {}, dict[str, torch.Tensor]()
        for name, entry in archive.entry_points().items():
            interface = entry.interface(revive_constant)
            graph, weights = entry.graph(interface), {}
            for target, stored in entry.weights(graph, interface).items():
                if (key := entry.stored_name(target)) not in tensors:
                    tensors[key] = _tensor(stored)
                    archive.discard(stored)
                weights[target] = tensors[key]
            state_dict, others = _state(weights, interface, objects or {})
            programs[name] = ExportedProgram(graph, interface, state_dict, others, _examples(entry, interface))
        return programs if archive.is_named else programs[SOLE_ENTRY]


def _tensor(stored: Stored) -> torch.Tensor:
    try:
        tensor = torch.empty(stored.shape, dtype=TO_TORCH[stored.dtype], device="cpu")
    except RuntimeError as error:
        raise ArchiveError(f"a tensor of shape {list(stored.shape)} cannot be made: {error}") from None
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = stored.data
    return tensor


def _state(
    weights: Mapping[str, torch.Tensor], interface: Interface, objects: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    state_dict: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for spec in interface.signature.input_specs:
        if is_weight(spec):
            tensor = weights[str(spec.target)]
            if spec.kind is InputKind.PARAMETER:
                differentiable = tensor.is_floating_point() or tensor.is_complex()
                tensor = torch.nn.Parameter(tensor, spec.requires_grad and differentiable)
            persistent = spec.kind is InputKind.PARAMETER or (spec.kind is InputKind.BUFFER and spec.persistent)
            for name in (str(spec.target), *spec.aliases):
                (state_dict if persistent else others)[name] = tensor
        elif isinstance(spec.arg, CustomObjArgument) and spec.target in objects:
            others[str(spec.target)] = objects[str(spec.target)]
    return state_dict, others


def _examples(entry: EntryPoint, interface: Interface) -> Any:
    if (examples := entry.examples(interface)) is None:
        return None
    for number, spec in enumerate(interface.user_inputs):
        if isinstance(examples[number], Stored):
            tensor = _tensor(examples[number])
            examples[number] = tensor if isinstance(spec.arg, TensorArgument) else tensor.item()
    return interface.call_spec.in_spec.unflatten(examples)


# Constants among a program's arguments and results that are no Python literals, as text for a file, and back.
#
# Reading imports nothing, and calls only the constructors of registered value types. What cannot be rebuilt stays a
# `Foreign`, which an argument matches by its class and its `repr`.


_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def describe_constant(value: Any) -> Foreign:
    if opaque.is_opaque_value_type(type(value)) and not isinstance(value, enum.Enum):
        try:
            return Foreign(VALUE_OBJECT, opaque.text_of(value))
        except TypeError as error:
            raise ArchiveError(str(error)) from None
    text = repr(value)
    if f"{id(value):x}" in text.lower():
        problem = f"the program has {text} among its constant arguments or results, and no file can hold that"
        raise ArchiveError(f"{problem}. Export a function that neither takes nor returns it.")
    return Foreign(class_name(type(value)), text)


def revive_constant(stored: Foreign) -> Any:
    if stored.type == VALUE_OBJECT:
        return value_in_file(stored.text, opaque.value_of)
    return next((value for value in _candidates(stored) if (class_name(type(value)), repr(value)) == stored), stored)


def _candidates(stored: Foreign) -> list[Any]:
    module, _, path = stored.type.partition(":")
    cls: Any = sys.modules.get(module)
    for name in path.split("."):
        cls = getattr(cls, "__dict__", {}).get(name)
    if any(cls is named for named in _NAMED):
        return [vars(torch).get(stored.text.removeprefix("torch."))]
    if isinstance(cls, enum.EnumType):
        return list(cls)
    with contextlib.suppress(ValueError, RuntimeError):
        if cls is complex:
            return [complex(stored.text)]
        if cls is torch.device:
            return [torch.device(":".join(re.findall(r"=['\"]?(\w+)", stored.text)))]
    return [..., NotImplemented]
