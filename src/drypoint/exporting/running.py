"""Run a program's graph on tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from drypoint.ir.graph import Graph


class Runner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, inputs: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        raise NotImplementedError("programs cannot be run on tensors yet")


def random_state() -> torch.Tensor:
    return torch.get_rng_state().view(torch.int64)


def set_random_state(state: torch.Tensor) -> None:
    torch.set_rng_state(state.view(torch.uint8))
