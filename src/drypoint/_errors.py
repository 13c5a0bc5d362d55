"""The exceptions that users see."""

import linecache


class CaptureError(RuntimeError):
    """A call under `fullgraph=True` could not be compiled whole."""

    __module__ = "drypoint"

    def __init__(self, category: str, problem: str, file: str = "", line: int = 0, hint: str = "") -> None:
        super().__init__(category, problem, file, line, hint)

    def __str__(self) -> str:
        category, problem, file, line, hint = self.args
        place = f"\n  {file}:{line}    {linecache.getline(file, line).strip()}" if file else ""
        return f"[{category}] {problem}{place}\n  Fix: {hint}"
