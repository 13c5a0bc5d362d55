"""Emit each kernel of a plan, and compile the text to a position-independent object file."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

from drypoint.codegen.attention import emit_attention
from drypoint.codegen.builder import Module
from drypoint.codegen.contraction import emit_contraction
from drypoint.codegen.driver import emit_driver
from drypoint.codegen.kernel import KernelFunction
from drypoint.codegen.loops import emit_loop, emit_rows
from drypoint.codegen.pack import emit_pack
from drypoint.codegen.scalar import emit_pointwise
from drypoint.codegen.sort import emit_sort
from drypoint.ir.kernels import Attention, Contraction, Kernel, Loop, Pack, Rows, Sort, Target
from drypoint.ir.plan import Image, Launch, kernel_name

_EMITTERS: dict[type, Callable[[KernelFunction, Any], Launch]] = {
    Loop: emit_loop,
    Rows: emit_rows,
    Contraction: emit_contraction,
    Pack: emit_pack,
    Attention: emit_attention,
    Sort: emit_sort,
}


def write_module(kernels: Sequence[Kernel], target: Target) -> tuple[str, list[Launch]]:
    module = Module(target, emit_pointwise)
    launches = [
        _EMITTERS[type(kernel)](KernelFunction(module, kernel_name(number), kernel), kernel)
        for number, kernel in enumerate(kernels)
    ]
    emit_driver(module)
    return module.text(), launches


@functools.cache
def _machine(target: Target, triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
    )


def build_image(kernels: Sequence[Kernel], target: Target, triple: str = "") -> Image:
    """`triple` is LLVM's name for a platform other than this one."""
    text, launches = write_module(kernels, target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()  # LLVM would abort the process on a malformed module
        return Image(_machine(target, triple or llvm.get_process_triple()).emit_object(module), launches)
