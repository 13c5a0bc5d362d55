"""Private. From a plan's kernels to object code, by way of LLVM text."""

from collections.abc import Callable, Sequence
from typing import Any

from drypoint.codegen.driver import emit_driver
from drypoint.codegen.fourier.tables import emit_fourier_tables
from drypoint.codegen.fourier.transform import emit_fourier
from drypoint.codegen.kernels.describe import summarise
from drypoint.codegen.kernels.function import KernelFunction
from drypoint.codegen.kernels.loops import emit_loop, emit_rows, emit_scan
from drypoint.codegen.kernels.pack import emit_pack
from drypoint.codegen.kernels.places import emit_places
from drypoint.codegen.kernels.quantisers import emit_recode
from drypoint.codegen.kernels.roofline import emit_limits
from drypoint.codegen.kernels.sort import emit_sort
from drypoint.codegen.llvm.builder import Module
from drypoint.codegen.llvm.objects import build_object, build_objects
from drypoint.codegen.llvm.pointwise import emit_pointwise
from drypoint.codegen.matmul.attention import emit_attention
from drypoint.codegen.matmul.attention_backward import emit_attention_backward
from drypoint.codegen.matmul.contraction import emit_contraction
from drypoint.codegen.targets import host_target
from drypoint.ir.kernels import (
    Attention,
    AttentionBackward,
    Contraction,
    Fourier,
    FourierTables,
    Kernel,
    Loop,
    Pack,
    Places,
    Recode,
    Rows,
    Scan,
    Sort,
    Target,
)
from drypoint.ir.plan import Launch, kernel_name
from drypoint.system import cpus

__all__ = ["build_object", "build_objects", "host_target", "write_module"]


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
    Places: emit_places,
    Fourier: emit_fourier,
    FourierTables: emit_fourier_tables,
}


def write_module(kernels: Sequence[Kernel], target: Target, triple: str = "") -> tuple[Module, list[Launch]]:
    """`triple` is LLVM's name for a platform other than this one."""
    module = Module(target, emit_pointwise)
    launches = []
    for number, kernel in enumerate(kernels):
        launch = _EMITTERS[type(kernel)](KernelFunction(module, kernel_name(number), kernel), kernel)
        summary, flops, traffic = summarise(kernel)
        launches.append(launch._replace(summary=summary, flops=flops, traffic=traffic))
    emit_driver(module, triple.partition("-")[0] or cpus.machine())
    emit_limits(module)
    return module, launches
