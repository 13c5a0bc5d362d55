"""Hash the graph, the guards and the LLVM text of each workload. A refactoring must leave the hashes as they are.

Run it before and after a change, with the same Python and torch, and compare what it prints. To see what differs, let
each run write its texts to a folder, and compare the folders.
"""

import argparse
import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch

import drypoint
from benchmarks import workloads
from drypoint.codegen import write_module
from drypoint.codegen.targets import TARGETS
from drypoint.ir.graph import Graph
from drypoint.ir.printer import print_graph
from drypoint.passes import make_plan
from tests import architectures

# The benchmark's workloads that need no download, and shrunk models of the kinds that do.
DEFAULT = (
    *("policy_mlp", "lstm_loop", "train_mlp", "train_gpt", "train_cnn"),
    *("BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"),
    *("ResNetForImageClassification", "ViTForImageClassification"),
)
# What differs between checkouts and processes: the place of a line of source, an address, and our own modules' names.
_INCIDENTAL = re.compile(r" +# \S+:\d+|[0-9a-f]{6,}(?=>)|\bdrypoint(\.[a-z_]+)+\.(?=_?[A-Z])")
_ITEM = re.compile(r"^(list\(.*\))\[\d+\]")  # of a set, whose order differs between processes

Capture = tuple[str, list[Graph], list[str]]  # how it was made, its graphs, and its guards


def _in_fixed_order(guards: list[str]) -> Iterator[str]:
    for collection, run in itertools.groupby(guards, lambda guard: (item := _ITEM.match(guard)) and item[1]):
        unnumbered = [_ITEM.sub(r"\1[]", guard) for guard in run]
        yield from sorted(unnumbered) if collection else unnumbered


def _compiled(function, calls) -> Capture:
    fast = drypoint.compile(function, fullgraph=True)
    for args, kwargs in calls:
        fast(*args, **kwargs)
    variants = drypoint.explain(fast).variants
    graphs = [native.graph for variant in variants for native in variant._natives]
    return "compile", graphs, [guard for variant in variants for guard in _in_fixed_order(variant.guards)]


def _record(name: str) -> Iterator[Capture]:
    if name not in architectures.ARCHITECTURES:
        function, args = workloads.load(name, threads=1)
        yield _compiled(function, [(args, {})] * 2)
        return
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = architectures.build(name)
    yield _compiled(model, [((), architectures.inputs(name, *size)) for size in ((2, 9), (3, 12))])
    shapes = {key: dict.fromkeys(axes, drypoint.Dim.DYNAMIC) for key, axes in architectures.varying_axes(name).items()}
    program = drypoint.export(model, (), architectures.inputs(name), dynamic_shapes=shapes)
    yield "export", [program.graph], [str(program.range_constraints)]


def texts(name: str) -> Iterator[tuple[str, str]]:
    """A label and a text for each stage of a workload. The code is for AVX2, whatever this CPU is."""
    target = TARGETS["avx2"]
    for how, graphs, guards in _record(name):
        stages = {
            "graph": [print_graph(graph) for graph in graphs],
            "guards": guards,
            "llvm": [write_module(make_plan(graph, target).kernels, target)[0].text() for graph in graphs],
        }
        for stage, parts in stages.items():
            yield f"{name}.{how}.{stage}", _INCIDENTAL.sub("", "\n".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT, help="of the benchmark's workloads, or of architectures")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write the texts there too")
    options = parser.parse_args()
    for name in options.names:
        for label, text in texts(name):
            print(hashlib.sha256(text.encode()).hexdigest()[:16], label)
            if options.write:
                options.write.mkdir(parents=True, exist_ok=True)
                (options.write / f"{label}.txt").write_text(text)


if __name__ == "__main__":
    main()
