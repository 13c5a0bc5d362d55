"""Turn the JSON of `benchmarks.run` into Markdown tables and a chart. Later files replace workloads of earlier ones."""

import argparse
import contextlib
import json
import math
import os
import platform
import re
import statistics
from importlib import metadata
from pathlib import Path

from benchmarks import suite
from benchmarks.suite import ARCHITECTURES, GENERATION, HUB, INFERENCE, TOKENS, TRAINING

PEERS = ("onnxruntime", "openvino")
TRAINERS = ("eager", "eager-fused", "torch.compile")
MAIN = (*TRAINERS, *PEERS, "drypoint", "drypoint-frozen")
# What is compared: the figure, the workloads, our engine, and the engines whose best it is divided into.
RATIOS = [
    ("Frozen, against the faster of ONNX Runtime and OpenVINO", "call", INFERENCE, "drypoint-frozen", PEERS),
    ("The same, hub models only", "call", HUB, "drypoint-frozen", PEERS),
    ("The same, six other architectures", "call", ARCHITECTURES, "drypoint-frozen", PEERS),
    ("Live weights, against the faster of those two", "call", INFERENCE, "drypoint", PEERS),
    ("Live weights, against frozen", "call", INFERENCE, "drypoint", ["drypoint-frozen"]),
    ("Live weights, against eager", "call", INFERENCE, "drypoint", ["eager"]),
    ("Live weights, against torch.compile", "call", INFERENCE, "drypoint", ["torch.compile"]),
    ("Call overhead, against ONNX Runtime", "call", ["policy_mlp"], "drypoint", ["onnxruntime"]),
    ("AVX2, frozen, against OpenVINO on AVX2", "call", INFERENCE, "drypoint-avx2", ["openvino-avx2"]),
    ("bfloat16, against our float32", "call", ["bert_1x128"], "drypoint-bf16", ["drypoint"]),
    ("Training, against the fastest of torch's three ways", "call", TRAINING, "drypoint", TRAINERS),
    ("Text generation, against eager", "call", GENERATION, "drypoint", ["eager"]),
    ("Exported with symbolic sizes, against static", "call", HUB, "export-symbolic", ["export-static"]),
    ("Archive, against `compile`", "call", HUB, "archive", ["drypoint"]),
    ("Packed archive, against frozen", "call", HUB, "archive-packed", ["drypoint-frozen"]),
    ("Time to the third result, against torch.compile", "setup", INFERENCE, "drypoint", ["torch.compile"]),
    ("The same in training", "setup", TRAINING, "drypoint", ["torch.compile"]),
]
INT8_PEERS = ("onnxruntime-int8", "onnxruntime-int8-float-head", "openvino-int8")
# What is compared at each precision: the workloads, our engine, and the peers whose best time and error it is held to.
PRECISION_RATIOS = [
    ("int16, against the faster float32 peer", HUB, "drypoint-int16", PEERS),
    ("int8 transformers, against the better int8 peer", suite.TRANSFORMERS, "drypoint-int8", INT8_PEERS),
    ("int8 ResNet-50, against the same", ["resnet50"], "drypoint-int8", INT8_PEERS),
    ("int8 decoding, against Q8_0", [suite.DECODING], "drypoint-int8", ["llama.cpp-q8_0"]),
    ("int8 prompt, against Q8_0", [suite.PROMPT], "drypoint-int8", ["llama.cpp-q8_0"]),
    ("int4 decoding, against Q4_0", [suite.DECODING], "drypoint-int4", ["llama.cpp-q4_0"]),
    ("int4 prompt, against Q4_0", [suite.PROMPT], "drypoint-int4", ["llama.cpp-q4_0"]),
    ("int8 decoding from a file, against Q8_0", [suite.DECODING], "archive-int8", ["llama.cpp-q8_0"]),
    ("int8 prompt from a file, against Q8_0", [suite.PROMPT], "archive-int8", ["llama.cpp-q8_0"]),
    ("int4 decoding from a file, against Q4_0", [suite.DECODING], "archive-int4", ["llama.cpp-q4_0"]),
    ("int4 prompt from a file, against Q4_0", [suite.PROMPT], "archive-int4", ["llama.cpp-q4_0"]),
]
COLOURS = {
    "torch.compile": "#b9b9b9",
    "onnxruntime": "#e0b060",
    "openvino": "#c9772e",
    "drypoint": "#6fa8dc",
    "drypoint-frozen": "#1c5a99",
}


