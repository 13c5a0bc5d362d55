"""`drypoint export`."""

import argparse
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

import drypoint
from drypoint._files import replacing
from drypoint.backend.cross_compile import platforms
from drypoint.cli.array_files import read_inputs
from drypoint.cli.find_model import arguments, declared_names, find_model, parameters, unknown_input
from drypoint.cli.input_specs import Range, TensorSpec, parse_inputs, parse_ranges
from drypoint.cli.pt2 import SavedProgram, read_pt2
from drypoint.cli.terminal import CommandError, Progress, say, size_text
from drypoint.cli.verify import check
from drypoint.exporting import saving
from drypoint.exporting.program import ExportedProgram
from drypoint.host.dtypes import TO_TORCH
from drypoint.ir import sizes
from drypoint.ir.integers import is_quantised, precisions
from drypoint.ir.signature import GeneratorArgument, TensorArgument
from drypoint.runtime.format.archive import SOLE_ENTRY
from drypoint.system.libraries import runs_native_code

_Inputs = dict[str, Any]


class _Exported(NamedTuple):
    """What goes in the file. `check` compares the file with eager, within a tolerance, and gives the errors."""

    programs: Mapping[str, ExportedProgram]
    files: Mapping[str, str]
    check: Callable[[BinaryIO, float | None], list[float]]


def main(options: argparse.Namespace) -> None:
    specs, progress = parse_inputs(options.inputs + options.input), Progress()
    _require_fitting_options(options, specs)
    output = os.path.realpath(os.path.expanduser(options.output))
    if (os.path.exists(output) and not os.path.isfile(output)) or not os.path.isdir(os.path.dirname(output)):
        raise CommandError(f"{options.output} is a folder, a pipe or a device, or is in a folder that does not exist")
    overrides = (text.rpartition("=") for text in options.precision or ())
    precision = {path: None if name == "float" else name for path, _, name in overrides}
    progress(f"loading {options.model}")
    if options.model.endswith(".pt2"):
        model, given = read_pt2(options.model), None
    else:
        model, given = find_model(options.model, options.hf_class, options.hf_dtype, specs)

    progress("exporting")
    if isinstance(model, SavedProgram):
        exported = _convert(model, precision)
    elif options.task == "generate":
        from drypoint.cli.hub.generation import Generator  # the modules of `hub` import transformers

        generator = Generator(model, options.model.removeprefix("hf:"), options.max_length, precision)
        exported = _Exported(generator.programs, generator.files, generator.check)
    else:
        exported = _export_call(options, model, given, specs, precision)
    graphs = [program.graph for program in exported.programs.values()]
    if any(precision.values()) and not any(map(is_quantised, graphs)):
        warnings.warn("nothing was quantised: no layer with a precision is large enough to gain", stacklevel=1)
    targets = options.target and ",".join(options.target).split(",")
    with replacing(output) as unchecked, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "drypoint: the program runs on torch's kernels")  # the last line says so
        lean = {name: saving.without_unread_weights(program) for name, program in exported.programs.items()}
        saving.write(lean.get(SOLE_ENTRY, lean), unchecked, targets, progress, exported.files)
        progress("checking against eager PyTorch")
        errors = exported.check(unchecked, options.tolerance)
    agreement = f"checked against eager at {len(errors)} size(s), the largest error is {max(errors):.1e}"
    if used := precisions(graphs[0]):
        agreement += f" ({max(errors):.2%}) in {' and '.join(used)}"
    if not runs_native_code():
        agreement += ". That was the graph on torch's kernels: the machine code was not run, as this system runs none"
    elif not any(where.runs_here for where in platforms(targets, graphs[0])):
        agreement += ". That was the graph compiled here: the file's machine code is for others, and was not run"
    print(f"wrote {options.output}, {size_text(os.path.getsize(output))}; {agreement}")


