"""Real inputs: prose from Python's own documentation, and the photographs that scikit-image and scikit-learn ship.

Each function yields a workload's inputs, again and again. Those for `calibration` share no paragraph or photograph with
the others.
"""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
import torch

MEASURED_PHOTOGRAPHS = {"skimage": ["data/chelsea.png", "data/coffee.png", "data/astronaut.png", "data/rocket.jpg"]}
CALIBRATION_PHOTOGRAPHS = {
    "skimage": ["data/motorcycle_left.png", "data/camera.png", "data/coins.png", "data/ihc.png", "data/retina.jpg"],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


def paragraphs(calibration):
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(block.split()) for block in blocks if len(block) > 200 and block[0].isalpha())
    return list(prose)[1::2] if calibration else list(prose)[::2]


def _passages(model, calibration):
    """The model's tokenizer, and endless texts of over 512 tokens that each start at another paragraph."""
    from tokenizers import Tokenizer

    tokenizer, prose = Tokenizer.from_pretrained(model), paragraphs(calibration)
    tokenizer.no_padding()
    starts = itertools.count(0, 3)
    return tokenizer, (" ".join(prose[(start + i) % len(prose)] for i in range(16)) for start in starts)


def _tokens(tokenizer, passage, length):
    tokenizer.enable_truncation(length)
    return torch.tensor(tokenizer.encode(passage).ids)


def text(model, batch, length, calibration):
    """Token ids and their mask. The last eighth of the last row is padding."""
    tokenizer, passages = _passages(model, calibration)
    while True:
        ids, mask = (torch.zeros(batch, length, dtype=torch.int64) for _ in range(2))
        for row, used in enumerate([length] * (batch - 1) + [length - length // 8]):
            ids[row, :used], mask[row, :used] = _tokens(tokenizer, next(passages), used), 1
        yield ids, mask


def prompts(model, length, continuation, calibration):
    """The token ids of a prompt, and of the text that follows it."""
    tokenizer, passages = _passages(model, calibration)
    for passage in passages:
        yield _tokens(tokenizer, passage, length + continuation)[None].split([length, continuation], 1)


def photographs(mean, deviation, calibration):
    """Normalised images of 224 by 224: the middle square of each photograph, and then ever closer views."""
    from PIL import Image, ImageOps

    packages = CALIBRATION_PHOTOGRAPHS if calibration else MEASURED_PHOTOGRAPHS
    for margin in itertools.cycle((0, 0.1, 0.2, 0.3)):
        for package, names in packages.items():
            for name in names:
                image = Image.open(Path(importlib.util.find_spec(package).origin).parent / name).convert("RGB")
                pixels = (np.asarray(ImageOps.fit(image, (224, 224), bleed=margin)) / 255 - mean) / deviation
                yield (torch.tensor(pixels.transpose(2, 0, 1)[None].copy(), dtype=torch.float32),)
