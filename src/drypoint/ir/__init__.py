"""Private. The graph, and the two lower forms that it is compiled through: kernels and a plan."""

from drypoint.ir import control, integers, ops, pointwise

__all__ = ["control", "integers", "ops", "pointwise"]  # importing them fills the table of ops
