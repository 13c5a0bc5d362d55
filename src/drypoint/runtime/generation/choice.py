"""Choose the next token from the model's scores."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from drypoint.runtime.generation.settings import Settings


def apply_rules(
    scores: np.ndarray, settings: Settings, source: Sequence[int], tokens: list[int], made: int, limit: int | None
) -> None:
    """Change `scores` as the checkpoint's settings ask, in the order in which transformers applies them.

    `source` is the caller's prompt. The last `made` of the decoder's `tokens` are new, and `limit` may be in all.
    """

    def forbid(banned: Sequence[int]) -> None:
        scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf

    def force(allowed: int | Sequence[int]) -> None:
        scores[:] = -np.inf
        scores[np.asarray(allowed)] = 0

    _penalise(scores, source, 1 / settings.encoder_repetition_penalty)
    _penalise(scores, tokens, settings.repetition_penalty)
    forbid(_completions(tokens, tokens, settings.no_repeat_ngram_size))
    forbid(_completions(source, tokens, settings.encoder_no_repeat_ngram_size))
    for word in settings.bad_words_ids:
        if len(word) > 1 or word[0] not in settings.end_tokens:
            forbid(_completions(word, tokens, len(word)))
    if len(tokens) < settings.min_length if settings.min_new_tokens is None else made < settings.min_new_tokens:
        forbid(settings.end_tokens)
    if settings.forced_bos_token_id is not None and len(tokens) == 1:
        force(settings.forced_bos_token_id)
    if settings.forced_eos_token_id is not None and made + 1 == limit:
        force(settings.forced_eos_token_id)
    forbid(settings.suppress_tokens)
    first_is_forced = settings.forced_bos_token_id is not None and len(tokens) - made == 1
    if made == (1 if first_is_forced else 0):
        forbid(settings.begin_suppress_tokens)


def _penalise(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1 and tokens:
        at = np.asarray(tokens)
        scores[at] = np.where(scores[at] < 0, scores[at] * penalty, scores[at] / penalty)


def _completions(known: Sequence[int], tokens: list[int], size: int) -> list[int]:
    """The tokens that, after `tokens`, would complete a run of `size` which `known` has."""
    if not 0 < size <= min(len(known), len(tokens) + 1):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.asarray(known), size)
    return runs[(runs[:, :-1] == tokens[len(tokens) + 1 - size :]).all(1), -1].tolist()


class Sampler:
    """Draws tokens. What is None is as the checkpoint has it."""

    def __init__(
        self, settings: Settings, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = settings.temperature if settings.do_sample else 0
        self._temperature = temperature
        self._top_k = settings.top_k if top_k is None else operator.index(top_k)
        self._top_p = settings.top_p if top_p is None else top_p
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0, for the likeliest tokens, or more, not {temperature!r}")
        if self._top_k < 0:
            raise ValueError(f"top_k must be 0, for no limit, or more, not {top_k!r}")
        if not 0 <= self._top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {top_p!r}")
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, scores: np.ndarray) -> int:
        best = int(scores.argmax())
        if np.isnan(scores[best]):
            raise RuntimeError("the model's scores for the next token are NaN; check its weights and its precision")
        if self._random is None or np.isinf(scores[best]):
            return best
        least = np.partition(scores, -self._top_k)[-self._top_k] if 0 < self._top_k < len(scores) else -np.inf
        tokens = np.flatnonzero(scores >= least)
        if self._top_p < 1:
            tokens = tokens[np.argsort(-scores[tokens])]
        sums = np.exp((scores[tokens].astype(np.float64) - scores[best]) / self._temperature).cumsum()
        total = sums[np.searchsorted(sums, self._top_p * sums[-1])]  # of the fewest tokens that reach `top_p`
        return int(tokens[np.searchsorted(sums, self._random.random() * total, "right")])
