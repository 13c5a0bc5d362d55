"""Loops and per-sample gradients beside eager and JAX: `python -m benchmarks.loops [NAME ...]`.

Each workload gives a loss and its gradients. The torch versions are plain Python loops, and JAX's use `lax.scan`.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import drypoint


class Workload(NamedTuple):
    """Both functions take the weights, and then one of `cases`."""

    on_torch: Callable
    on_jax: Callable
    weights: list
    cases: list


def random_weights(*shapes):
    return [torch.randn(shape) * shape[-1] ** -0.5 for shape in shapes]


def with_gradients(loss):
    def step(weights, *inputs):
        value = loss(weights, *inputs)
        return value.detach(), torch.autograd.grad(value, weights)

    return step


def tracked(weights):
    return [weight.requires_grad_() for weight in weights]


def gru(jax):
    """A GRU cell of 64 units, on batches of 8 sequences of 50 to 500 steps."""

    def on_torch(weights, xs):
        h, outputs = xs.new_zeros(xs.shape[1], 64), []
        for x in xs:
            h = torch.gru_cell(x, h, *weights)
            outputs.append(h)
        return torch.stack(outputs).square().mean()

    def on_jax(weights, xs):
        def step(h, x):
            given, recalled = x @ weights[0].T + weights[2], h @ weights[1].T + weights[3]
            reset, keep, _ = jax.numpy.split(jax.nn.sigmoid(given + recalled), 3, 1)
            news = jax.numpy.tanh(given[:, 128:] + reset * recalled[:, 128:])
            return (h := news + keep * (h - news)), h

        return (jax.lax.scan(step, jax.numpy.zeros((xs.shape[1], 64)), xs)[1] ** 2).mean()

    weights = tracked(random_weights((192, 32), (192, 64), (192,), (192,)))
    cases = [(torch.randn(length, 8, 32),) for length in (50, 140, 230, 320, 410, 500)]
    return Workload(with_gradients(on_torch), jax.value_and_grad(on_jax), weights, cases)


def crf(jax):
    """The negative log-likelihood of a CRF with 16 tags, on batches of 8 sequences of 50 to 200 steps."""

    def on_torch(weights, features, tags):
        scores, moves = features @ weights[0], weights[1]
        alpha = scores[0]
        for t in range(1, len(scores)):
            alpha = (alpha[:, :, None] + moves).logsumexp(1) + scores[t]
        gold = scores.gather(2, tags[:, :, None]).sum() + moves[tags[:-1], tags[1:]].sum()
        return alpha.logsumexp(1).sum() - gold

    def on_jax(weights, features, tags):
        scores, moves = features @ weights[0], weights[1]
        step = lambda alpha, score: (jax.nn.logsumexp(alpha[:, :, None] + moves, 1) + score, None)  # noqa: E731
        alpha, _ = jax.lax.scan(step, scores[0], scores[1:])
        gold = jax.numpy.take_along_axis(scores, tags[:, :, None], 2).sum() + moves[tags[:-1], tags[1:]].sum()
        return jax.nn.logsumexp(alpha, 1).sum() - gold

    cases = [(torch.randn(length, 8, 32), torch.randint(16, (length, 8))) for length in (50, 100, 150, 200)]
    weights = tracked(random_weights((32, 16), (16, 16)))
    return Workload(with_gradients(on_torch), jax.value_and_grad(on_jax), weights, cases)


def ode(jax):
    """1,000 steps of RK4 through a network of 4, 32 and 4 units, on a batch of 16."""

    def step(tanh, weights, y, dt=0.001):
        def slope(y):
            return tanh(y @ weights[0].T + weights[1]) @ weights[2].T + weights[3]

        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))

    def on_torch(weights, y):
        for _ in range(1000):
            y = step(torch.tanh, weights, y)
        return y.square().mean()

    def on_jax(weights, y):
        y, _ = jax.lax.scan(lambda y, _: (step(jax.numpy.tanh, weights, y), None), y, length=1000)
        return (y**2).mean()

    weights = tracked(random_weights((32, 4), (32,), (4, 32), (4,)))
    return Workload(with_gradients(on_torch), jax.value_and_grad(on_jax), weights, [(torch.randn(16, 4),)])


def per_sample(jax):
    """The gradient for each of 64 samples of an MLP of 16, 32, 32 and 1 units."""

    def loss(tanh, linear, weights, x, y):
        for weight, bias in zip(weights[:-2:2], weights[1:-2:2]):
            x = tanh(linear(x, weight, bias))
        return ((linear(x, *weights[-2:]) - y) ** 2).sum()

    on_torch = torch.vmap(torch.func.grad(functools.partial(loss, torch.tanh, F.linear)), (None, 0, 0))
    on_jax = jax.grad(functools.partial(loss, jax.numpy.tanh, lambda x, weight, bias: weight @ x + bias))
    weights = random_weights((32, 16), (32,), (32, 32), (32,), (1, 32), (1,))
    return Workload(on_torch, jax.vmap(on_jax, (None, 0, 0)), weights, [(torch.randn(64, 16), torch.randn(64, 1))])


WORKLOADS = {function.__name__: function for function in (gru, crf, ode, per_sample)}


def milliseconds(function, weights, cases, seconds):
    """The median time of a pass over all cases, for one case."""
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        for case in cases:
            function(weights, *case)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(cases) * 1e3


def compare(name, jax, seconds):
    """Print one row of the table. Gives Drypoint's speed, against JAX's."""
    torch.manual_seed(0)
    work = WORKLOADS[name](jax)
    fast, jitted = drypoint.compile(work.on_torch, fullgraph=True), jax.jit(work.on_jax)
    weights, cases = jax.tree.map(lambda x: jax.numpy.asarray(x.detach().numpy()), (work.weights, work.cases))
    for case, arrays in [*zip(work.cases, cases)] * 2:
        results = work.on_torch(work.weights, *case), fast(work.weights, *case), jitted(weights, *arrays)
        for expected, *found in zip(*map(jax.tree.leaves, results), strict=True):
            for array in found:
                np.testing.assert_allclose(array, expected, rtol=0, atol=1e-3 * expected.abs().max().item())
    eager, ours = (milliseconds(function, work.weights, work.cases, seconds) for function in (work.on_torch, fast))
    theirs = milliseconds(lambda *args: jax.block_until_ready(jitted(*args)), weights, cases, seconds)
    report = drypoint.explain(fast)
    assert report.compiled_calls and not report.torch_ops, str(report)
    figures = [f"{eager:.3g}", f"{theirs:.3g}", f"{ours:.3g}", f"{eager / ours:.1f}", f"{theirs / ours:.2f}"]
    print(f"| {name} | {' | '.join(figures)} | {report.recordings} |", flush=True)
    return theirs / ours


def growth():
    """What a loop costs to record and to compile, by the number of its turns."""
    print("| turns | s to export | s to generate code | bytes of graph |\n|---|---|---|---|")
    for turns in (50, 100, 100_000):  # the first pays for imports

        def diffuse(u, turns=turns):
            for _ in range(turns):
                u = u + 10 / (turns + 1) * (u.roll(1) + u.roll(-1) - 2 * u).tanh()
            return u

        start, u = time.process_time(), torch.randn(8)
        program = drypoint.export(diffuse, (u,))
        exported, module = time.process_time(), program.module()
        module(u)
        first = time.process_time()
        module(u)
        generating = 2 * first - exported - time.process_time()
        if turns > 50:
            print(f"| {turns} | {exported - start:.3f} | {generating:.3f} | {len(str(program.graph))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, "growth"], help=", ".join([*WORKLOADS, "growth"]))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and workload")
    options = parser.parse_args()
    if names := [name for name in options.names if name != "growth"]:
        import jax

        print("| workload | eager, ms | JAX, ms | Drypoint, ms | against eager | against JAX | recordings |")
        print("|---" * 7 + "|")
        ratios = [compare(name, jax, options.seconds) for name in names]
        print(f"\nThe geometric mean against JAX is {statistics.geometric_mean(ratios):.2f}.\n")
    if "growth" in options.names:
        growth()


if __name__ == "__main__":
    main()
