"""`drypoint inspect`. It needs neither torch nor LLVM, and runs nothing from the file."""

import argparse
import html
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from drypoint._files import writing
from drypoint.cli.terminal import printable, size_text, table
from drypoint.ir import control
from drypoint.ir.edit import every_node, given_symbols, host_calls
from drypoint.ir.graph import Graph, Node
from drypoint.ir.integers import precisions
from drypoint.ir.printer import print_graph, short_name
from drypoint.ir.signature import ConstantArgument, CustomObjArgument, InputKind, Interface, SymIntArgument
from drypoint.runtime.callbacks import needs_torch, operator_name
from drypoint.runtime.format.archive import SOLE_ENTRY, Archive, EntryPoint, is_weight, naming
from drypoint.runtime.format.code import why_unusable
from drypoint.runtime.ports import output_names

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
summary { font-size: 1.15rem; font-weight: 600; margin-top: 1rem; cursor: pointer }
td, pre { font: 13px/1.5 ui-monospace, monospace }
td { padding: 2px 2em 2px 0; border-bottom: 1px solid #8883 }
table { border-collapse: collapse } pre { overflow-x: auto }
"""


def main(options: argparse.Namespace) -> None:
    with naming(options.archive):
        archive = Archive(options.archive, mapped=True, verify=options.verify)
        entries, graphs = {}, {}
        for name, entry in archive.entry_points().items():
            interface = entry.interface()
            graph = entry.graph(interface)
            entries[name] = _facts(archive, entry, graph, interface)
            graphs[name] = print_graph(graph, brief=True) if options.graph or options.html else ""
    prefixes = {name: f"{name}: " if archive.is_named else "" for name in entries}
    if options.html:
        page = _page(options.archive, [_html_sections(prefixes[name], entries[name], graphs[name]) for name in entries])
        if options.html == "-":
            print(page)
            return
        with writing(options.html) as file:
            file.write(page.encode())
    if options.json:
        if options.graph:
            entries = {name: facts | {"graph": graphs[name]} for name, facts in entries.items()}
        whole = {"version": archive.version, "entries": entries} if archive.is_named else entries[SOLE_ENTRY]
        print(json.dumps(whole, indent=2))
        return
    for name, facts in entries.items():
        for title, rows in _sections(facts):
            print(f"{printable(prefixes[name])}{title}\n{table(rows)}")
        if options.graph:
            print(f"\n{printable(graphs[name])}")


def _nodes(graph: Graph) -> Iterator[Node]:
    """Those in branches and loops too, but not those that an operator is made of."""
    inside_calls = {
        node.attrs["body"] for node in every_node(graph) if node.op is control.call and "body" in node.attrs
    }
    return every_node(graph, inside_calls)


def _facts(archive: Archive, program: EntryPoint, graph: Graph, interface: Interface) -> dict[str, Any]:
    types = {port.value.name: port.value.type for port in graph.inputs}
    changed = {value.name for value in graph.mutations}
    outputs = iter(graph.outputs)

    def described(name: str, arg: Any, type: Any) -> dict[str, Any]:
        if isinstance(arg, ConstantArgument | SymIntArgument | CustomObjArgument):
            value = getattr(arg, "value", None)
            what = f"int {arg.size}" if isinstance(arg, SymIntArgument) else f"= {getattr(value, 'text', repr(value))}"
            return {"name": name, "type": getattr(arg, "class_fqn", what)}
        shape = [size if isinstance(size, int) else str(size) for size in type.shape]
        return {"name": name, "type": str(type), "dtype": type.dtype.long_name, "shape": shape}

    paths = [path for name, tree in interface.arguments.items() for path in tree.paths(name)]
    weights = program.weights(graph, interface)
    state: list[dict[str, Any]] = [
        described(str(spec.target), spec.arg, types[spec.arg.name])
        | {"kind": spec.kind.name.lower(), "aliases": spec.aliases, "mutated": spec.arg.name in changed}
        | {"bytes": len(weights[str(spec.target)].data) if is_weight(spec) else 0}
        for spec in interface.signature.ports
        if spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN)
    ]
    hosted = sorted({node.attrs["target"] for node in host_calls(graph)})
    return {
        "version": archive.version,
        "inputs": [
            described(path, spec.arg, types.get(spec.arg.name)) | {"mutated": spec.arg.name in changed}
            for path, spec in zip(paths, interface.user_inputs)
        ],
        "outputs": [
            described(name, spec.arg, next(outputs).value.type if spec.arg.in_graph else None)
            for name, spec in zip(output_names(interface.call_spec.out_spec), interface.user_outputs)
        ],
        "ranges": {symbol.name: {"min": symbol.low, "max": symbol.high} for symbol in given_symbols(graph)},
        "constraints": [str(rule) for rule in interface.constraints],
        "state": state,
        "parameters": sum(math.prod(item.get("shape", [0])) for item in state if item["kind"] == "parameter"),
        "precision": precisions(graph),
        "operators": dict(Counter(map(short_name, _nodes(graph))).most_common()),
        "custom_operators": [operator_name(target) for target in hosted if not needs_torch(target)],
        "torch_operators": [operator_name(target) for target in hosted if needs_torch(target)],
        "module_calls": [entry.fqn for entry in interface.module_calls if entry.signature and entry.fqn],
        "targets": [{"name": str(entry), "current": not why_unusable(program, entry)} for entry in program.code],
        "extra_files": list(archive.extra_files()),
    }


def _sections(facts: dict[str, Any]) -> Iterator[tuple[str, list[tuple[object, ...]]]]:
    for side in ("inputs", "outputs"):
        yield side.title(), [(x["name"], x["type"], "changed in place" * x.get("mutated", False)) for x in facts[side]]
    ranges = [
        f"{r['min']} <= {name}" + f" <= {r['max']}" * (r["max"] is not None) for name, r in facts["ranges"].items()
    ]
    yield "Ranges", [(text,) for text in ranges + facts["constraints"] or ["every size is fixed"]]
    state, operators = facts["state"], facts["operators"]
    commonest = ", ".join(f"{count} {name}" for name, count in list(operators.items())[:6])
    targets = [target["name"] + " (outdated, not run)" * (not target["current"]) for target in facts["targets"]]
    summary = {
        "format": f"version {facts['version']}",
        "parameters": f"{facts['parameters']:,}",
        "precision": ", ".join(facts["precision"]),
        "weights": f"{size_text(sum(item['bytes'] for item in state))} in {len(state)} tensors",
        "changed by calls": sum(item["mutated"] for item in state) or "",
        "nodes": f"{sum(operators.values())}: {commonest}" + ", ..." * (len(operators) > 6),
        "custom operators": ", ".join(facts["custom_operators"]),
        "need torch": ", ".join(facts["torch_operators"]),
        "module calls": ", ".join(facts["module_calls"]),
        "extra files": ", ".join(facts["extra_files"]),
        "code for": ", ".join(targets) or "no CPU: it is built at load",
    }
    yield "Summary", [row for row in summary.items() if row[1]]


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _html_sections(prefix: str, facts: dict[str, Any], graph: str) -> str:
    def rows(cells: list[tuple[object, ...]]) -> str:
        lines = ("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in cells)
        return f"<table>{''.join(lines)}</table>"

    state = [(x["name"], x["type"], x["kind"], size_text(x["bytes"]), " ".join(x["aliases"])) for x in facts["state"]]
    parts = [(title, rows(cells), " open") for title, cells in _sections(facts)]
    parts += [("State", rows([*state]), ""), ("Graph", f"<pre>{_text(graph)}</pre>", "")]
    return "\n".join(
        f"<details{shown}><summary>{_text(prefix)}{title}</summary>{inside}</details>" for title, inside, shown in parts
    )


def _page(name: str, sections: list[str]) -> str:
    body = "\n".join(sections)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{_text(name)}</title><style>{_STYLE}</style><body><h1>{_text(name)}</h1>\n{body}</body></html>"
    )
