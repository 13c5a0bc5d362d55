"""A small program made from a graph's text, with no recorder in between, and the means to take its archive apart."""

import hashlib
import io
import json
import zipfile

import numpy as np
import torch

import drypoint
from drypoint.exporting.program import ExportedProgram
from drypoint.exporting.transform.interface import assemble
from drypoint.ir import signature
from drypoint.ir.signature import InputKind, InputSpec, TensorArgument
from drypoint.ir.trees import flatten
from tests.graphs import parse

TEXT = """
graph forward(weight: f32[8, 5], bias: f32[5], x: f32[batch, 8]) where 1 <= batch <= 64:
  product = matmul x, weight
  shifted = add product, bias
  y = tanh shifted
  return y
"""
WEIGHT, BIAS = np.linspace(-1, 1, 40, dtype=np.float32).reshape(8, 5), np.arange(5, dtype=np.float32) / 7
X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)
EXPECTED = np.tanh(X @ WEIGHT + BIAS)


def program_of(text, state, example=None):
    """The inputs that `state` names are parameters. The others, and the outputs, are the user's."""
    graph = parse(text)
    names = [port.value.name for port in graph.inputs]
    given = tuple(name for name in names if name not in state)
    inputs = [
        InputSpec(InputKind.PARAMETER, TensorArgument(name), name)
        if name in state
        else InputSpec(InputKind.USER_INPUT, TensorArgument(name))
        for name in names
    ]
    outputs = [signature.OutputSpec(signature.OutputKind.USER_OUTPUT, TensorArgument("")) for _ in graph.outputs]
    result = 0 if len(outputs) == 1 else (0,) * len(outputs)
    trees = [flatten(value, lambda part: part == 0)[1] for value in (((0,) * len(given), {}), result)]
    interface = signature.Interface(signature.GraphSignature(inputs, outputs), signature.CallSpec(*trees), given)
    weights = {name: torch.nn.Parameter(torch.as_tensor(value), False) for name, value in state.items()}
    return ExportedProgram(graph, assemble(graph, interface, inputs), weights, {}, example and (example, {}))


def small_program():
    return program_of(TEXT, {"weight": WEIGHT, "bias": BIAS}, (torch.from_numpy(X),))


def saved(program, **options):
    file = io.BytesIO()
    drypoint.save(program, file, **options)
    return file.getvalue()


def members_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zipped(members, deflate=()):
    """As another tool would write it."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data, zipfile.ZIP_DEFLATED if name in deflate else zipfile.ZIP_STORED)
    return file.getvalue()


def resealed(members, deflate=()):
    """With checksums that fit, so that the reader has to look at what the members hold."""
    lines = [f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in members.items() if name != "SHA256SUMS"]
    return zipped(members | {"SHA256SUMS": "".join(lines).encode()}, deflate)


def with_manifest(archive, change):
    members = members_of(archive)
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    return resealed(members | {"manifest.json": json.dumps(manifest).encode()})
