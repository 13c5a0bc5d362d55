"""The LLVM text for a plan's kernels, and for the driver that runs them."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

from drypoint.codegen.attention import emit_attention
from drypoint.codegen.attention_backward import emit_attention_backward
from drypoint.codegen.builder import Module
from drypoint.codegen.contraction import emit_contraction
from drypoint.codegen.driver import emit_driver
from drypoint.codegen.kernel import KernelFunction
from drypoint.codegen.limits import emit_limits
from drypoint.codegen.loops import emit_loop, emit_rows, emit_scan
from drypoint.codegen.pack import emit_pack
from drypoint.codegen.quantisers import emit_recode
from drypoint.codegen.scalar import emit_pointwise
from drypoint.codegen.sort import emit_sort
from drypoint.codegen.summary import summarise
from drypoint.ir.kernels import (
    Attention,
    AttentionBackward,
    Contraction,
    Kernel,
    Loop,
    Pack,
    Recode,
    Rows,
    Scan,
    Sort,
    Target,
)
from drypoint.ir.plan import Launch, kernel_name

_EMITTERS: dict[type, Callable[[KernelFunction, Any], Launch]] = {
    Loop: emit_loop,
    Rows: emit_rows,
    Contraction: emit_contraction,
    Pack: emit_pack,
    Recode: emit_recode,
    Attention: emit_attention,
    AttentionBackward: emit_attention_backward,
    Scan: emit_scan,
    Sort: emit_sort,
}


def write_module(kernels: Sequence[Kernel], target: Target, triple: str = "") -> tuple[str, list[Launch]]:
    """`triple` is LLVM's name for a platform other than this one."""
    module = Module(target, emit_pointwise)
    launches = []
    for number, kernel in enumerate(kernels):
        launch = _EMITTERS[type(kernel)](KernelFunction(module, kernel_name(number), kernel), kernel)
        summary, flops, traffic = summarise(kernel)
        launches.append(launch._replace(summary=summary, flops=flops, traffic=traffic))
    emit_driver(module, triple.partition("-")[0] or platform.machine())
    emit_limits(module)
    return module.text(), launches
