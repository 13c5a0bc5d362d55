"""Tell the program's own code and threads from those of the packages that it uses."""

import functools
import os
import sys
import threading
from types import FrameType

_STANDARD_LIBRARY = os.path.join(os.path.dirname(functools.__file__), "")
_DRYPOINT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


@functools.cache
def is_own_file(file: str) -> bool:
    """Whether `file` is the program's: it is not Python's, ours, or part of an installed package."""
    return not (file.startswith((_STANDARD_LIBRARY, _DRYPOINT, "<frozen ")) or f"-packages{os.sep}" in file)


def has_other_own_thread() -> bool:
    """Whether another thread works for the program: it is no daemon, as in a pool, or it is in the program's code.

    The threads that packages keep for themselves, as for a progress bar or a notebook, are neither.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    if any(thread.ident in frames and not thread.daemon for thread in threading.enumerate()):
        return True
    return any(map(_is_in_own_code, frames.values()))


def _is_in_own_code(frame: FrameType | None) -> bool:
    while frame and not is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
