"""Compare a compiled call with the eager one, and find the operator at which they part."""

import bisect
import contextlib
import inspect
import io
import linecache
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drypoint.capture.recording import Bound, Options, Recording, SeenSizes, parameter_names, record
from drypoint.execution.accuracy import (
    difference,
    float_tolerance,
    integer_tolerance,
    is_float,
    relative_error,
    share_changed,
)
from drypoint.execution.native import Native, RunFailed
from drypoint.execution.precision import parse_precision
from drypoint.host import journal
from drypoint.host.interpreter import run_nodes
from drypoint.ir import control
from drypoint.ir.graph import Graph, Node, Output
from drypoint.jit.explain.blame import worst_modules
from drypoint.jit.explain.snapshot import Snapshot, walk
from drypoint.jit.graph_breaks import Family
from drypoint.jit.quantised import QuantisedDispatcher
from drypoint.jit.resume import in_python
from drypoint.jit.wrappers import dispatchers, original, wrap
from drypoint.pytrace.sources import compile_guards

_CALLS = 5  # after a graph break, a part is met twice before it is recorded, and may break in turn
_GRADIENTS = "the gradients"
_Kwargs = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if the compiled call and the eager one agree. Print it for the details."""

    ok: bool
    error: float
    """The largest difference, as a share of the largest value in its tensor. Any other difference is infinite.

    With a precision, it is the largest relative L2 error of a float tensor.
    """
    op: str | None
    """The first operator that diverges, such as `aten.sum.default`, if one does."""
    location: str | None
    """Its file and line."""
    _text: str
    layers: dict[str, float] = field(default_factory=dict)
    """With a precision: the modules that add most to the error, by path, each with the error that it gives alone."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def _gradients(result: Any, leaves: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """As one vector, because one that is zero in theory holds nothing but rounding errors."""
    found = (x for _, x in walk({"result": result}) if isinstance(x, torch.Tensor))
    outputs = [x for x in found if x.grad_fn is not None and x.is_floating_point()]
    if not (outputs and leaves):
        return None
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    try:
        grads = torch.autograd.grad(outputs, leaves, tangents, retain_graph=True, allow_unused=True)
    except RuntimeError:  # the call has used up its own history, as a training step does
        return None
    if all(grad is None for grad in grads):
        return None
    filled = [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(grads, leaves)]
    return torch.cat([grad.to_dense().flatten().cpu() for grad in filled])


class _Trial:
    """Runs one call again and again, each time from the same state."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> None:
        self.args, self.kwargs = args, kwargs
        own, *names = parameter_names(function)
        names += [f"args[{at}]" for at in range(len(names), len(args))]
        self.snapshot = Snapshot({**dict(zip(names, args)), **kwargs, own: function})
        self._leaves = [x for x in self.snapshot.tensors.values() if x.requires_grad and x.is_leaf]

    @contextlib.contextmanager
    def undone(self) -> Iterator[io.StringIO]:
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(action="ignore"):
                yield printed
        finally:
            self.snapshot.restore()

    def outcome(self, function: Callable[..., Any]) -> dict[str, Any]:
        with self.undone():
            result = function(*self.args, **self.kwargs)
            values = self.snapshot.values({"the result": result}) | self.snapshot.values(self.snapshot.roots)
            return values | {_GRADIENTS: _gradients(result, self._leaves)}


