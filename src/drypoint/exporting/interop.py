"""A program as a `torch.fx.GraphModule`, for the tools that work on those."""

import keyword
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from drypoint.exporting.transform.boundaries import edge
from drypoint.host import calls, internals, nested
from drypoint.host.dtypes import TO_TORCH
from drypoint.host.equivalents import EQUIVALENTS
from drypoint.host.generators import set_random_state, take_random_state
from drypoint.host.interpreter import with_backward
from drypoint.ir import control, ops, sizes
from drypoint.ir import signature as described
from drypoint.ir.calls import Call
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import OPS, Graph, Node, Value
from drypoint.ir.pointwise import Pointwise
from drypoint.ir.printer import Names
from drypoint.ir.signature import InputKind, InputSpec, Interface
from drypoint.ir.trees import Tree

aten = torch.ops.aten
_IN_TORCH: Any = object()  # stands for the generator's state while torch's own generator holds it
_SIZE_FUNCTIONS = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}
_PROXY_FUNCTIONS = {
    name: lambda *pair, function=function: _applied(function, *pair) for name, function in _SIZE_FUNCTIONS.items()
}
_ANY_LAYOUT = {"aten.view.default": "aten.reshape.default", "aten._unsafe_view.default": "aten.reshape.default"}
_AS_ATEN: dict[Any, Callable[..., Any]] = {
    ops.reshape: lambda x, *, shape: (aten.reshape.default, x, [*shape]),
    ops.permute: lambda x, *, axes: (aten.permute.default, x, [*axes]),
    ops.expand: lambda x, *, shape: (aten.expand.default, x, [*shape]),
    ops.concat: lambda *parts, axis: (aten.cat.default, [*parts], axis),
    ops.cast: lambda x, *, dtype: (aten.to.dtype, x, TO_TORCH[dtype]),
    ops.matmul: lambda a, b: (aten.matmul.default, a, b),
    **{OPS[name]: lambda *xs, name=name: (getattr(aten, name), *xs) for name in ("add", "sub", "div", "where")},
}


def _applied(function: Callable[..., Any], *operands: Any) -> fx.Proxy:
    proxy = next(x for x in operands if isinstance(x, fx.Proxy))
    return proxy.tracer.create_proxy("call_function", function, operands, {})


# What the generated code calls, besides torch's operators.


def core_op(name: str, *operands: torch.Tensor, **attrs: Any) -> torch.Tensor:
    if "dtype" in attrs:
        attrs["dtype"] = DType[attrs["dtype"]]
    if "data" in attrs:
        attrs["data"] = bytes.fromhex(attrs["data"])
    return EQUIVALENTS[OPS[name]](*operands, **attrs)


