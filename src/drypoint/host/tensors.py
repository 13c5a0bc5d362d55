"""Facts about real tensors and generators: the memory that a tensor covers, and a generator's state as a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from drypoint.ir import sizes
from drypoint.ir import strides as layout


def generator_state(generator: torch.Generator) -> torch.Tensor:
    return generator.get_state().view(torch.int64)


def set_generator_state(generator: torch.Generator, state: torch.Tensor) -> None:
    generator.set_state(state.view(torch.uint8))


def extent_of(tensor: torch.Tensor) -> int:
    """In bytes, from its first element to the end of its last."""
    return sizes.hint(layout.span(tensor.shape, tensor.stride())) * tensor.element_size()


def apart(addresses: Sequence[int], extents: Sequence[int], written: frozenset[int]) -> bool:
    """Whether no input that is written shares memory with another input."""
    end = written_end = 0
    for start, extent, number in sorted(zip(addresses, extents, itertools.count())):
        if extent and start < (end if number in written else written_end):
            return False
        end = max(end, start + extent)
        written_end = max(written_end, start + extent) if number in written else written_end
    return True


def overlaps(shape: Any, strides: Any) -> bool:
    reach = 0
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides) if size > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
