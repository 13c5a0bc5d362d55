"""A report as one HTML page. It has no script and loads nothing, and every string passes through `_tag`."""

import html
import linecache
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from drypoint.ir import control
from drypoint.ir.graph import Graph, Location, Node
from drypoint.ir.printer import Names, call_text, short_name
from drypoint.jit.explain.report import Compiled, Line, Report, counted
from drypoint.runtime.native.profile import Profile, StepTime

_SOURCES = 4  # lines shown beside a kernel; the others are folded
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; --faint: #8882; --accent: #3b82c4 }
body { max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 0 .6rem } h2 { font-size: 1.15rem; margin: 1.6rem 0 .4rem }
code, td { font: 13px/1.5 ui-monospace, monospace } .dim { opacity: .65 }
.figures span { display: inline-block; margin: 0 .5rem .4rem 0; padding: .25rem .7rem; border-radius: 1rem;
  background: var(--faint) }
ul { padding-left: 1.2rem; margin: 0 } li { margin: .45rem 0 } .fix { color: var(--accent) }
summary { cursor: pointer; padding: .15rem 0 } details details { margin-left: 1.1rem }
.variant { border: 1px solid #8885; border-radius: .4rem; padding: .4rem .8rem; margin: .6rem 0 }
.variant > summary, .variant > details > summary { font-weight: 600 } .variant > details { margin: .3rem 0 }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% } .kernels { min-width: 52rem }
th { text-align: left; font-size: 13px } td, th { padding: .2rem .7rem .2rem 0; vertical-align: top }
td { border-top: 1px solid var(--faint) } .number, th { white-space: nowrap } .number { text-align: right }
.kernels td:nth-child(6) { width: 24% } .kernels td:last-child { width: 44%; max-width: 0 }
.kernels td div { white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
.kernels td div:hover { white-space: normal }
meter { width: 4rem; margin-left: .4rem } td details { margin: 0 }
.node { padding: 0 0 0 2.6rem; text-indent: -1.5rem } .torch { background: #e0a03040 }
"""
_HEAD = (
    '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    f"<style>{_STYLE}</style>"
)


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *contents: object, kind: str = "", attributes: str = "") -> _Markup:
    """`name`, `kind` and `attributes` are ours. Contents that are not markup are escaped."""
    inside = "".join(part if type(part) is _Markup else html.escape(str(part)) for part in contents)
    opening = " ".join(filter(None, (name, kind and f'class="{kind}"', attributes)))
    return _Markup(f"<{opening}>{inside}</{name}>")


def _folded(title: Iterable[object], contents: Iterable[object], opened: bool = False, kind: str = "") -> _Markup:
    return _tag("details", _tag("summary", *title), *contents, kind=kind, attributes="open" * opened)


def _source(file: str, line: int) -> _Markup:
    text = linecache.getline(file, line).strip()
    return _tag("div", _tag("code", _tag("span", f"{os.path.basename(file)}:{line} ", kind="dim"), text))


def _entry(entry: Line) -> _Markup:
    source = [_source(entry.file, entry.line)] if entry.file else []
    return _tag("li", entry.text, *source, *[_tag("div", f"Fix: {entry.fix}", kind="fix")] * bool(entry.fix))


def _kernel(kernel: StepTime, times: Profile) -> _Markup:
    share, limits = kernel.seconds / (times.seconds or 1), times.limits
    lines = [_source(*place) for place in dict.fromkeys(location[:2] for location in kernel.locations)]
    if len(lines) > _SOURCES + 1:
        lines[_SOURCES:] = [_folded([f"{len(lines) - _SOURCES} more lines"], lines[_SOURCES:])]
    numbers: list[list[object]] = [
        [f"{kernel.seconds * 1e3:.4f}"],
        [f"{share:.1%}", _tag("meter", attributes=f'value="{share:.3f}"')],
        [kernel.calls],
        [f"{kernel.gflops:.1f} ({kernel.gflops / limits.gflops:.0%})"],
        [f"{kernel.gbytes:.1f} ({kernel.gbytes / limits.gbytes:.0%})"],
    ]
    cells = [_tag("td", *number, kind="number") for number in numbers]
    return _tag("tr", *cells, _tag("td", kernel.summary), _tag("td", *lines))


def _kernels(times: Profile) -> list[_Markup]:
    heads = [_tag("th", name, kind="number") for name in ("ms", "share", "calls", "GFLOP/s", "GB/s")]
    head = _tag("tr", *heads, _tag("th", "kernel"), _tag("th", "source"))
    table = _tag("table", head, *(_kernel(kernel, times) for kernel in times.kernels), kind="kernels")
    return [_tag("p", str(times).partition("\n")[0], kind="dim"), _tag("div", table, kind="wide")]


@dataclass
class _Fold:
    """Operators that ran one after the other in one module, and the folds of the modules that it called."""

    path: str
    items: list["_Fold | _Markup"] = field(default_factory=list)
    count: int = 0

    def holds(self, path: str) -> bool:
        return not self.path or (path.startswith(self.path) and path[len(self.path) :][:1] in ("", ".", "["))

    def contents(self, seconds: dict[str, float]) -> list[_Markup]:
        return [item.folded(seconds) if isinstance(item, _Fold) else item for item in self.items]

    def folded(self, seconds: dict[str, float]) -> _Markup:
        time = f", {seconds[self.path] * 1e3:.3g} ms" if self.path in seconds else ""
        title = _tag("code", self.path), _tag("span", f" {counted(self.count, 'operator')}{time}", kind="dim")
        return _folded(title, self.contents(seconds))


def _prefixes(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _node(node: Node, names: Names) -> _Markup:
    operands = [names[value] for value in node.inputs]
    text = call_text(node, operands) if node.op is control.call else f"{node.op.name} {', '.join(operands)}"
    if node.outputs:
        results = ", ".join(names.give(value, short_name(node)) for value in node.outputs)
        text = f"{results} = {text} : {', '.join(repr(value.type) for value in node.outputs)}"
    place = f"  # {os.path.basename(str(node.location))}" if node.location else ""
    on_torch = node.op is control.call and "body" not in node.attrs
    return _tag("div", _tag("code", text, _tag("span", place, kind="dim")), kind="node" + " torch" * on_torch)


def _module_times(steps: Sequence[StepTime]) -> dict[str, float]:
    """A kernel that is fused across modules counts for the first."""
    seconds: dict[str, float] = {}
    for step in steps:
        for path in _prefixes(step.locations[0].module) if step.locations else ():
            seconds[path] = seconds.get(path, 0) + step.seconds
    return seconds


def _graph(graph: Graph, steps: Sequence[StepTime]) -> list[_Markup]:
    names, stack = Names(), [_Fold("")]
    inputs = [f"{names.give(port.value, port.value.name)}: {port.value.type}" for port in graph.inputs]
    for node in graph.nodes:
        path = (node.location or Location("", 0, stack[-1].path)).module
        while not stack[-1].holds(path):
            stack.pop()
        for prefix in _prefixes(path):
            if len(prefix) > len(stack[-1].path):
                stack.append(_Fold(prefix))
                stack[-2].items.append(stack[-1])
        stack[-1].items.append(_node(node, names))
        for fold in stack:
            fold.count += 1
    ends = [f"{names[target]} <- {names[value]}" for target, value in graph.mutations.items()]
    ends.append(f"return {', '.join(names[port.value] for port in graph.outputs)}")
    listed = _folded([counted(len(inputs), "input")], _lines(inputs))
    return [listed, *stack[0].contents(_module_times(steps)), *_lines(ends)]


def _lines(texts: Iterable[str]) -> list[_Markup]:
    return [_tag("div", _tag("code", text), kind="node") for text in texts]


def _guards(variant: Compiled) -> _Markup:
    """By the file of the code that read what they guard."""
    files: dict[str, list[_Markup]] = {}
    for guard in variant._guards:
        place = _tag("span", f"  # line {guard.line}" * bool(guard.code), kind="dim")
        line = _tag("div", _tag("code", guard.test, place), kind="node")
        files.setdefault(guard.code.co_filename if guard.code else "The call itself", []).append(line)
    groups = [_folded([file, _tag("span", f" {len(lines)}", kind="dim")], lines) for file, lines in files.items()]
    return _folded([counted(len(variant._guards), "guard")], groups)


def _variant(variant: Compiled, opened: bool) -> _Markup:
    parts = []
    for title, native, times in variant._parts():
        if times and times.steps:
            parts.append(_folded([f"Kernels of {title}, in its latest call"], _kernels(times), True))
        heading = f"Graph of {title}: {counted(len(native.graph.nodes), 'operator')}"
        parts.append(_folded([heading], _graph(native.graph, times.steps if times else ()), True))
    heads = [variant.name, _tag("span", f" {counted(variant.calls, 'call')}", kind="dim")]
    return _folded(heads, [*parts, _guards(variant)], opened, "variant")


def page(report: Report) -> str:
    body = [_tag("h1", report.name), _tag("div", *(_tag("span", text) for text in report._figures()), kind="figures")]
    for title, entries in report._sections.items():
        body += [_tag("h2", title), _tag("ul", *map(_entry, entries))]
    body += [_tag("h2", "Variants")] * bool(report.variants)
    body += [_variant(variant, number == 0) for number, variant in enumerate(report.variants)]
    return f"{_HEAD}{_tag('title', f'{report.name} in Drypoint')}{_tag('body', *body)}</html>\n"
