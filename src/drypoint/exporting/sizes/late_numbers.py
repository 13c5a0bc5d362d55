"""Arithmetic on numbers in a program, which has no Python to work anything out before it runs."""

import operator
from typing import Any

from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.ratios import RatioNumbers
from drypoint.capture.symbolic.symbols import LIMIT
from drypoint.capture.symbolic.symnodes import COMPARISONS
from drypoint.capture.tensors.policy import Policy
from drypoint.capture.tensors.tracer import TensorTracer
from drypoint.ir.graph import cursor


class LateNumbers(RatioNumbers):
    """The numbers of an exported program, which are all sizes or values of the graph."""

    tracer: TensorTracer

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.tracer, policy.symbols, policy.inputs, policy)

    def compute(self, function: Any, *args: Any) -> Any:
        """Integers that are compared become sizes, so that what the comparison shows is known later on."""
        if function in (operator.eq, operator.ne) and any(x is None for x in args):
            return function is operator.ne
        if function in COMPARISONS and all(self.tracer.class_of(x) is int for x in args):
            if cursor.graph is self.tracer.graph and all(node_of(x) or abs(x) < LIMIT for x in args):
                args = tuple([self.of_size(self.as_size(x)) for x in args])
        return super().compute(function, *args)
