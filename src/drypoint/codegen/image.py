"""Compile LLVM text to a position-independent object file."""

import functools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from drypoint.codegen.module import write_module
from drypoint.ir.kernels import Kernel, Target
from drypoint.ir.plan import Image


@functools.cache
def _machine(features: tuple[str, ...], triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    tuning = ["fast-dpwssd"] if any("vnni" in feature for feature in features) else []  # or LLVM splits that in two
    enabled = ",".join(f"+{feature}" for feature in (*features, *tuning))
    return llvm.Target.from_triple(triple).create_target_machine(
        features=enabled, opt=2, reloc="pic", codemodel="small"
    )


def build_object(text: str, features: tuple[str, ...] = (), triple: str = "") -> bytes:
    """`triple` is LLVM's name for a platform other than this one."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()  # LLVM would abort the process on a malformed module
        return _machine(features, triple or llvm.get_process_triple()).emit_object(module)


def build_image(kernels: Sequence[Kernel], target: Target, triple: str = "") -> Image:
    text, launches = write_module(kernels, target, triple)
    return Image(build_object(text, target.features, triple), launches)