def machine(threads):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [cpu[1] if cpu else platform.machine(), f"{threads} threads", f"Python {platform.python_version()}"]
    for package in ("torch", "transformers", "llvmlite", *PEERS, "nncf", "llama-cpp-python"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("OMP_", "DRYPOINT_CPU"))]
    return ", ".join(parts + settings)


def _table(title, heads, rows):
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return [f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)] if rows else []


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _grid(title, workloads, engines, cell):
    engines = [engine for engine in engines if any(engine in row for row in workloads.values())]
    rows = [[name, *(cell(row[e]) if e in row else "" for e in engines)] for name, row in workloads.items()]
    return _table(title, ["workload", *engines], [row for row in rows if any(row[1:])])


def _multiples(workloads, figure, names, ours, others):
    """The least figure of `others` over that of `ours`, for each of the named workloads that lacks no engine."""
    found = {}
    for name in names:
        row, rivals = workloads.get(name, {}), [other for other in others if name in suite.ENGINES[other]]
        if {ours, *rivals} <= row.keys():
            found[name] = min(row[rival][figure] for rival in rivals) / row[ours][figure]
    return found


def _extreme(which, values, style=".2f"):
    name = which(values, key=values.get)
    return f"{values[name]:{style}} ({name})" if len(values) > 1 else f"{values[name]:{style}}"


def _summary(title, found, names):
    if len(found) < len(names):
        title += f" ({len(found)} of {len(names)} workloads)"
    return [title, f"{statistics.geometric_mean(found.values()):.2f}", _extreme(min, found), _extreme(max, found)]


def _ratios(workloads):
    for title, figure, names, ours, others in RATIOS:
        if found := _multiples(workloads, figure, names, ours, others):
            yield _summary(title, found, names)


def _precision_ratios(workloads):
    for title, names, ours, peers in PRECISION_RATIOS:
        if speeds := _multiples(workloads, "call", names, ours, peers):
            errors = {name: workloads[name][ours]["error"] for name in speeds}
            shares = {name: 1 / x for name, x in _multiples(workloads, "error", names, ours, peers).items()}
            setups = {n: 1 / x for n, x in _multiples(workloads, "setup", names, ours, ["drypoint-frozen"]).items()}
            yield [
                *_summary(title, speeds, names),
                _extreme(max, errors, ".2g"),
                "" if peers == PEERS else _extreme(max, shares),
                _extreme(max, setups) if setups else "",
            ]


def _precision(workloads):
    """The tables of the integer engines. Each error stands beside the time that it buys."""
    workloads = {name: row for name, row in workloads.items() if row.keys() & suite.INTEGER_ENGINES}
    engines, heads = suite.PRECISION_RUN["engines"], ["what", "mean speed", "lowest", "highest", "largest error"]
    heads += ["largest error over the peer's", "longest time to the third result over our float32's"]

    def speeds(title, names, speed):
        rows = {}
        for name in filter(workloads.get, names):
            label = f"{name} (KL)" if name in suite.JUDGED_BY_KL else name
            rows[label] = {engine: _number(speed(name, cell["call"])) for engine, cell in workloads[name].items()}
            for engine in rows[label].keys() & suite.INTEGER_ENGINES:
                rows[label][engine] += f" ({workloads[name][engine]['error']:.2g})"
        return _grid(title, rows, engines, str)

    tokens = {suite.DECODING: TOKENS, suite.PROMPT: suite.PROMPT_TOKENS}
    ours = [engine for engine in engines if engine.startswith("drypoint")]
    return [
        *_table("Integer precision, as multiples", heads, [*_precision_ratios(workloads)]),
        *speeds("Median call, ms (error)", HUB, lambda name, call: call),
        *speeds("Tokens a second (error)", suite.LANGUAGE, lambda name, call: 1e3 * tokens[name] / call),
        *_grid("Time to the third result at each precision, s", workloads, ours, lambda cell: _number(cell["setup"])),
    ]


