"""What the paths of one export share: its arguments, what is known of their sizes, and the graph's inputs."""

from __future__ import annotations

import copy
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from drypoint.capture.tensors.memory import GENERATOR_STATE
from drypoint.exporting.dims import Dim, DimSum, read_dynamic_shapes
from drypoint.exporting.sizes.findings import Findings
from drypoint.exporting.tracing.arguments import ExampleArguments
from drypoint.exporting.tracing.path_symbols import PathSymbols
from drypoint.exporting.tracing.state_names import OBJECT, Catalogue
from drypoint.host import opaque
from drypoint.host.dtypes import FROM_TORCH
from drypoint.ir import sizes
from drypoint.ir.graph import TensorType, Value
from drypoint.ir.printer import Names
from drypoint.pytrace.refusals import Unsupported


class Export:
    """One call that is being exported.

    `given` are the leaves of the arguments as the code gets them, and `shapes` their declared sizes. `tensors` has the
    position of each tensor among them, by its id.
    """

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, kept: Iterable[str]
    ) -> None:
        self.function, self.example = function, (tuple(args), dict(kwargs))
        is_module = isinstance(function, torch.nn.Module)
        self.label = "self" if is_module else getattr(function, "__name__", "function")
        self.name = Names().give(None, "forward" if is_module else self.label)
        self.arguments = arguments = ExampleArguments(function, args, kwargs)
        self.findings, names = Findings(), Names()
        declared = read_dynamic_shapes(dynamic_shapes, arguments.by_name, arguments.groups, arguments.leaves)
        self.findings.reserved = {each.root.__name__ for axes in declared for each in axes if isinstance(each, Dim)}
        self.shapes = [self._declare(*each) for each in zip(declared, arguments.leaves, arguments.paths)]
        self.shapes = [self._with_sums(*each) for each in zip(declared, self.shapes, arguments.paths)]
        self.given = [_own(leaf) for leaf in arguments.leaves]
        self.tensors = {id(leaf): at for at, leaf in enumerate(self.given) if isinstance(leaf, torch.Tensor)}
        self.input_names = [names.give(at, path) for at, path in enumerate(arguments.paths)]
        self.generator = Value(GENERATOR_STATE.type, None, names.give(None, "rng_state"))
        self.catalogue = Catalogue(function, names)
        self.preserved = {id(self._submodule(path)): path for path in kept}
        self.device: torch.device | None = None
        self.autograd = self.trains = False
        self.warnings: dict[str, None] = {}
        self._ports: dict[tuple[int, TensorType], Value] = {}

    def _declare(self, axes: list[Any], leaf: Any, path: str) -> sizes.Shape:
        if type(leaf) is int:
            return (self.findings.declare(axes[0], leaf, path),)
        return tuple(self.findings.declare(each, leaf.shape[at], f"{path}.shape[{at}]") for at, each in enumerate(axes))

    def _with_sums(self, axes: list[Any], shape: Any, path: str) -> sizes.Shape:
        return tuple(
            self.findings.declare_sum(entry, size, f"axis {at} of {path}") if isinstance(entry, DimSum) else size
            for at, (entry, size) in enumerate(zip(axes, shape))
        )

    def _submodule(self, path: str) -> torch.nn.Module:
        if not path or path not in self.catalogue.modules:
            some = ", ".join([name for name in self.catalogue.modules if name][:12]) or "none"
            raise ValueError(f"preserve_module_call_signature: there is no submodule {path!r}; there are {some}")
        return self.catalogue.modules[path]

    def port(self, real: torch.Tensor, label: object, symbols: PathSymbols) -> Value:
        if (at := self.tensors.get(id(real))) is None:
            return self.state_port(real, label)
        return self._user_port(at, tuple(map(symbols.general, self.shapes[at])))

    def state_port(self, real: Any, label: object = "") -> Value:
        """The input for a tensor or an object that is no argument."""
        return self.catalogue.port(self.catalogue.entry(real, label)).value

    def object_port(self, reference: Any, label: str) -> Value:
        at = next((at for at, leaf in enumerate(self.given) if leaf is reference), None)
        if at is None:
            return self.state_port(reference, label)
        return self._object_input(at)

    def _object_input(self, at: int) -> Value:
        return self._ports.setdefault((at, OBJECT), Value(OBJECT, None, self.input_names[at]))

    def _user_port(self, at: int, shape: sizes.Shape) -> Value:
        if self.given[at].dtype not in FROM_TORCH:
            raise Unsupported(f"a tensor of {self.given[at].dtype}")
        type = TensorType(FROM_TORCH[self.given[at].dtype], shape)
        return self._ports.setdefault((at, type), Value(type, None, self.input_names[at]))


def _own(leaf: Any) -> Any:
    """A tensor of its own for each argument, so that one that is given twice, or is state too, is a separate input."""
    if not isinstance(leaf, enum.Enum) and (kind := opaque.kind_of(type(leaf))):
        return opaque.stand_in(leaf) if kind == opaque.REFERENCE else copy.deepcopy(leaf)
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, torch.Tensor) else leaf