def _differences(found: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    both = found.keys() & expected.keys()
    return {path: difference(found[path], expected[path]) if path in both else math.inf for path in expected | found}


class _Culprit(NamedTuple):
    node: Node
    error: float


def _first_divergence(recording: Recording, given: Bound, tolerance: float) -> _Culprit | None:
    """Between native code and torch's kernels, on the same graph. `given` is what its guards give."""
    graph, sizes = recording.graph, dict(zip(recording.symbols, given.symbol_values))
    inputs = [x.detach() if torch.is_tensor(x) else torch.tensor(x.value, dtype=torch.float64) for x in given.owners]
    values = dict(zip((port.value for port in graph.inputs), inputs))
    run_nodes(graph.nodes, values, dict(sizes), {value for node in graph.nodes for value in node.outputs})

    def among(count: int, every: bool) -> _Culprit | None:
        """Run the first `count` nodes, and compare `every` value or those that the other nodes need."""
        needed = {*graph.results(), *(value for node in graph.nodes[count:] for value in node.inputs)}
        shown = [value for node in graph.nodes[:count] for value in node.outputs if every or value in needed]
        part = Graph(graph.name, graph.inputs, graph.nodes[:count], [*map(Output, shown)], {}, graph.symbols)
        journal.restart()
        for value, found in zip(shown, Native(part).run_on(inputs, dict(sizes))):
            if value.node and (error := difference(found, values[value])) > tolerance:
                return _Culprit(value.node, error)
        return None

    count = len(graph.nodes)
    if not among(count, every=False):
        return None
    if culprit := among(count, every=True):
        return culprit
    # Showing every value has undone the fusion that is at fault.
    return among(bisect.bisect_left(range(count), True, key=lambda at: bool(among(at, False))), False)


class _Search(Family):
    """Runs a call eagerly, and first examines each part of it that can be recorded."""

    is_idle, options = False, Options()

    def __init__(self, tolerance: float) -> None:
        super().__init__(lambda name, family: self)  # type: ignore[arg-type, return-value]
        self.tolerance = tolerance
        self.culprit: _Culprit | None = None

    def child(self, owner: Any, code: Any, name: str) -> Any:
        return self

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        return journal.under(journal.Journal(), self._examine, function, args, kwargs)

    def _examine(self, function: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Any:
        if self.culprit is None:
            outcome = record(function, args, kwargs, "checked", Options(), SeenSizes())
            journal.restart()
            if not isinstance(outcome, Recording):
                if not journal.is_in_use():
                    return journal.under(None, self.run, function, args, kwargs, outcome.refusal.stack)
            elif type(given := compile_guards(outcome.guards, outcome.wanted)(function, args, kwargs)) is tuple:
                with torch.no_grad(), contextlib.suppress(RunFailed):
                    self.culprit = _first_divergence(outcome, Bound.of(given), self.tolerance)
        return in_python(function, args, kwargs)


def _tolerance(compiled: Any) -> float:
    return float_tolerance(variant.graph for dispatcher in dispatchers(compiled) for variant in dispatcher.variants)


def _native_outcome(trial: _Trial, compiled: Any) -> tuple[dict[str, Any], bool]:
    """That of the first call that records nothing and runs native code, and whether one did."""

    def counts() -> tuple[int, int]:
        found = dispatchers(compiled)
        return sum(len(one.log.reasons) for one in found), sum(one.budget.compiled_calls for one in found)

    for _ in range(_CALLS):
        before, outcome, after = counts(), trial.outcome(compiled), counts()
        if after[0] == before[0] and after[1] > before[1]:
            break
    return outcome, after[1] > before[1]


def _amount(error: float) -> str:
    return "differs" if error == math.inf else f"differs by {error:.1e} of its largest value"


def _explanation(trial: _Trial, function: Any, expected: dict[str, Any], tolerance: float) -> _Culprit | str:
    if max(_differences(trial.outcome(function), expected).values()) > tolerance:
        return (
            "Two eager calls differ as well: the call depends on a clock, a file or other state that is out of reach."
        )
    search = _Search(tolerance)
    with trial.undone():
        search(function, trial.args, trial.kwargs)
    return search.culprit or (
        "Recorded afresh, each operator of the call agrees with torch's. With freeze=True, a weight may have changed "
        "since: call drypoint.reset(). Otherwise the fault is in the backward pass or in the recording."
    )


def _readable(path: str) -> str:
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", path)


def _compare_quantised(trial: _Trial, compiled: Any, dispatcher: QuantisedDispatcher) -> Comparison:
    """Only floats are judged, since the least error can change an integer such as an argmax."""
    function = original(compiled)
    with torch.no_grad():
        expected, found = trial.outcome(function), trial.outcome(compiled)
    errors = {path: relative_error(found.get(path), x) for path, x in expected.items() if is_float(x)}
    graphs = [variant.graph for one in dispatchers(compiled) for variant in one.variants]
    allowed = integer_tolerance(graphs)
    worst, tolerance = max(errors.values(), default=0), max(allowed, _tolerance(compiled))
    where = f" in {_readable(max(errors, key=errors.__getitem__))}" if worst else ""
    verdict = "agrees with" if worst <= tolerance else "differs from"
    lines = [f"{dispatcher.name} {verdict} eager: the error is {worst:.2%}{where} (the tolerance is {tolerance:.2%})"]
    changed = {path: share_changed(found.get(path), x) for path, x in expected.items() if path not in errors}
    unjudged = [f"{_readable(path)} differs in {share:.1%} of its values" for path, share in changed.items() if share]
    lines += [f"{text}, which are not floats and are not judged." for text in unjudged[:3]]
    if not allowed:
        lines.append("Nothing was quantised. Compile it, call it and ask drypoint.explain why.")
        return Comparison(worst <= tolerance, worst, None, None, "\n  ".join(lines))
    with trial.undone():
        layers = worst_modules(dispatcher, function, trial.args, trial.kwargs)
    lines += ["These add most to it. Each figure is the error with only that one quantised:"] if layers else []
    lines += [f"  {error:7.3%}  {path!r}" for path, error in layers.items()]
    return Comparison(worst <= tolerance, worst, None, None, "\n  ".join(lines), layers)


def _takes_precision(function: Any) -> bool:
    try:
        called = original(function.forward) if isinstance(function, torch.nn.Module) else function
        return "precision" in inspect.signature(called).parameters
    except ValueError:  # a builtin
        return False


def compare(f: Any, args: tuple[Any, ...], kwargs: _Kwargs) -> Comparison:
    function = original(f)
    if "precision" in kwargs and not _takes_precision(function):
        chosen = parse_precision(kwargs.pop("precision"), function)
        compiled = wrap(function, Options(freeze=bool(chosen), precision=chosen))
    else:
        compiled = wrap(f, Options()) if function is f else f
    trial, dispatcher = _Trial(function, args, kwargs), dispatchers(compiled)[0]
    if isinstance(dispatcher, QuantisedDispatcher):
        return _compare_quantised(trial, compiled, dispatcher)
    name = dispatcher.name
    expected = trial.outcome(function)
    found, ran = _native_outcome(trial, compiled)
    tolerance, errors = _tolerance(compiled), _differences(found, expected)
    worst, wrong = max(errors.values()), [path for path, error in errors.items() if error > tolerance]
    if not wrong:
        text = f"{name} agrees with eager: the largest difference is {worst:.1e} of the largest value"
        idle = "\n  No native code ran. Compile it, call it and ask drypoint.explain why."
        return Comparison(True, worst, None, None, text + idle * (not ran))
    path = _readable(wrong[0])
    subject = "the gradient" if path == _GRADIENTS else path
    lines = [f"{name} differs from eager: {subject} {_amount(errors[wrong[0]])} (the tolerance is {tolerance:.0e})"]
    cause = _explanation(trial, function, expected, tolerance)
    if isinstance(cause, str):
        return Comparison(False, worst, None, None, "\n  ".join([*lines, cause]))
    node, place = cause.node, cause.node.location
    op = node.attrs["target"] if node.op is control.call else node.op.name
    lines.append(f"The first operator to diverge is {op}, whose result {_amount(cause.error)}:")
    lines += [f"{place}    {linecache.getline(place.file, place.line).strip()}"] if place else []
    return Comparison(False, worst, op, str(place) if place else None, "\n  ".join(lines))
