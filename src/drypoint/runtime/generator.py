"""The state of the random number generator, laid out as a graph takes it."""

import numpy as np

_WORDS, _TWISTER_WORDS = 632, 624


def seeded_state(seed: int) -> np.ndarray:
    """What `torch.get_rng_state()` holds after `torch.manual_seed(seed)`: a Mersenne Twister, about to twist."""
    twister = [seed & 0xFFFFFFFF]
    for number in range(1, _TWISTER_WORDS):
        twister.append((1812433253 * (twister[-1] ^ twister[-1] >> 30) + number) & 0xFFFFFFFF)
    # The seed; two 32-bit fields: one word is left, and it is seeded; the position of the next word.
    words = [seed % (1 << 64), 1 | 1 << 32, 0, *twister]
    return np.array(words + [0] * (_WORDS - len(words)), np.uint64).view(np.int64)
