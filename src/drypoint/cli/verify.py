"""Compare an archive, as it will be run, with the model that it came from."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch

from drypoint import runtime
from drypoint._errors import InputError
from drypoint.cli.find_model import arguments
from drypoint.cli.terminal import CommandError
from drypoint.execution.accuracy import (
    as_array,
    difference,
    float_tolerance,
    integer_tolerance,
    is_float,
    relative_error,
)
from drypoint.exporting import saving
from drypoint.exporting.program import ExportedProgram
from drypoint.ir.edit import host_calls
from drypoint.runtime.format.archive import SOLE_ENTRY
from drypoint.runtime.ports import output_names
from drypoint.system.libraries import runs_native_code


class Judge:
    """Measures a result's error, as a share of eager's largest value, or if quantised, of its L2 norm."""

    def __init__(self, programs: Collection[ExportedProgram], tolerance: float | None) -> None:
        graphs = [program.graph for program in programs]
        self._quantised = integer_tolerance(graphs)
        self._tolerance = max(self._quantised, float_tolerance(graphs)) if tolerance is None else tolerance

    def __call__(self, actual: np.ndarray, expected: np.ndarray, name: str, fix: str) -> float:
        """The error, if it is within the tolerance. `fix` is the advice for a quantised program."""
        measure, whole = (_quantised_error, "norm") if self._quantised else (difference, "largest value")
        error = measure(actual, expected)
        if not error <= self._tolerance:
            problem = f"{name} differs from eager by {error:.1e} of its {whole}; the tolerance is {self._tolerance:.0e}"
            raise CommandError(f"nothing was written: {problem}" + (f". {fix}" if self._quantised else ""))
        return error


def load_saved(file: BinaryIO, programs: Collection[ExportedProgram]) -> tuple[Any, Callable[[torch.Tensor], Any]]:
    """The file's entry points by name, and the function that copies a tensor into what they take."""
    if runs_native_code() and not any(host_calls(program.graph) for program in programs):
        return runtime.load(file), lambda tensor: as_array(tensor.clone())
    loaded = saving.load(file)
    named = loaded if isinstance(loaded, dict) else {SOLE_ENTRY: loaded}
    return {name: program.module() for name, program in named.items()}, torch.clone


def check(
    model: Any, program: ExportedProgram, file: BinaryIO, cases: Sequence[dict[str, Any]], tolerance: float | None
) -> list[float]:
    """For each case, the largest error. After the first, a case is passed over if the program is not for its sizes."""
    entries, convert = load_saved(file, [program])
    saved, judge = entries[SOLE_ENTRY], Judge([program], tolerance)
    structure, errors = program.interface.call_spec.out_spec, list[float]()
    for case in cases:
        tensors = {name: value for name, value in case.items() if isinstance(value, torch.Tensor)}
        (saved if isinstance(saved, runtime.Model) else torch).manual_seed(0)
        copies = {name: convert(tensor) for name, tensor in tensors.items()}
        try:
            actual = saved(**case | copies)
        except InputError:
            if errors:
                continue
            raise
        args, kwargs = arguments(model, copy.deepcopy(case))
        torch.manual_seed(0)
        ours: list[Any] = []
        eager: list[Any] = []
        structure.match(actual, "the result", ours)
        structure.match(model(*args, **kwargs), "eager's result", eager)
        errors.append(0)
        shapes = ", ".join(f"{key}{list(tensor.shape)}" for key, tensor in tensors.items())
        fix = "Give real inputs with --example, or more bits with --precision PATH=NAME"
        for name, spec, found, expected in zip(output_names(structure), program.interface.user_outputs, ours, eager):
            if spec.arg.in_graph:
                errors[-1] = max(errors[-1], judge(as_array(found), as_array(expected), f"with {shapes}, {name}", fix))
    return errors


def _quantised_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Only floats are judged, since the least error can change an integer such as an argmax."""
    return relative_error(actual, expected) if is_float(expected) else 0