def _require_fitting_options(options: argparse.Namespace, specs: _Inputs) -> None:
    if options.task and not options.model.startswith("hf:"):
        raise CommandError("--task is for Hugging Face models, which are named as in hf:NAME or hf:FOLDER")
    if options.model.endswith(".pt2") and (specs or options.dim or options.example):
        raise CommandError(f"{options.model} has its own inputs and ranges; give no INPUT, --dim or --example")
    if options.task and specs:
        raise CommandError(f"--task {options.task} chooses the inputs; leave out {', '.join(specs)}")
    if options.task == "generate" and (options.dim or options.example):
        raise CommandError("--task generate takes neither --dim nor --example; --max-length sets the cache's capacity")
    if options.max_length and options.task != "generate":
        raise CommandError("--max-length is for --task generate; limit another size with --dim, as in --dim seq=1:512")


def _convert(saved: SavedProgram, precision: dict[str, str | None]) -> _Exported:
    module, example = saved.module, saved.cases[0]
    try:
        program = drypoint.export(module, (), example, dynamic_shapes=saved.dynamic_shapes, precision=precision)
    except drypoint.ConstraintError:  # the file's assertions rule out some sizes in its ranges
        program = drypoint.export(module, (), example, dynamic_shapes=saved.open_shapes, precision=precision)
    program.interface.positional = tuple(example)
    return _Exported({SOLE_ENTRY: program}, {}, lambda file, most: check(module, program, file, saved.cases, most))


def _export_call(
    options: argparse.Namespace, model: Any, given: Any, specs: _Inputs, precision: dict[str, str | None]
) -> _Exported:
    """One call of the model. `given` is the example that came with it."""
    files: dict[str, str] = {}
    if not specs and options.model.startswith("hf:"):
        from drypoint.cli.hub import embedding, inputs

        name = options.model.removeprefix("hf:")
        if options.task == "embed":
            specs, (model, files) = parse_inputs(inputs.TOKENS), embedding.embedder(model, name)
        else:
            usual = inputs.usual_inputs(model, name)
            say(f"the inputs are {' '.join(usual)}")
            specs = parse_inputs(usual)
    if not specs and given is None:
        raise CommandError("give the model's inputs, such as input_ids=i64[batch,seq]")
    ranges = parse_ranges(options.dim, specs)
    if given is not None and not isinstance(given, dict):
        given = dict(zip([*(specs or parameters(model)), *(f"arg{n}" for n in range(len(given)))], given))
    given = (given or {}) | {k: torch.tensor(v) for k, v in read_inputs(options.example, list(specs)).items()}
    example = _inputs(specs, _example_sizes(specs, ranges, given), given) if specs else given
    program = _export(model, example, specs, ranges, precision)
    _require_inputs_read(model, program)
    if getattr(model, "training", False) and _has_state(program):
        warnings.warn("the model is in training mode; for inference, return model.eval()", stacklevel=1)
    cases = [example, *(_inputs(specs, other, {}) for other in _other_sizes(program, specs))]
    return _Exported({SOLE_ENTRY: program}, files, lambda file, most: check(model, program, file, cases, most))


def _require_inputs_read(model: Any, program: ExportedProgram) -> None:
    """Refuse a tensor that only `**kwargs` took in and that nothing read: eager ignores it too, so the two agree."""
    graph, interface = program.graph, program.interface
    read = {value.name for value in (*graph.results(), *(value for node in graph.nodes for value in node.inputs))}
    paths = [(name, path) for name, tree in interface.arguments.items() for path in tree.paths(name)]
    by_keyword = interface.call_spec.in_spec.children[1].keys
    for (name, path), spec in zip(paths, interface.user_inputs):
        swallowed = name == path and name in by_keyword and name not in declared_names(model)
        if swallowed and isinstance(spec.arg, TensorArgument) and spec.arg.name not in read:
            raise unknown_input(name, declared_names(model))


def _has_state(program: ExportedProgram) -> bool:
    return bool(program.graph.mutations) or any(
        isinstance(spec.arg, GeneratorArgument) for spec in program.interface.signature.input_specs
    )


