"""What happened to a compiled callable's calls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from drypoint.jit.dispatcher import Dispatcher


@dataclass(frozen=True)
class Report:
    """Print it for the reasons and the source lines."""

    recordings: int
    """Calls that were recorded, those whose recording was discarded included."""
    compiled_calls: int
    """Calls that ran on native code."""
    graph_breaks: list[str]
    """What kept calls in Python, each with its place."""
    torch_ops: list[str]
    """Operators that run on torch's kernels, such as `aten.sort.default`."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def report(dispatchers: Sequence[Dispatcher]) -> Report:
    reasons = [reason for dispatcher in dispatchers for reason in dispatcher.reasons]
    calls = sum(dispatcher.compiled_calls for dispatcher in dispatchers)
    breaks = [
        f"{cause} cannot be recorded" + (f"    # {file}:{line}" if file else "")
        for dispatcher in dispatchers
        for cause, file, line, _ in dispatcher.refusals
    ]
    nodes = [node for dispatcher in dispatchers for variant in dispatcher.variants for node in variant.torch_nodes]
    places = Counter(f"{node.attrs['target']}    # {node.location}" for node in nodes)
    lines = [f"{dispatchers[0].name}: {len(reasons)} recorded, {calls} run as native code"]
    for title, entries in (("Recorded because", reasons), ("Ran eagerly because", breaks), ("Left to torch", places)):
        lines += [f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []
    return Report(len(reasons), calls, breaks, sorted({node.attrs["target"] for node in nodes}), "\n".join(lines))
