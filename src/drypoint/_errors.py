"""The exceptions that users see."""

import linecache


class CaptureError(RuntimeError):
    """A call could not be recorded whole, for `export` or under `fullgraph=True`."""

    __module__ = "drypoint"

    def __init__(self, category: str, problem: str, file: str = "", line: int = 0, hint: str = "") -> None:
        super().__init__(category, problem, file, line, hint)

    def __str__(self) -> str:
        category, problem, file, line, hint = self.args
        place = f"\n  {file}:{line}    {linecache.getline(file, line).strip()}" if file else ""
        return f"[{category}] {problem}{place}\n  Fix: {hint}"


class ConstraintError(CaptureError, ValueError):
    """The sizes declared in `dynamic_shapes` do not fit the example, or the code."""

    __module__ = "drypoint"


class InputError(ValueError, RuntimeError):
    """An exported program was called with arguments that it was not exported for."""

    __module__ = "drypoint"


class VerificationError(RuntimeError):
    """A program breaks a rule of the IR, or its signature does not describe its graph."""

    __module__ = "drypoint"


class ArchiveError(ValueError):
    """A file is not a sound archive, or not one that this version can open."""

    __module__ = "drypoint"
