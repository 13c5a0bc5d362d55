"""Rules for TorchScript functions and modules. Their graphs are interpreted here, so that sizes stay symbolic."""

import itertools
import math
import operator
import re
import weakref
from typing import Any, NamedTuple

import torch

from drypoint.capture.tracer import TorchTracer
from drypoint.host import internals
from drypoint.host.nested import tensors_in
from drypoint.pytrace import kinds, protocols
from drypoint.pytrace.tracer import rule

# What TorchScript can do without dispatching an operator on tensors.
_UNSEEN = re.compile(
    r"prim::(Print|PythonOp|tolist|fork|awaitable|[GS]etAttr|Call\w+|grad|data|id|is_leaf|Enter|TimePoint)\b"
    r"|aten::(warn|manual_seed|seed|save|list|backward|grad|set_grad_enabled|requires_grad_|storage_offset|as_strided"
    r"|__is__\(%\w+\.\d+, %\w+\.\d+)\b"
)
_TENSOR_METHODS = frozenset("dim numel item is_floating_point".split())
_TENSOR_ATTRIBUTES = frozenset("device is_cuda is_cpu is_nested requires_grad".split())
# The Python function that does the same as an operator which only TorchScript has.
_IN_PYTHON: dict[str, Any] = {
    **{name: getattr(operator, name) for name in "add sub mul neg floordiv eq ne lt le gt ge".split()},
    **{"div": operator.truediv, "remainder": operator.mod, "floor": math.floor, "ceil": math.ceil},
    **{"__and__": operator.and_, "__or__": operator.or_, "__not__": operator.not_},
    **{"__getitem__": operator.getitem},
    **{"__contains__": operator.contains, "TupleIndex": operator.getitem, "len": len, "list": list},
    **{"Int": int, "IntImplicit": int, "Float": float, "FloatImplicit": float, "Bool": bool},
    **{"min": min, "max": max, "abs": abs, "__interpolate": torch.nn.functional.interpolate},
}
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


class _Submodule(NamedTuple):
    """The module that `path` leads to from the owner of a scripted method."""

    method: Any
    path: tuple[str, ...]


def _attribute(method: Any, path: tuple[str, ...]) -> Any:
    found = method.owner
    for name in path:
        found = found.getattr(name)
    return found


def _serial(method: Any) -> int:
    """A number by which a guard tells a scripted method from all others, without keeping its module alive."""
    return _serials.setdefault(method, next(_counter))


def _asked(t: TorchTracer, function: Any, *args: Any) -> Any:
    """What a function of this file says about a method from outside the call. A guard asks it again."""
    t.pin(function)
    return t.query(function, *args)


