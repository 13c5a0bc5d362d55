"""Record the call of a module whose signature is preserved."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.structures import taken_apart
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.tensors.memory import Storage, TensorState, TracedTensor
from drypoint.capture.tracer import TorchTracer
from drypoint.exporting.dataless import DatalessPolicy
from drypoint.exporting.tracing.arguments import ExampleArguments
from drypoint.exporting.tracing.shared import Export
from drypoint.exporting.transform.boundaries import add_edge
from drypoint.ir import trees
from drypoint.ir.graph import cursor
from drypoint.ir.signature import Argument, ConstantArgument, ModuleCallSignature, SymIntArgument, TensorArgument
from drypoint.pytrace.refusals import Unsupported


class ModuleCalls:
    """The calls of preserved modules on one path: how many each has had, and their signatures by name."""

    def __init__(self, policy: DatalessPolicy, export: Export) -> None:
        self.policy, self.export = policy, export
        self.counts: collections.Counter[str] = collections.Counter()
        self.signatures: dict[str, Any] = {}


def preserved_call(calls: ModuleCalls, module: Any, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """The module gets tensors of its own, and so does its caller, so that all that passes crosses an edge."""
    t, path = calls.policy.tracer, calls.export.preserved[id(module)]
    fqn = f"{path}@{calls.counts[path]}" if calls.counts[path] else path
    calls.counts[path] += 1
    given, in_spec = taken_apart(t, (args, kwargs))
    inner = _cross(t, calls.export, True, fqn, given)
    inner_args, inner_kwargs = in_spec.unflatten(inner)
    results, out_spec = taken_apart(t, t.watched(run, inner_args, inner_kwargs))
    outer = _cross(t, calls.export, False, fqn, results)
    for theirs, ours in zip(given, inner):
        if isinstance(ours, torch.Tensor) and t.lifted(ours).state.storage.epoch:
            returned = next((new for old, new in zip(results, outer) if old is ours), ours)
            t.recorder.write(t.lifted(theirs), t.value(returned))
    _forbid_aliasing(t, fqn, dict(zip(map(id, inner), given)), inner, results, outer)
    names = ExampleArguments(module, *in_spec.unflatten([None] * len(given))).positional
    call = ModuleCallSignature(_described(t, given), _described(t, results), in_spec, out_spec, [*names])
    first = calls.signatures.setdefault(path, call)
    if (_by_name(first), first.out_spec) != (_by_name(call), call.out_spec):
        shown = [f"{each.in_spec} -> {each.out_spec}" for each in (first, call)]
        problem = f"{path} is called with different structures, {shown[0]} and {shown[1]}"
        calls.policy.stop(
            Category.MODULE_SIGNATURE, problem, "call it alike each time, or do not preserve its signature."
        )
    calls.signatures[fqn] = call
    return out_spec.unflatten(outer)


def _by_name(call: ModuleCallSignature) -> dict[Any, trees.Tree]:
    args, kwargs = call.in_spec.children
    return dict(zip((*call.forward_arg_names[: len(args.children)], *kwargs.keys), args.children + kwargs.children))


def _described(t: TorchTracer, leaves: list[Any]) -> list[Argument]:
    def one(leaf: Any) -> Argument:
        if isinstance(leaf, torch.Tensor):
            return TensorArgument("")
        if (node := node_of(leaf)) and node.kind is int:
            return SymIntArgument("", t.numbers.size(node))
        return ConstantArgument("", t.fixed(leaf))

    return [one(leaf) for leaf in leaves]


def _cross(t: TorchTracer, export: Export, entering: bool, fqn: str, leaves: list[Any]) -> list[Any]:
    if cursor.graph is not t.graph:
        raise Unsupported(f"preserving the signature of {fqn}, which is called in a branch or a loop,")
    tensors = [t.lifted(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    state = {
        port.name: known.storage
        for port, known in t.inputs.ports.items()
        if known.storage and known.storage.value is not known.value and id(known.real) not in export.tensors
    }
    copies = [tensor.clone() for tensor in tensors]  # for autograd's sake
    t.locate()
    node = add_edge(
        entering, fqn, [x.state.read() for x in tensors], {name: storage.value for name, storage in state.items()}
    )
    for storage, value in zip(state.values(), node.outputs[len(tensors) :]):
        storage.value, storage.epoch = value, storage.epoch + 1
    for copy, value in zip(copies, node.outputs):
        copy.state = TensorState(t.recorder.storage(copy.state.view, value), copy.state.view)
    rest = iter(copies)
    return [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _forbid_aliasing(
    t: TorchTracer, fqn: str, originals: dict[int, Any], inner: list[Any], results: list[Any], outer: list[Any]
) -> None:
    """In eager a result may share memory with an argument, or with state. Its copy does not."""

    def refuse() -> None:
        raise Unsupported(
            f"changing a tensor that shares memory with a result of the preserved module {fqn}", Category.ALIASING
        )

    arguments: dict[Storage, Any] = {x.state.storage: originals[id(x)] for x in inner if type(x) is TracedTensor}
    for result, copy in zip(results, outer):
        if isinstance(result, torch.Tensor) and (
            (storage := t.lifted(result).state.storage) in arguments or not storage.serial
        ):
            shared = t.lifted(arguments[storage]).state.storage if storage in arguments else storage
            shared.before_write.append(refuse)
            copy.state.storage.before_write.append(refuse)
