"""Compare an archive, as it will be run, with the model that it came from."""

import copy
from collections.abc import Sequence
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
from drypoint.runtime.ports import output_names
from drypoint.system.libraries import runs_native_code


def check(
    model: Any, program: ExportedProgram, file: BinaryIO, cases: Sequence[dict[str, Any]], tolerance: float | None
) -> list[float]:
    """For each case, the largest error as a share of eager's largest value, or if quantised, of its L2 norm.

    After the first, a case is passed over if the program is not for its sizes.
    """
    quantised = integer_tolerance([program.graph])
    if tolerance is None:
        tolerance = max(quantised, float_tolerance([program.graph]))
    measure, whole = (_quantised_error, "norm") if quantised else (difference, "largest value")
    on_torch = bool(host_calls(program.graph)) or not runs_native_code()
    saved: Any = saving.load(file).module() if on_torch else runtime.load(file)
    structure, errors = program.interface.call_spec.out_spec, list[float]()
    for case in cases:
        tensors = {name: value for name, value in case.items() if isinstance(value, torch.Tensor)}
        (torch if on_torch else saved).manual_seed(0)
        copies = {name: t.clone() if on_torch else as_array(t.clone()) for name, t in tensors.items()}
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
        for name, spec, *pair in zip(output_names(structure), program.interface.user_outputs, ours, eager):
            error = measure(*map(as_array, pair)) if spec.arg.in_graph else 0.0
            if not error <= tolerance:
                shapes = ", ".join(f"{key}{list(tensor.shape)}" for key, tensor in tensors.items())
                problem = f"{name} differs from eager by {error:.1e} of its {whole}"
                fix = ". Give real inputs with --example, or more bits with --precision PATH=NAME" if quantised else ""
                raise CommandError(
                    f"nothing was written: with {shapes}, {problem}; the tolerance is {tolerance:.0e}{fix}"
                )
            errors[-1] = max(errors[-1], error)
    return errors


def _quantised_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Only floats are judged, since the least error can change an integer such as an argmax."""
    return relative_error(actual, expected) if is_float(expected) else 0