class _Interpreter:
    """One call of a TorchScript graph. `values` has what each of the graph's values holds, by its number."""

    def __init__(self, t: TorchTracer, name: str) -> None:
        self.t, self.name = t, name
        self.values: dict[int, Any] = {}

    def run(self, block: Any, arguments: Any) -> list[Any]:
        self._assign(block.inputs(), arguments)
        for node in block.nodes():
            self.t.spend(1)
            self._assign(node.outputs(), self._results(node, self._read(node.inputs())))
        return self._read(block.outputs())

    def _assign(self, places: Any, values: Any) -> None:
        self.values.update(zip([place.unique() for place in places], values, strict=True))

    def _read(self, places: Any) -> list[Any]:
        return [self.values[place.unique()] for place in places]

    def _results(self, node: Any, args: list[Any]) -> Any:
        t = self.t
        match node.kind():
            case "prim::If":
                then, otherwise = node.blocks()
                return self.run(then if t.truth(args[0]) else otherwise, [])
            case "prim::Loop":
                (body,), (limit, goes_on, *carried), turn = node.blocks(), args, 0
                limit = t.fixed(limit)
                while turn < limit and t.truth(goes_on):
                    (goes_on, *carried), turn = self.run(body, [turn, *carried]), turn + 1
                return carried
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return t.call(tuple, args[0])
            case "prim::RaiseException":
                t.policy.failed(RuntimeError(f"{self.name} raises {args[0]}"), [])
        if node.outputsSize() == 1:
            return [self._result(node, args)]
        return self._operator(node, args) or []

    def _result(self, node: Any, args: list[Any]) -> Any:
        t, name, kind = self.t, node.kind().partition("::")[2], node.output().type()
        match name:
            case "Constant" if kind.kind() != "FunctionType":
                value = t.really(node.output().toIValue)
                return t.operate(lambda: t.recorder.constant(value)) if isinstance(value, torch.Tensor) else value
            case "Constant" | "Uninitialized":
                return None
            case "GetAttr" if type(args[0]) is _Submodule:
                inner = _Submodule(args[0].method, (*args[0].path, node.s("name")))
                return inner if kind.kind() == "ClassType" else _asked(t, _attribute, *inner)
            case "ListConstruct":
                return args
            case "TupleConstruct" if "NamedTuple" not in str(kind):
                return tuple(args)
            case "unchecked_cast" | "unchecked_unwrap_optional":
                return args[0]
            case "format" if all(use.user.kind() == "prim::RaiseException" for use in node.output().uses()):
                return args[0]
            case "append" if id(args[0]) not in t.known:
                args[0].append(args[1])
                return args[0]
            case "slice" if kind.kind() == "ListType":
                return t.call(list, args[0])[slice(*map(t.fixed, args[1:]))]
            case "size":
                return t.call(list, t.get_attribute(args[0], "shape")) if len(args) == 1 else self._method(name, args)
            case "__is__" | "__isnot__":
                return t.identical(*args) == (name == "__is__")
            case "ScalarImplicit":
                return self._method("item", args)
            case "NumToTensor":
                return t.call(torch.tensor, args[0], dtype=torch.float64 if t.class_of(args[0]) is float else None)
            case "dtype":  # TorchScript's dtypes are numbers
                dtype = t.get_attribute(args[0], "dtype")
                return t.really(lambda: torch.ops.prim.dtype(torch.empty(0, dtype=dtype)))
        if name in _TENSOR_METHODS:
            return self._method(name, args)
        return t.get_attribute(args[0], name) if name in _TENSOR_ATTRIBUTES else self._operator(node, args)

    def _method(self, name: str, args: list[Any]) -> Any:
        return self.t.call(self.t.get_attribute(args[0], name), *args[1:])

    def _operator(self, node: Any, args: list[Any]) -> Any:
        t, name = self.t, node.kind().partition("::")[2]
        op = t.really(internals.scripted_operator, node)
        if op is not None and t.really(internals.is_dispatched, op):
            places = t.really(internals.schema, op).arguments
            named = {place.name: x for place, x in zip(places, args) if place.kwarg_only}
            return t.call(op, *args[: len(args) - len(named)], **named)
        if name in _IN_PYTHON:
            return t.call(_IN_PYTHON[name], *args)
        on_numbers = op is not None and not t.unwatched(tensors_in, args) and "Tensor" not in node.schema()
        if not on_numbers or "!" in node.schema() or _UNSEEN.search(node.kind()):
            t.refuse(f"{node.kind()} in the TorchScript function {self.name}")
        return t.really(op, *t.inspected(args))


def _argument(t: TorchTracer, place: Any, value: Any) -> Any:
    """`value` as TorchScript takes it: a list is copied, and an int becomes a float where one is declared."""
    declared = str(place.type).removeprefix("Optional[")
    if value is not None and declared.startswith("List["):
        return [t.call(float, x) if declared.startswith("List[float") else x for x in t.call(list, value)]
    return t.call(float, value) if value is not None and declared.startswith("float") else value


def _interpreted(t: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    graph, places = t.really(lambda: (function.inlined_graph, function.schema.arguments))
    given = {place.name: place.default_value for place in places if place.has_default_value()}
    given |= dict(zip([place.name for place in places], args)) | kwargs
    if len(args) > len(places) or len(given) != len(places) or torch.is_autocast_enabled("cpu"):
        t.refuse(f"this call of the TorchScript function {function.name}")
    try:
        arguments = [_argument(t, place, given[place.name]) for place in places]
        return _Interpreter(t, function.name).run(graph, arguments)[0]
    except (LookupError, ArithmeticError, ValueError) as error:  # TorchScript raises errors of its own for these
        t.policy.failed(RuntimeError(f"{function.name} raises {error!r}"), [])


def _call_of(kind: type) -> Any:
    call = vars(kind)["__call__"]
    return getattr(call, "__func__", call)  # torch's test utilities replace it by a plain function


@rule(_call_of(torch.jit.ScriptFunction))
def _scripted_function(t: TorchTracer, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With fixed sizes, TorchScript's own interpreter serves. It dispatches as eager does if it may not optimise."""
    t.operate(lambda *_: None, *args, *kwargs.values())  # a tensor gets its symbols when an operator first sees it
    if t.symbols.values:
        return _interpreted(t, function, args, kwargs)
    if found := _UNSEEN.search(t.really(lambda: str(function.inlined_graph))):
        t.refuse(f"{found[0]} in the TorchScript function {function.name}")

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return function(*args, **kwargs)

    return t.operate(run, *args, **kwargs)


@rule(_call_of(torch.ScriptMethod))
def _scripted_method(t: TorchTracer, _: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    _asked(t, _serial, method)
    return _interpreted(t, method, (_Submodule(method, ()), *args), kwargs)


@rule(torch.jit.RecursiveScriptModule.__getattr__)
def _scripted_attribute(t: TorchTracer, _: Any, module: Any, name: str) -> Any:
    return t.query(getattr, module, name)


kinds.PINNED.add(torch.jit.ScriptFunction)
protocols.TRANSPARENT.add(torch.ScriptMethod)
