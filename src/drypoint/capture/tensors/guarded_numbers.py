"""The numbers of a compiled call, and the questions about sizes that make it join its branches."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from drypoint.capture.symbolic import periods
from drypoint.capture.symbolic.numbers import node_of
from drypoint.capture.symbolic.ratios import RatioNumbers
from drypoint.capture.symbolic.symnodes import size_comparison
from drypoint.ir import sizes
from drypoint.ir.conditions import Condition
from drypoint.ir.sizes import Size, Sym
from drypoint.pytrace.state import user_frame

if TYPE_CHECKING:
    from drypoint.capture.tensors.tracer import TensorTracer

_EXACT = 2**53  # up to which floats hold every integer


class GuardedNumbers(RatioNumbers):
    """Numbers of which guards work out the early ones."""

    tracer: TensorTracer

    def follows(self, top: Size) -> bool:
        """Other floats are left to the guards, which compute just as Python does."""
        return isinstance(top, Sym) and self.symbols.is_of_input_shapes(top) and self._largest(top) < _EXACT

    def number(self, number: Any) -> Any:
        """Guards see the call's own sizes, even those that are made in a side which it does not take."""
        if (node := node_of(number)) and node.size is not None and self.symbols.supposed:
            return sizes.value_at(node.size, self.symbols.values | self.symbols.given)
        return super().number(number)

    def compute(self, function: Any, *args: Any) -> Any:
        asked = size_comparison(operator.ne, args[0], 0) if function is bool else size_comparison(function, *args)
        if asked and self.symbols.is_of_input_shapes(asked[0].gap) and self.symbols.known(asked[0]) is None:
            self._note_question(asked[0])
        return super().compute(function, *args)

    def _note_question(self, condition: Condition) -> None:
        """Sizes that are not round will give both answers to a question about a remainder, sooner or later."""
        t, history = self.tracer, self.tracer.history
        if frame := user_frame(t.library):
            history.note_size_question(frame.f_code, frame.f_lineno)
        if not (history.joins_remainders or t.tape.values or t.device or t.turn):
            if periods.answer_at_round_sizes(condition) == (not self.symbols.holds(condition)):
                history.joins_remainders = True
                knowledge = self.symbols.knowledge  # the answers so far may have been written into the symbols
                knowledge.definitions, knowledge.formulas, knowledge.ranges = {}, {}, {}
                self.symbols.restart()