def markdown(results):
    workloads = results["workloads"]
    others = [engine for engine in suite.FLOAT_RUN["engines"] if engine not in MAIN]
    calls = {name: row for name, row in workloads.items() if name in INFERENCE + ARCHITECTURES + TRAINING}
    generation = {name: row for name, row in workloads.items() if name in GENERATION}
    exports = [
        [name, *map(_number, (row["torch.export"], row["drypoint"], row["torch.export"] / row["drypoint"]))]
        for name, row in results["export"].items()
    ]
    counts = {name: {e: cell for e, cell in row.items() if "recordings" in cell} for name, row in workloads.items()}
    starts = [[engine, *map(_number, row.values())] for engine, row in results["start-up"].items()]
    sections = [
        results["machine"] + ".",
        *_precision(workloads),
        *_table(
            "Drypoint's speed as a multiple", ["what", "geometric mean", "lowest", "highest"], [*_ratios(workloads)]
        ),
        *_grid("Median call, ms", calls, MAIN, lambda cell: _number(cell["call"])),
        *_grid("Median call of the other engines, ms", calls, others, lambda cell: _number(cell["call"])),
        *_grid(
            "Tokens a second, the prompt included", generation, MAIN, lambda cell: _number(1e3 * TOKENS / cell["call"])
        ),
        *_grid("Time to the third result from a cold cache, s", calls, MAIN[2:], lambda cell: _number(cell["setup"])),
        *_grid(
            "Peak memory, MiB",
            workloads,
            (*MAIN, "archive", *suite.INTEGER_ENGINES),
            lambda cell: _number(cell["peak"]),
        ),
        *_grid("Recordings", counts, (*MAIN, *suite.INTEGER_ENGINES), lambda cell: str(cell["recordings"])),
        *_grid("Difference from eager", workloads, [*MAIN[2:], *others], lambda cell: f"{cell['error']:.0e}"),
        *_table("A repeated export, s", ["workload", "torch.export", "drypoint", "ratio"], exports),
        *_table(
            "From process start to the first result or token",
            ["engine", "s", "peak MiB", "MiB beside other processes"],
            starts,
        ),
    ]
    return "\n\n".join(sections + [f"Failed: {', '.join(results['failures'])}."] * bool(results["failures"]))


def chart(workloads):
    """Bars of each engine's speed as a multiple of eager's, with each workload scaled to its own fastest."""
    left, width, step, y = 130, 520, 13, 56
    parts = ['<text x="10" y="18" font-weight="bold">Speed as a multiple of eager PyTorch (longer is faster)</text>']
    for number, (engine, colour) in enumerate(COLOURS.items()):
        x = left + 112 * number
        parts.append(
            f'<rect x="{x}" y="29" width="10" height="10" fill="{colour}"/><text x="{x + 14}" y="38">{engine}</text>'
        )
    for name, row in workloads.items():
        speeds = {e: row["eager"]["call"] / row[e]["call"] for e in COLOURS if e in row and "eager" in row}
        if speeds:
            parts.append(f'<text x="{left - 8}" y="{y + 4 + step * len(speeds) / 2}" text-anchor="end">{name}</text>')
        for engine, speed in speeds.items():
            length = math.ceil(width * speed / max(speeds.values()))
            parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="{step - 1}" fill="{COLOURS[engine]}"/>')
            parts.append(f'<text x="{left + length + 4}" y="{y + 10}" font-size="10">{speed:.1f}</text>')
            y += step
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--svg", type=Path, help="write the chart here")
    options = parser.parse_args()
    results, *later = (json.loads(file.read_text()) for file in options.files)
    for more in later:
        kept = [failure for failure in results["failures"] if failure.split()[-1] not in more["workloads"]]
        results |= {key: results[key] | more[key] for key in ("workloads", "export", "start-up")}
        results["failures"] = kept + more["failures"]
    print(markdown(results))
    if options.svg:
        options.svg.write_text(chart(results["workloads"]))


if __name__ == "__main__":
    main()
