"""Whisper's front end: from samples of sound to the spectrogram that its encoder takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drypoint._errors import InputError


def log_mel(sound: Any, rate: int, samples: int, window: int, hop: int, filters: Sequence[Any]) -> np.ndarray:
    """The `[1, bands, frames]` features of `sound`, which is first padded with silence to `samples`."""
    sound = np.asarray(sound)
    if sound.ndim != 1 or sound.dtype.kind != "f" or not sound.size or not np.isfinite(sound).all():
        expected = f"one channel of sound at {rate} Hz, as a flat array of finite floats from -1 to 1"
        raise InputError(f"this model takes {expected}; got {sound.dtype}{list(sound.shape)}")
    if len(sound) > samples:
        problem = f"the sound lasts {len(sound) / rate:.2f} s at {rate} Hz, but the model takes {samples / rate:g} s"
        raise InputError(f"{problem}; cut it into pieces")
    padded = np.pad(np.pad(sound.astype(np.float64), (0, samples - len(sound))), window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ np.asarray(filters), 1e-10)).T
    return np.ascontiguousarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)[None]
