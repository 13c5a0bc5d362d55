"""`drypoint demo`: compile a small transformer, compare it with eager PyTorch, save it, and run it without torch."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import drypoint
from drypoint._files import unwinding_at_sigterm
from drypoint.cli.terminal import CommandError, size_text

_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _TOKENS = 1000, 256, 4, 4, 32
_WITHOUT_TORCH = """
import sys, time
start = time.perf_counter()
import numpy as np
from drypoint import runtime
archive, inputs, results = sys.argv[1:]
np.save(results, runtime.load(archive)(np.load(inputs)))
print(time.perf_counter() - start, "torch" in sys.modules)
"""


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


def _seconds(call: Callable[[Tensor], Tensor], ids: Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call(ids)
    return time.perf_counter() - start


def _agreement(actual: Tensor, expected: Tensor) -> str:
    error = (actual - expected).abs().max() / expected.abs().max()
    return f"the largest error is {error:.0e} of eager's largest value"


@torch.no_grad()
def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    blocks = [_Block() for _ in range(_LAYERS)]
    model = nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), *blocks, nn.Linear(_WIDTH, _VOCABULARY)).eval()
    ids = torch.randint(_VOCABULARY, (1, _TOKENS))
    print(f"A transformer of {_LAYERS} layers, on {_TOKENS} tokens and {torch.get_num_threads()} threads")

    fast = drypoint.compile(model, fullgraph=True)
    print(f"compile time:  {_seconds(fast, ids, 2):.2f} s, the first two calls included")

    print(f"agreement:     {_agreement(fast(ids), model(ids))}")

    rounds = [(_seconds(model, ids, 10) * 100, _seconds(fast, ids, 10) * 100) for _ in range(9)]
    eager, compiled = (statistics.median(times) for times in zip(*rounds))
    print(f"speed-up:      {eager / compiled:.1f}x ({eager:.2f} ms a call in eager, {compiled:.2f} ms compiled)")
    with unwinding_at_sigterm(), tempfile.TemporaryDirectory() as folder:
        _ship(model, ids, *(os.path.join(folder, name) for name in ("model.dry", "ids.npy", "logits.npy")))


def _ship(model: nn.Module, ids: Tensor, archive: str, inputs: str, results: str) -> None:
    shapes = ({0: drypoint.Dim("batch"), 1: drypoint.Dim("length")},)
    drypoint.save(drypoint.export(model, (ids,), dynamic_shapes=shapes), archive)
    print(f"saved:         {size_text(os.path.getsize(archive))}, for any batch and length")

    other = torch.randint(_VOCABULARY, (3, _TOKENS + 5))
    np.save(inputs, other.numpy())
    command = [sys.executable, "-c", _WITHOUT_TORCH, archive, inputs, results]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(f"the saved model did not run: {done.stderr}")
    seconds, imported = done.stdout.split()
    print(f"without torch: a new process has its first result in {float(seconds):.2f} s (torch imported: {imported})")
    print(f"agreement:     {_agreement(torch.from_numpy(np.load(results)), model(other))}, at {list(other.shape)}")
