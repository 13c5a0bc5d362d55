"""What `precision=` asks of each weight of a model, and the quantised tensors that come of it."""

import difflib
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from drypoint.execution.native import Native
from drypoint.host import internals
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.interpreter import run_graph
from drypoint.ir.edit import prune
from drypoint.ir.graph import Graph, Output, TensorType
from drypoint.ir.integers import BITS
from drypoint.ir.plan import Region
from drypoint.ir.sizes import hint, product
from drypoint.passes.graph.precision import Prepared, Quantised, quantise
from drypoint.passes.graph.weights import Role, Weight
from drypoint.runtime.native.frames import place_constants
from drypoint.system.libraries import runs_native_code

Precision = tuple[tuple[str, str | None], ...]  # paths of modules, each with the name of a precision, or None for float
_LISTED = 40  # paths, in a message


def module_of(function: Any) -> nn.Module | None:
    """The module whose paths a dict of precisions uses: the one given, or that of a method."""
    return next((x for x in (function, getattr(function, "__self__", None)) if isinstance(x, nn.Module)), None)


def parse_precision(precision: Any, function: Any) -> Precision:
    """The checked form of the user's argument. It is empty if that was None."""
    if not isinstance(precision, Mapping):
        precision = {} if precision is None else {"": precision}
    root = module_of(function)
    paths = [path for path, _ in root.named_modules(remove_duplicate=False)] if root is not None else [""]
    for path, name in precision.items():
        if name is not None and not (isinstance(name, str) and name in BITS):
            raise ValueError(f"{name!r} is not a precision; choose from {', '.join(map(repr, BITS))} and None")
        if path not in paths:
            nearest = difflib.get_close_matches(str(path), paths, _LISTED, 0) if len(paths) > _LISTED else paths
            more = f", and {len(paths) - len(nearest)} more from named_modules()" if len(paths) > _LISTED else ""
            listed = ", ".join(map(repr, nearest))
            raise ValueError(f"precision names {path!r}, which is not a module's path; choose from {listed}{more}")
    return tuple(precision.items()) if any(precision.values()) else ()


class _Owner(NamedTuple):
    """A module that holds a weight, under `name`."""

    path: str
    name: str
    is_table: bool


class Quantiser:
    """Quantises the graphs of one callable. They share their quantised weights."""

    def __init__(self, precision: Precision, function: Any) -> None:
        self.precision, self.root = dict(precision), module_of(function)
        self._made: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        self.switches: dict[str, torch.Tensor] | None = None  # if a dict, it gets a bool that turns each module on

    def forget(self) -> None:
        self._made.clear()

    def __call__(self, graph: Graph, weights: Mapping[int, torch.Tensor]) -> tuple[Quantised, list[torch.Tensor]]:
        """The new graph, and the tensors of its new inputs. `weights` are by their positions among the old ones."""
        owners = self._owners()
        described = {at: self._describe(x, owners[id(x)], graph.inputs[at].value.name) for at, x in weights.items()}
        result = quantise(graph, described, self.switches is not None)
        tensors = {x.key: tensor for x in result.prepared if (tensor := self._made.get(x.key)) is not None}
        if missing := [x for x in result.prepared if x.key not in tensors]:
            made = _computed(result.weights, missing, [weights[at].detach() for at in result.positions])
            tensors.update(zip((x.key for x in missing), made))
            self._made.update(tensors)
        inputs = [tensors[x.key] for x in result.prepared]
        if self.switches is not None:
            paths = {owner.name: owner.path for found in owners.values() for owner in found}
            inputs += [self.switches.setdefault(paths.get(name, name), torch.tensor(False)) for name in result.switches]
        return result, inputs

    def _owners(self) -> dict[int, list[_Owner]]:
        owners = defaultdict(list)
        for path, module in self.root.named_modules(remove_duplicate=False) if self.root is not None else ():
            for name, tensor in (*module.named_parameters(path, False), *module.named_buffers(path, False)):
                owners[id(tensor)].append(_Owner(path, name, isinstance(module, nn.Embedding | nn.EmbeddingBag)))
        return owners

    def _describe(self, tensor: torch.Tensor, owners: Sequence[_Owner], name: str) -> Weight:
        """A weight that a table and a layer share follows the table's path where it is looked up, else the layer's."""
        version = internals.version(tensor)
        identity = (tensor.untyped_storage(), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), version)
        factor = self._role([owner for owner in owners if not owner.is_table] or owners, name)
        table = self._role([owner for owner in owners if owner.is_table] or owners, name)
        return Weight(identity, factor, table, isinstance(tensor, nn.Parameter))

    def _role(self, owners: Sequence[_Owner], name: str) -> Role:
        """It has the precision of the longest path that leads to any of the owners."""
        paths = [path for path in self.precision if any(f"{owner.path}.".startswith(f"{path}.") for owner in owners)]
        chosen = self.precision.get(max(paths, key=len, default=""))
        return Role(owners[0].name if owners else name, BITS[chosen] if chosen else None)


def _computed(graph: Graph, wanted: Sequence[Prepared], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    graph.outputs = [Output(x.value) for x in wanted]
    with torch.inference_mode(False):
        if not runs_native_code():  # such a system still makes files for others
            return [result.contiguous() for result in run_graph(prune(graph), weights, {})]
        return _InOneBlock(prune(graph)).run_on(weights, {})


class _InOneBlock(Native):
    """Its outputs lie side by side in huge pages, from which decoding streams them fastest."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        regions = {number: Region((_bytes(port.value.type),)) for number, port in enumerate(graph.outputs)}
        self._block, self._addresses = place_constants(regions)

    def allocate(self, number: int, values: dict[str, int]) -> torch.Tensor:
        kind, start = self.graph.outputs[number].value.type, self._addresses[number] - self._block.address
        memory = torch.from_numpy(self._block.bytes[start : start + _bytes(kind)])
        return memory.view(TO_TORCH[kind.dtype]).view([*map(hint, kind.shape)])


def _bytes(kind: TensorType) -> int:
    return hint(product(kind.shape)) * kind.dtype.itemsize
