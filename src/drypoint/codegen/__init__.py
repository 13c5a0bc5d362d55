"""Private. From a plan's kernels to object code, by way of LLVM text."""

from drypoint.codegen.image import build_image, build_object
from drypoint.codegen.targets import host_target

__all__ = ["build_image", "build_object", "host_target"]