def _example_sizes(specs: _Inputs, ranges: dict[str, Range], given: _Inputs) -> dict[str, int]:
    """Those of the given examples; else a small batch, and lengths that convolutions and pools fit in."""
    found = {}
    for name, spec in specs.items():
        if isinstance(spec, TensorSpec):
            for axis, size in enumerate(spec.shape):
                if isinstance(size, str) and name in given and given[name].ndim == len(spec.shape):
                    found[size] = given[name].shape[axis]
                elif isinstance(size, str):
                    low, high = ranges[size]
                    usual = max(low or 0, 2 if axis == 0 else 32 if len(spec.shape) > 3 else 8)
                    found.setdefault(size, usual if high is None else min(usual, high))
    return found


def _inputs(specs: _Inputs, values: dict[str, int], given: _Inputs) -> _Inputs:
    """Integers and bools are 0 or 1, with each row starting on 1: that suits indices, labels and masks alike."""
    generator, inputs = torch.Generator().manual_seed(0), dict(specs)
    for name, spec in specs.items():
        if isinstance(spec, TensorSpec):
            dtype, shape = TO_TORCH[spec.dtype], [values[n] if isinstance(n, str) else n for n in spec.shape]
            tensor = torch.randn(shape, generator=generator)
            if not (dtype.is_floating_point or dtype.is_complex):
                tensor = tensor > -0.7
                torch.atleast_1d(tensor)[..., :1] = True
            inputs[name] = given.get(name, tensor).to(dtype)
            if list(inputs[name].shape) != shape:
                raise CommandError(f"the example for {name} has the shape {list(inputs[name].shape)}, not {shape}")
    return inputs


def _export(
    model: Any, example: _Inputs, specs: _Inputs, ranges: dict[str, Range], precision: dict[str, str | None]
) -> ExportedProgram:
    args, kwargs = arguments(model, example)

    def attempt(dims: dict[str, Any]) -> ExportedProgram:
        shapes = [
            {axis: dims[n] for axis, n in enumerate(spec.shape) if isinstance(n, str)}
            if isinstance(spec, TensorSpec)
            else None
            for spec in map(specs.get, example)
        ]
        declared = (tuple(shapes) if args else dict(zip(example, shapes))) if dims else None
        return drypoint.export(model, args, kwargs, dynamic_shapes=declared, precision=precision)

    def named(limits: dict[str, Range]) -> dict[str, Any]:
        return {name: drypoint.Dim(name, min=low, max=high) for name, (low, high) in limits.items()}

    try:
        program = attempt(named(ranges))
    except drypoint.ConstraintError:  # the limits that the user left open are those that the code allows
        narrowed = dict(ranges)
        for name, size in _dims(attempt({name: drypoint.Dim.DYNAMIC(*r) for name, r in ranges.items()}), specs):
            (low, high), (least, most) = narrowed[name], sizes.bounds(size)
            low = max(low or 1, int(least)) if ranges[name][0] is None else low
            narrowed[name] = low, int(min(most, high or most)) if ranges[name][1] is None and most < math.inf else high
        program = attempt(named(narrowed))
    program.interface.positional = tuple(example)
    return program


def _dims(program: ExportedProgram, specs: _Inputs) -> list[tuple[str, sizes.Size]]:
    """What each named size has become in the graph."""
    tensors = [spec for spec in specs.values() if isinstance(spec, TensorSpec)]
    ports = program.graph.inputs[len(program.graph.inputs) - len(tensors) :]
    pairs = [pair for spec, port in zip(tensors, ports) for pair in zip(spec.shape, port.value.shape)]
    return [(name, size) for name, size in pairs if isinstance(name, str)]


def _other_sizes(program: ExportedProgram, specs: _Inputs) -> list[dict[str, int]]:
    """The smallest, and some that are just past the example's."""
    symbols = {name: symbol for name, size in _dims(program, specs) for symbol in sizes.symbols(size)}
    smallest = {name: max(symbol.low, 1) for name, symbol in symbols.items()}
    larger = {name: min(symbol.hint + 3, symbol.high or symbol.hint + 3) for name, symbol in symbols.items()}
    return [smallest, larger] if symbols else []
