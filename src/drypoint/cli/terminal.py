"""What the command says. Results go to standard output; progress and errors go to standard error."""

import sys
import time
from collections.abc import Iterable, Sequence


class CommandError(Exception):
    """Its message is all that the user needs."""


def printable(text: str) -> str:
    """Names from a file must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(" ".join(line.strip() for line in text.splitlines() if line.strip()))


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


class Progress:
    """Call it as each stage of long work begins."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    def __call__(self, stage: str) -> None:
        say(f"[{time.perf_counter() - self._start:5.1f} s] {printable(stage)}")
