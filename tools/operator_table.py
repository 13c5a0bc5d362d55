"""Write the table of native operators into docs/operators.md, from the lowerings themselves."""

import re
from collections import defaultdict
from pathlib import Path

import torch

from drypoint import lowering
from drypoint.host.internals import composite_kernel

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
START = "<!-- What follows is written by tools/operator_table.py. -->\n"
# The recorder answers these from what it knows of sizes and memory, or makes a check of them.
RECORDED = {"as_strided", "resize_", "_local_scalar_dense", "sym_is_contiguous", "sym_numel", "sym_size", "sym_stride"}
RECORDED.add("sym_storage_offset")
FAMILIES = {
    "On lists of tensors, and fused optimizers": r"_foreach_|_fused_",
    "Backwards": r".*backward",
    "Matrix products, convolution, attention": (
        r".*(mm|mm_for_cpu|mv|dot|addr|cross|conv.*|attention.*|trilinear|layer_fwd)$"
    ),
    "Fourier transforms": r"_?fft_",
    "Recurrent layers": r"lstm|gru|rnn_|.*_sequence",
    "Linear algebra": r".*(cholesky|solve|det$|inv_ex|check_errors)",
    "Normalisation and softmax": r".*(batch|layer|group|weight)_norm|.*softmax",
    "Pooling and resampling": r".*(pool|upsample|grid|im2col|col2im)",
    "Losses": r".*(loss|cross_entropy)",
    "Special functions": r"special_|.*gamma|erfinv|i0",
}


def native_names():
    aten = {name: known for name, known in lowering.OPERATORS.items() if "::" not in name}
    return {name for name, known in aten.items() if known.lowering or known.complex or known.composite or known.random}


def core_overloads():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    packets = ((getattr(torch.ops.aten, name, None), overload) for name, _, overload in names if "::" not in name)
    found = (getattr(packet, overload or "default", None) for packet, overload in packets)
    return [op for op in found if op is not None and torch.Tag.core in op.tags]


def core_left_to_torch():
    covered = native_names() | RECORDED
    return sorted({name for op in core_overloads() if (name := op._opname) not in covered and not composite_kernel(op)})


def _family(name):
    if lowering.support(name).random:
        return "Random numbers"
    if lowering.support(name).sized_by_data:
        return "Sized by their data"
    return next((title for title, pattern in FAMILIES.items() if re.match(pattern, name)), "Others")


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lstrip("_"), name)))


def page():
    names, families = native_names(), defaultdict(list)
    for name in names:
        if not (name.endswith("_") and name[:-1] in names):
            families[_family(name)].append(name)
    titles = [*sorted(families.keys() - {"Others"}), "Others"]
    left, on_complex = core_left_to_torch(), [name for name, known in lowering.OPERATORS.items() if known.complex]
    lines = [
        f"Of Core ATen, these are left to torch: {_listed(left)}." if left else "All of Core ATen is native.",
        "",
        "| Family | ATen operators |",
        "|---|---|",
        *(f"| {title} | {_listed(families[title])} |" for title in titles),
        "",
        f"These are native on complex numbers: {_listed(on_complex)}.",
    ]
    return PAGE.read_text().partition(START)[0] + START + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
