"""What a pass gives, as text for people: a graph, a program of kernels, or a plan."""

import textwrap
from collections.abc import Iterable
from typing import Any

from drypoint.ir.graph import Graph
from drypoint.ir.kernels import Buffer, Expr, HostCall, Store
from drypoint.ir.plan import Address, Argument, HostStep, Plan, Step
from drypoint.ir.printer import Names, print_graph
from drypoint.passes.graph.split_on_cond import Fork
from drypoint.passes.schedule.lazy import Program

Stage = Graph | Fork | Program | Plan
_BLOCKS = ("stores", "stages", "then", "otherwise", "test", "body")  # fields whose items each get a line


def print_stage(stage: Stage) -> str:
    if isinstance(stage, Graph):
        return print_graph(stage, brief=True)
    if isinstance(stage, Fork):
        return "\n".join(_section(name, [print_stage(part)]) for name, part in stage._asdict().items())
    return print_plan(stage) if isinstance(stage, Plan) else _print_program(stage)


def print_plan(plan: Plan) -> str:
    text = _Printer().text
    sections = {f"kernel{number}": [text(kernel)] for number, kernel in enumerate(plan.kernels)}
    for name in ("constants", "setup_arena", "arena"):
        regions = getattr(plan, name).items()
        sections[name] = [f"@{word}: {' or '.join(map(str, region.sizes))} bytes" for word, region in regions]
    sections["setup"] = [*map(text, plan.setup)]
    sections["steps"] = [f"{number}: {text(step)}" for number, step in enumerate(plan.steps)]
    sections["checks"] = [f"{number}: {check.message}" for number, check in enumerate(plan.checks, 1)]
    return "\n".join(_section(name, lines) for name, lines in sections.items() if lines)


def _print_program(program: Program) -> str:
    text = _Printer().text
    sections = {
        "inputs": [f"{text(buffer)}: {buffer.dtype}[{buffer.size}]" for buffer in program.inputs],
        "outputs": [f"{text(buffer)}: {buffer.dtype}[{buffer.size}]" for buffer, _, _ in program.outputs],
        "setup": [*map(text, program.setup)],
        "steps": [*map(text, program.steps)],
    }
    return "\n".join(_section(name, lines) for name, lines in sections.items() if lines)


def _section(head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{head}:", *(textwrap.indent(line, "  ") for line in lines)])


class _Printer:
    """Prints the records of `ir.kernels` and `ir.plan` by their fields, so a new kind of kernel needs nothing here."""

    def __init__(self) -> None:
        self._buffers = Names()

    def text(self, item: Any) -> str:
        match item:
            case Buffer():
                return self._buffers.get(item) or self._buffers.give(item, item.role)
            case Argument(role, number):
                return f"{role}{number}"
            case Address(word, offset):
                return f"@{word}" if offset == 0 else f"@{word}+{offset}"
            case Expr():
                return self._expression(item)
            case Store(target, value, combine):
                return f"{self.text(target)} {combine or ''}= {self.text(value)}"
            case Step():
                place = f"  # {item.locations[0]}" if item.locations else ""
                return f"kernel{item.kernel}{self.text(item.addresses + item.numbers)}{place}"
            case HostCall():
                results = tuple(store.target for store in item.stores)
                return f"{self.text(results)} = {item.attrs['target']}{self.text(item.operands)}"
            case HostStep():
                words = tuple(Address(word, 0) for word in item.results)
                return f"{self.text(words)} = {item.attrs['target']}{self.text(item.operands)}"
            case tuple() if type(item) is tuple:
                return f"({', '.join(map(self.text, item))})"
            case tuple() if type(item).__module__ in (Expr.__module__, Plan.__module__):
                return self._record(item)
        return str(item)

    def _record(self, record: Any) -> str:
        """Fields that have their defaults are left out."""
        fields = {name: x for name, x in record._asdict().items() if x != record._field_defaults.get(name)}
        inline = ", ".join(f"{name}={self.text(x)}" for name, x in fields.items() if name not in _BLOCKS)
        lines = [_section(name, map(self.text, x)) for name, x in fields.items() if name in _BLOCKS and x]
        return "\n".join([f"{type(record).__name__}({inline})", *(textwrap.indent(line, "  ") for line in lines)])

    def _expression(self, expr: Expr) -> str:
        if expr.op in ("literal", "number", "result"):
            return expr.text or (expr.op if expr.op == "result" else str(expr.offset))
        if expr.op not in ("load", "index"):
            return f"{expr.dtype if expr.op == 'cast' else expr.op}{self.text(expr.args)}"
        steps = {axis: step if isinstance(step, int) else f"({step})" for axis, step in enumerate(expr.strides)}
        terms = [f"i{axis}" if step == 1 else f"{step}*i{axis}" for axis, step in steps.items() if step != 0]
        if expr.offset != 0 or not terms:
            terms.append(str(expr.offset))
        index = " + ".join(terms)
        if expr.args:
            index += " + {} if {}".format(*map(self.text, expr.args))
        return f"{self.text(expr.buffer)}[{index}]" if expr.op == "load" else f"({index})"
