"""Which branches `compile` joins. A `cond` costs a little at each call, so only those that calls take both ways."""

from drypoint.capture.branches.joiner import Joiner, Obstacle
from drypoint.capture.symbolic import periods
from drypoint.capture.tracer import TorchTracer
from drypoint.ir.conditions import Condition
from drypoint.pytrace.state import user_frame

_MOST_OBSTACLES = 16  # each has cost an attempt


def joiner_for_compile(t: TorchTracer) -> Joiner | None:
    """None if no branches are to be joined."""
    history = t.history
    may_join_sizes = sum(isinstance(note, Obstacle) for note in t.notes) < _MOST_OBSTACLES
    remainders, thresholds = may_join_sizes and history.joins_remainders, may_join_sizes and history.joins_thresholds

    def on_sizes(condition: Condition) -> bool:
        if not t.symbols.is_of_input_shapes(condition.gap):
            return False
        if remainders and periods.answer_at_round_sizes(condition) is not None:
            return True
        frame = user_frame(t.library) if thresholds else None
        return bool(frame and history.has_turned(frame.f_code))

    if t.symbols.knowledge.static or not (history.joins_branches or remainders or thresholds):
        return None
    return Joiner(t, history.joins_branches, on_sizes)
