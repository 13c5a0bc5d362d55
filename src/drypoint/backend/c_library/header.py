"""A library's C header."""

import re
from collections.abc import Iterable, Iterator, Sequence

from drypoint.backend.c_library.calls import Compiled
from drypoint.backend.c_library.writer import DTYPES
from drypoint.ir.edit import given_symbols
from drypoint.runtime.ports import Port, input_ports, output_ports

OWN_NAMES = ("model", "open", "close", "error", "reset", "seed", "state", "state_name")
_DTYPE_NAMES = {dtype.long_name: f"DRY_{dtype.name.upper()}" for dtype in DTYPES}

_TEXT = """\
/* Made by `drypoint build`, with code for {cpus}. Link with: -l{name} -lm -lpthread */
#ifndef DRY_LIBRARY_{name}_H
#define DRY_LIBRARY_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef DRY_TENSOR_DEFINED
#define DRY_TENSOR_DEFINED
enum {{
{dtypes}
}};

/* Row-major and contiguous. A bool is one byte. */
typedef struct {{ void *data; int32_t dtype; int32_t rank; const int64_t *shape; }} dry_tensor;
#endif

/* A handle has its own state and threads, and makes one call at a time. All handles share the weights. */
typedef struct {name}_model {name}_model;

/* NULL on failure. 0 threads are OMP_NUM_THREADS, or else one for each processor. */
{name}_model *{name}_open(int threads);
void {name}_close({name}_model *model);

/* Why the last call failed, or "" if it did not. For NULL, why opening may have failed. */
const char *{name}_error({name}_model *model);

{entries}
/* Put the state back as the file had it, and start the random numbers again. */
void {name}_reset({name}_model *model);

/* From here on, draw what PyTorch draws after torch.manual_seed(seed). A handle starts with seed 0. */
void {name}_seed({name}_model *model, uint64_t seed);

/* A read-only view of a parameter or a buffer, which later calls may change. 0 on success. */
int {name}_state({name}_model *model, const char *name, dry_tensor *tensor);

/* The names that {name}_state takes, from number 0. NULL after the last. */
const char *{name}_state_name(int number);

#ifdef __cplusplus
}}
#endif

#endif
"""


def function_names(library: str, entries: Iterable[str]) -> list[str]:
    """The C name of each entry point: `_` stands for what C does not allow, and is added until the name is free."""
    taken, names = {name.upper() for name in OWN_NAMES}, []
    for entry in entries:
        name = re.sub(r"\W", "_", entry, flags=re.ASCII)
        while not taken.isdisjoint(needed := {name.upper() + end for end in ("", "_INPUTS", "_OUTPUTS")}):
            name += "_"
        taken |= needed
        names.append(f"{library}_{name}")
    return names


def header_text(name: str, entries: Sequence[Compiled], cpus: Sequence[str]) -> str:
    dtypes = ",\n".join(f"  {constant} = {number}" for number, constant in enumerate(_DTYPE_NAMES.values()))
    declared = "\n".join(_declaration(name, entry) for entry in entries)
    return _TEXT.format(name=name, cpus=", ".join(cpus), dtypes=dtypes, entries=declared)


def _declaration(name: str, entry: Compiled) -> str:
    results = output_ports([port.value.type for port in entry.graph.outputs], entry.interface)
    inputs, outputs = (
        [port for port in ports if port.dtype != "constant"]
        for ports in (input_ports(entry.graph, entry.interface), results)
    )
    lines = [f"The entry point {entry.name}. 0 on success. The outputs belong to the model until its next call."]
    lines += [*_listed("inputs", inputs), *_listed("outputs", outputs)]
    for symbol in given_symbols(entry.graph):
        lines.append(f"  {symbol.low} <= {symbol}" + (f" <= {symbol.high}" if symbol.high is not None else ""))
    lines += [f"  {rule}" for rule in entry.interface.constraints]
    comment = "".join(f" * {_as_comment(line)}\n" for line in lines)
    upper = entry.function.upper()
    return (
        f"/*\n{comment} */\n"
        f"int {entry.function}({name}_model *model, const dry_tensor *inputs, dry_tensor *outputs);\n"
        f"enum {{ {upper}_INPUTS = {len(inputs)}, {upper}_OUTPUTS = {len(outputs)} }};\n"
    )


def _listed(side: str, ports: Sequence[Port]) -> Iterator[str]:
    for number, port in enumerate(ports):
        if port.dtype == "int":
            type = f"DRY_I64 [], whose value is {port.value}"
        else:
            type = f"{_DTYPE_NAMES[port.dtype]} [{', '.join(map(str, port.shape))}]"
        yield f"  {side}[{number}]  {port.name}: {type}" + (", changed in place" if port.mutated else "")


def _as_comment(text: str) -> str:
    """One line of ASCII that can neither end a comment nor start one, and has no trigraph or line splice."""
    plain = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", plain) + (
        "." if plain.rstrip().endswith("\\") else ""
    )
