"""What happened to a compiled callable's calls."""

from __future__ import annotations

import html
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from drypoint._files import writing
from drypoint.ir.printer import print_graph
from drypoint.runtime.native.profile import Profile, profile

if TYPE_CHECKING:
    from drypoint.execution.native import Native
    from drypoint.jit.dispatcher import Dispatcher
    from drypoint.jit.variant import Variant
    from drypoint.passes.graph.precision import Layer

_ENTRIES = 20  # of a section, and
_PROFILES = 3  # in the printed report. The page has them all.
_ON_TORCH = "results are right, but nothing fuses across it. The manual lists the operators that are native."


class Line(NamedTuple):
    """One line of the report, the source line that it is about, and what to do."""

    text: str
    file: str = ""
    line: int = 0
    fix: str = ""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return self.text + f"    # {self.file}:{self.line}" * bool(self.file)


class Compiled:
    """One recording that is kept, with its native code: what `Report.variants` holds."""

    def __init__(self, name: str, variant: Variant) -> None:
        self.name = name
        """Of the function or module that was recorded."""
        self.calls: int = variant.hits
        """How many calls have run it."""
        self._natives, self._guards = variant.natives, variant.guards

    @cached_property
    def guards(self) -> list[str]:
        """What must hold for a call to run it."""
        return [*map(str, self._guards)]

    @cached_property
    def graph(self) -> str:
        """Its operators, as text."""
        return print_graph(self._natives[0].graph, brief=True)

    @property
    def profile(self) -> Profile | None:
        """The time of each kernel in its latest call, or None if it has not run."""
        return _profile(self._natives[0])

    def _parts(self) -> Iterator[tuple[str, Native, Profile | None]]:
        for number, native in enumerate(self._natives):
            yield self.name + ", backward" * bool(number), native, _profile(native)

    def __repr__(self) -> str:
        return f"<{self.name}: {counted(self.calls, 'call')}, {counted(len(self._guards), 'guard')}>"


def _profile(native: Native) -> Profile | None:
    return profile(native.executable) if native.executable else None


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for the reasons, the source lines and the time of each kernel."""

    name: str
    recordings: int
    """How many calls were recorded, those whose recording was discarded included."""
    compiled_calls: int
    """How many calls ran on native code. After a graph break, each compiled part counts."""
    variants: list[Compiled]
    """The recordings that are kept, the most used first."""
    graph_breaks: list[str]
    """What kept calls in Python, each with its place."""
    torch_ops: list[str]
    """Operators that run on torch's kernels, such as `aten.linalg_qr.default`."""
    precisions: dict[str, str]
    """With a `precision`: by the name of each weight that multiplies or is looked up, what it has, or "float"."""
    _sections: dict[str, list[Line]]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the whole report as one page that needs no other file."""
        from drypoint.jit.explain.html import page

        text = page(self).encode(errors="backslashreplace")
        with writing(path) as file:
            file.write(text)

    def _repr_html_(self) -> str:
        from drypoint.jit.explain.html import page

        style = "width: 100%; height: 40em; border: 0; resize: vertical"
        return f'<iframe sandbox title="Drypoint report" style="{style}" srcdoc="{html.escape(page(self))}"></iframe>'

    def _figures(self) -> list[str]:
        return [
            counted(self.recordings, "recording"),
            counted(len(self.variants), "variant"),
            counted(self.compiled_calls, "native call"),
            counted(len(self.graph_breaks), "graph break"),
            f"{counted(len(self.torch_ops), 'operator')} left to torch",
        ]

    def __str__(self) -> str:
        lines = [f"{self.name}: {', '.join(self._figures())}"]
        for title, entries in self._sections.items():
            lines += ["", f"{title}:"]
            for entry in entries[:_ENTRIES]:
                lines += [f"  {entry}", *[f"      {entry.source}"] * bool(entry.source)]
                lines += [f"    Fix: {entry.fix}"] * bool(entry.fix)
            lines += [f"  ... and {len(entries) - _ENTRIES} more, which save_html shows"] * (len(entries) > _ENTRIES)
        for variant in self.variants[:_PROFILES]:
            for title, _, times in variant._parts():
                lines += ["", f"Kernels of {title}, in its latest call:", str(times)] if times and times.steps else []
        return "\n".join(lines)

    __repr__ = __str__


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _placed(text: str, fix: str = "") -> Line:
    """`text` may end with its place, as a comment."""
    found = re.fullmatch(r"(.*)    # (.+):(\d+)", text, re.DOTALL)
    return Line(found[1], found[2], int(found[3]), fix) if found else Line(text, fix=fix)


def _left_in_float(layers: Sequence[Layer]) -> list[Line]:
    reasons = {f"{', '.join(layer.names)}: {layer.reason}": layer.location for layer in layers if not layer.bits}
    return [Line(text, place.file, place.line) if place else Line(text) for text, place in reasons.items()]


def _recordings(dispatchers: Sequence[Dispatcher]) -> Iterator[Line]:
    first: dict[str, int] = {}
    for dispatcher in dispatchers:
        if dispatcher.log.reasons:
            first[dispatcher.name] = first.get(dispatcher.name, 0) + 1
    for name, count in first.items():
        yield Line(f"{name} at its first call" if count == 1 else f"{name} at its first call, for each of {count}")
    for dispatcher in dispatchers:
        for reason in dispatcher.log.reasons[1:]:
            yield _placed(f"{dispatcher.name} again, because {reason}")


def _breaks(dispatchers: Sequence[Dispatcher]) -> list[Line]:
    refusals = {refusal.site: refusal.fix for dispatcher in dispatchers for refusal in dispatcher.log.refusals}
    return [
        Line(f"{cause} cannot be recorded", place.file, place.line, fix) for (cause, place), fix in refusals.items()
    ]


def report(name: str, dispatchers: Sequence[Dispatcher]) -> Report:
    kept = [(dispatcher.name, variant) for dispatcher in dispatchers for variant in dispatcher.variants]
    nodes = [node for _, variant in kept for node in variant.torch_nodes]
    on_torch = [*{Line(node.attrs["target"], *(node.location or ())[:2]): None for node in nodes}]
    on_torch[-1:] = [entry._replace(fix=_ON_TORCH) for entry in on_torch[-1:]]
    breaks = _breaks(dispatchers)
    notes = [(one.name, one.log.notes) for one in dispatchers]
    notes += [(name, native.notes) for name, variant in kept for native in variant.natives]
    layers = [*dict.fromkeys(layer for _, variant in kept for layer in variant.recording.layers)]
    if breaks and dispatchers[0].options.precision:
        notes.append((name, {"computes in float in the frames that run in Python": ""}))
    sections = {
        "Graph breaks (these frames ran in Python, and what they call is compiled)": breaks,
        "Notes": [_placed(f"{name} {note}", fix) for name, found in notes for note, fix in found.items()],
        "Left to torch": on_torch,
        "Left in float": _left_in_float(layers),
        "Recorded": [*_recordings(dispatchers)],
    }
    return Report(
        name,
        sum(len(dispatcher.log.reasons) for dispatcher in dispatchers),
        sum(dispatcher.budget.compiled_calls for dispatcher in dispatchers),
        sorted((Compiled(*pair) for pair in kept), key=lambda variant: -variant.calls),
        [*map(str, breaks)],
        sorted({entry.text for entry in on_torch}),
        {", ".join(layer.names): f"int{layer.bits}" if layer.bits else "float" for layer in layers},
        {title: entries for title, entries in sections.items() if entries},
    )
