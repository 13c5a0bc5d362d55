"""Call an archive's entry points `prompt` and `decode`, a token at a time."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from drypoint._errors import InputError
from drypoint.runtime.generation.audio import log_mel
from drypoint.runtime.generation.choice import Sampler, apply_rules
from drypoint.runtime.generation.settings import Settings


def generate(model: Any, settings: Settings, given: Any, limit: int | None, sample: Sampler) -> Iterator[int]:
    """The new tokens. The arguments are checked at once, and the model runs as the tokens are asked for."""
    limit = settings.max_new_tokens if limit is None else operator.index(limit)
    if limit is not None and limit < 0:
        raise ValueError(f"max_new_tokens must be 0 or more, not {limit}")
    if settings.audio:
        return _new_tokens(model, settings, [], log_mel(given, **settings.audio), limit, sample)
    prompt = _checked_prompt(model["prompt"], settings, given)
    return _new_tokens(model, settings, prompt, np.array([prompt], np.int64), limit, sample)


def _checked_prompt(entry: Any, settings: Settings, given: Any) -> list[int]:
    ids = np.asarray(given)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        found = "text" if isinstance(given, str) else f"{ids.dtype}{list(ids.shape)}"
        raise InputError(f"generate takes a flat list or array of token ids, with at least one; got {found}")
    most = entry.ranges["source"][1] if settings.start_tokens else settings.capacity - 1
    if len(ids) > most:
        problem = f"the prompt has {len(ids)} tokens, but the cache has the capacity for a prompt of {most}"
        raise InputError(f"{problem}; shorten it, or export with a larger --max-length")
    return ids.tolist()


def _new_tokens(
    model: Any, settings: Settings, prompt: list[int], source: np.ndarray, limit: int | None, sample: Sampler
) -> Iterator[int]:
    if limit == 0:
        return
    # Each answer has a cache of its own. The system gives it pages only as they are written.
    cache = [np.zeros(port.shape, np.float32) for port in model["decode"].inputs if port.name.startswith("cache")]
    scores, *memory = model["prompt"](source, cache)
    decode, row = model["decode"], np.zeros((1, settings.capacity), np.int64)
    tokens = [] if settings.start_tokens else list(prompt)
    row[0, : len(tokens)] = tokens

    def append(token: int) -> None:
        row[0, len(tokens)] = token
        tokens.append(token)

    for start in settings.start_tokens:
        append(_likeliest(scores, settings.languages) if start is None else start)
        if len(tokens) > 1:  # `prompt` has read the first
            scores = decode(row[:, : len(tokens)], cache, memory)
    if limit is None and settings.max_length and settings.max_length > len(tokens):
        limit = settings.max_length - len(tokens)
    for made in itertools.count():
        apply_rules(scores, settings, prompt, tokens, made, limit)
        append(token := sample(scores))
        yield token
        if token in settings.end_tokens or made + 1 == limit:
            return
        if len(tokens) == settings.capacity:
            problem = f"the cache is full: its capacity is {settings.capacity} tokens, and the answer has not ended"
            raise InputError(f"{problem}; ask for fewer tokens, or export with a larger --max-length")
        scores = decode(row[:, : len(tokens)], cache, memory)


def _likeliest(scores: np.ndarray, tokens: Sequence[int]) -> int:
    return max(tokens, key=lambda token: scores[token])
