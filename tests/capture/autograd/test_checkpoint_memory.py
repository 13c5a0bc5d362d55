"""Checkpoints in a whole step save memory as they do in eager."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from drypoint.capture.recording import Options, SeenSizes, record
from drypoint.codegen import host_target
from drypoint.passes import make_plan

ROWS, WIDTH = 512, 256


def arena_size(depth, apply):
    """What the plan of a step needs, in activations of one layer."""
    layers = [
        nn.Sequential(nn.Linear(4, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, 4)) for _ in range(depth)
    ]

    def step(x):
        for layer in layers:
            x = apply(layer, x)
        loss = x.square().mean()
        loss.backward()
        torch._assert_async(loss.isfinite(), "a check at the end")

    recording = record(step, (torch.randn(ROWS, 4, requires_grad=True),), {}, "step", Options(), SeenSizes())
    plan = make_plan(recording.graph, host_target())
    return sum(max(region.sizes) for region in plan.arena.values()) / (4 * ROWS * WIDTH)


WAYS = {
    "plain": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "closure": lambda layer, x: checkpoint(lambda: layer(x), use_reentrant=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_memory_does_not_grow_with_the_checkpointed_layers(way):
    assert arena_size(6, WAYS[way]) < arena_size(2, WAYS[way]) + 1


def test_it_does_without_checkpoints():
    assert arena_size(6, nn.Module.__call__) > arena_size(2, nn.Module.__call__) + 4
