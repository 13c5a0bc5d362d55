"""Private. From a plan's kernels to object code, by way of LLVM text."""

from drypoint.codegen.image import build_image
from drypoint.codegen.targets import host_target

__all__ = ["build_image", "host_target"]
