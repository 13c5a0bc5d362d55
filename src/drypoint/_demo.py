"""Compile a small transformer, and compare it with eager PyTorch."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import drypoint

_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _TOKENS = 1000, 256, 4, 4, 32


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


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    blocks = [_Block() for _ in range(_LAYERS)]
    model = nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), *blocks, nn.Linear(_WIDTH, _VOCABULARY)).eval()
    ids = torch.randint(_VOCABULARY, (1, _TOKENS))
    print(f"A transformer of {_LAYERS} layers, on {_TOKENS} tokens and {torch.get_num_threads()} threads")

    fast = drypoint.compile(model, fullgraph=True)
    print(f"compile time:  {_seconds(fast, ids, 2):.2f} s, the first two calls included")

    expected = model(ids)
    error = (fast(ids) - expected).abs().max() / expected.abs().max()
    print(f"agreement:     the largest error is {error:.0e} of eager's largest value")

    rounds = [(_seconds(model, ids, 10) * 100, _seconds(fast, ids, 10) * 100) for _ in range(9)]
    eager, compiled = (statistics.median(times) for times in zip(*rounds))
    print(f"speed-up:      {eager / compiled:.1f}x ({eager:.2f} ms a call in eager, {compiled:.2f} ms compiled)")


if __name__ == "__main__":
    main()
