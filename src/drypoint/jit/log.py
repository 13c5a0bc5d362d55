"""What a dispatcher has done and why, in words, for `explain` and for warnings."""

from drypoint.pytrace.refusals import Refusal

_MAX_NOTES = 32


class Log:
    """The graph breaks of the callable `name`, why each of its recordings was made, and other remarks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.refusals: list[Refusal] = []
        self.reasons: list[str] = []
        self.notes: dict[str, str] = {}  # each is the rest of a sentence that begins with the name, and has its fix

    def note(self, text: str, fix: str = "") -> None:
        if len(self.notes) < _MAX_NOTES:
            self.notes[text] = fix

    def add_refusal(self, refusal: Refusal) -> bool:
        """Whether it is a new graph break."""
        is_new = all(earlier.site != refusal.site for earlier in self.refusals)
        if is_new:
            self.refusals.append(refusal)
        return is_new