def cond(predicate: torch.Tensor, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    return (then if predicate else otherwise)(*operands)


def while_loop(test: Any, body: Any, operands: Sequence[Any]) -> Any:
    operands = list(operands)
    while test(*operands)[0]:
        carried = body(*operands)
        operands[: len(carried)] = carried
    return operands


class _Rebuild(torch.nn.Module):
    """Makes an object of one of the user's classes from its leaves."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.tree = tree

    def forward(self, *leaves: Any) -> Any:
        return self.tree.unflatten(leaves)


class _Writer:
    """Writes one `fx.Graph`. `held` is what its nodes name, by path."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.held: dict[str, Any] = {}
        self.values: dict[Value, Any] = {}
        self.symbols: dict[str, Any] = {}

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def placeholder(self, name: str) -> Any:
        return fx.Proxy(self.graph.placeholder(name), self.tracer)

    def hold(self, stem: str, held: Any) -> str:
        self.held[path := f"_{stem}_{len(self.held)}"] = held
        return path

    def attribute(self, path: str) -> Any:
        return fx.Proxy(self.graph.create_node("get_attr", path), self.tracer)

    def size(self, item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(self.size, item))
        if type(item) is not sizes.Sym:
            return item
        if (line := sizes.linear(item)) and line[1:] == (1, 0) and isinstance(line[0], sizes.Symbol):
            return self.symbols[line[0].name]
        return sizes.evaluate(item, lambda symbol: self.symbols[symbol.name], _PROXY_FUNCTIONS)

    def solve(self, size: sizes.Size, found: Callable[[], Any]) -> None:
        symbol, scale, shift = sizes.linear(size) or (None, 0, 0)
        if isinstance(symbol, sizes.Symbol) and symbol.name not in self.symbols:
            self.symbols[symbol.name] = found() if (scale, shift) == (1, 0) else (found() - shift) // scale

    def define(self, value: Value, proxy: Any) -> None:
        self.values[value] = proxy
        for axis, size in enumerate(value.shape):
            self.solve(size, lambda axis=axis: self.call(aten.sym_size.int, proxy, axis))  # type: ignore[misc]

    def read(self, value: Value) -> Any:
        if self.values[value] is _IN_TORCH:
            names = [other for other, held in self.values.items() if held is _IN_TORCH]
            self.values.update(dict.fromkeys(names, self.call(take_random_state)))
        return self.values[value]

    def reseed(self, state: Value) -> None:
        if self.values[state] is not _IN_TORCH:
            self.call(set_random_state, self.values[state])

    def nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            last = next(iter(reversed(self.graph.nodes)), None)
            for value, proxy in zip(node.outputs, self.node(node)):
                self.define(value, proxy)
            for made in reversed(self.graph.nodes) if node.location else ():
                if made is last:
                    break
                made.meta["location"] = node.location

    def subgraph(self, graph: Graph) -> Any:
        """It takes the values of the symbols after its operands."""
        inner, names = _Writer(), Names()
        inner.values = {value: inner.placeholder(names.give(value, value.name)) for value, *_ in graph.inputs}
        inner.symbols = {name: inner.placeholder(names.give(name, name)) for name in self.symbols}
        inner.nodes(graph)
        module = inner.finish(tuple(inner.read(port.value) for port in graph.outputs))
        return self.attribute(self.hold("subgraph", module))

    def node(self, node: Node) -> Sequence[Any]:
        op, attrs = node.op, node.attrs
        if edge(node):
            return [self.values[value] for value in node.inputs]
        if op is control.call:
            return self.operator(node)
        operands, symbols = [*map(self.read, node.inputs)], [*self.symbols.values()]
        if op is control.check:
            self.call(internals.ASSERT, operands[0], attrs["message"])
            return ()
        if op is control.bind:
            self.solve(attrs["size"], lambda: self.call(aten.item.default, operands[0]))
            return ()
        if op is control.cond:
            arms = self.subgraph(attrs["then"]), self.subgraph(attrs["otherwise"])
            results = self.call(cond, operands[0], *arms, operands[1:] + symbols)
        elif op is control.while_loop:
            parts = self.subgraph(attrs["test"]), self.subgraph(attrs["body"])
            results = self.call(while_loop, *parts, operands + symbols)
        elif op is control.custom_backward:
            results = self.call(with_backward, self.subgraph(attrs["backward"]), attrs["count"], operands, symbols)
        else:
            return [self.core(node, operands)]
        return [results[number] for number in range(len(node.outputs))]

    def core(self, node: Node, operands: list[Any]) -> Any:
        op, attrs = node.op, {name: self.size(attr) for name, attr in node.attrs.items()}
        if op in _AS_ATEN:
            return self.call(*_AS_ATEN[op](*operands, **attrs))
        if isinstance(op, Pointwise) and op.aten and EQUIVALENTS[op] is getattr(aten, op.aten[0]):
            return self.call(EQUIVALENTS[op], *operands)
        plain: dict[type, Callable[[Any], Any]] = {DType: operator.attrgetter("name"), bytes: bytes.hex}
        return self.call(
            core_op, op.name, *operands, **{k: plain.get(type(v), lambda x: x)(v) for k, v in attrs.items()}
        )

    def operator(self, node: Node) -> Sequence[Any]:
        call = Call.stored(node.attrs)
        arguments = call.arguments
        if not calls.is_operator(call.target):
            if (body := call.body) is None:
                raise NotImplementedError(f"{call.target} is no operator of torch's, and has no graph of its own")
            self.values.update((port.value, self.values[value]) for port, value in zip(body.inputs, node.inputs))
            self.nodes(body)
            return [self.values[port.value] for port in body.outputs]
        if arguments.seeded:
            self.reseed(node.inputs[-1])
        operands = [*map(self.read, node.inputs[: len(node.inputs) - arguments.seeded])]
        for number, (value, strides) in enumerate(zip(node.inputs[: len(operands)], call.strides)):
            if call.no_grad and value.dtype.kind in "fh":
                operands[number] = self.call(aten.detach.default, operands[number])
            if "as_strided" in call.target:
                operands[number] = self.call(calls.laid_out, operands[number], self.size(strides), True)
            elif number in arguments.written:
                operands[number] = self.call(aten.clone.default, operands[number])
        for number in set(arguments.tagged("number")):
            operands[number] = self.call(aten.item.default, operands[number])
        args, kwargs = calls.revive(arguments, operands, self.size)
        target = calls.operator(_ANY_LAYOUT.get(call.target, call.target))
        result = self.call(target, *args, **kwargs)
        count = len(node.outputs) - len(arguments.written) - arguments.seeded
        returned = [str(part.type) for part in internals.schema(target).returns]
        if returned == ["Tensor"] and count:
            fresh = [result]
        else:
            simple = returned == ["List[Tensor]"] or returned == ["Tensor"] * count
            result = result if simple or not count else self.call(nested.tensors_in, result)
            fresh = [result[number] for number in range(count)]
        return [*(operands[number] for number in arguments.written), *fresh, *[_IN_TORCH] * arguments.seeded]

    def leaves(self, proxy: Any, tree: Tree) -> list[Any]:
        if tree.kind == "leaf":
            return [proxy]
        keys = tree.keys if tree.kind == "dict" else range(len(tree.children) - len(tree.attributes))
        parts = [*(proxy[key] for key in keys), *(self.call(getattr, proxy, name) for name in tree.attributes)]
        return [leaf for part, child in zip(parts, tree.children) for leaf in self.leaves(part, child)]

    def built(self, tree: Tree, leaves: list[Any]) -> Any:
        def is_plain(part: Tree) -> bool:
            return not part.name and all(map(is_plain, part.children))

        if is_plain(tree):
            return tree.unflatten(leaves)
        return self.tracer.create_proxy("call_module", self.hold("rebuild", _Rebuild(tree)), tuple(leaves), {})

    def finish(self, result: Any) -> fx.GraphModule:
        self.graph.output(self.tracer.create_arg(result))
        module = fx.GraphModule(self.held, self.graph)
        module.graph.lint()
        return module


def to_fx(graph: Graph, interface: Interface, state: Mapping[InputSpec, Any]) -> fx.GraphModule:
    writer, names = _Writer(), Names()
    ports = {port.value.name: port.value for port in graph.inputs}
    order = [name for name in interface.positional if name in interface.arguments]
    given = {
        name: writer.placeholder(
            name if name.isidentifier() and not keyword.iskeyword(name) else names.give(name, name)
        )
        for name in dict.fromkeys([*order, *interface.arguments])
    }
    leaves = [leaf for name, tree in interface.arguments.items() for leaf in writer.leaves(given[name], tree)]
    for spec, leaf in zip(interface.user_inputs, leaves):
        if isinstance(spec.arg, described.SymIntArgument):
            writer.solve(spec.arg.size, lambda leaf=leaf: leaf)  # type: ignore[misc]
        elif spec.arg.in_graph:
            writer.define(ports[spec.arg.name], leaf)
    for spec in interface.signature.ports:
        if isinstance(spec.arg, described.GeneratorArgument):
            writer.values[ports[spec.arg.name]] = _IN_TORCH
        elif spec.kind is not InputKind.USER_INPUT:
            writer.held[str(spec.target)] = state[spec]
            writer.values[ports[spec.arg.name]] = writer.attribute(str(spec.target))
    generators = [value for value, held in writer.values.items() if held is _IN_TORCH]
    targets = {value: writer.values[value] for value in graph.mutations}
    for value, target in targets.items():
        if target is not _IN_TORCH:  # so that no result is a view of what is overwritten
            writer.values[value] = writer.call(aten.clone.default, target)
    writer.nodes(graph)
    for value in generators:
        writer.reseed(graph.mutations.get(value, value))
    for value, target in targets.items():
        if target is not _IN_TORCH:
            new = writer.call(aten.detach.default, writer.read(graph.mutations[value]))
            writer.call(aten.copy_.default, writer.call(aten.detach.default, target), new)
    outputs, results = iter(graph.outputs), []
    for arg in (spec.arg for spec in interface.user_outputs):
        result = arg.value if isinstance(arg, described.ConstantArgument) else writer.read(next(outputs).value)
        results.append(writer.call(aten.item.default, result) if isinstance(arg, described.ScalarArgument) else result)
    module = writer.finish(writer.built(interface.call_spec.out_spec, results))
    _restore_state(module, state)
    return module


def _restore_state(module: torch.nn.Module, state: Mapping[InputSpec, Any]) -> None:
    """Give it the `state_dict` of the original: with tied names, and without constants."""
    for spec, value in state.items():
        for name in (str(spec.target), *spec.aliases) if isinstance(value, torch.Tensor) else ():
            *path, last = name.split(".")
            owner = module
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, torch.nn.Module())
                owner = getattr(owner, step)
            if hasattr(owner, last):
                delattr(owner, last)
            if spec.kind is InputKind.PARAMETER:
                owner.register_parameter(last, value)
            else:
                owner.register_buffer(last, value, persistent=bool(spec.persistent))
