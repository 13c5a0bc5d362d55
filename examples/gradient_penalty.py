"""Train a Wasserstein GAN with a gradient penalty to draw a ring of points, eagerly and then compiled.

python examples/gradient_penalty.py
"""

import argparse
import math
import statistics
import time

import torch
from torch import nn

import drypoint

BATCH, NOISE, RADIUS = 128, 8, 2.0


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
    )


def ring():
    angle = 2 * math.pi * torch.rand(BATCH)
    return RADIUS * torch.stack([angle.cos(), angle.sin()], 1)


def train(steps, compiled):
    torch.manual_seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    generating, criticising = (torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.9)) for net in (generator, critic))

    def penalty(real, fake):
        between = torch.lerp(real, fake, torch.rand(BATCH, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    def step(real):
        for _ in range(3):
            with torch.no_grad():
                fake = generator(torch.randn(BATCH, NOISE))
            criticising.zero_grad()
            loss = critic(fake).mean() - critic(real).mean() + 0.1 * penalty(real, fake)
            loss.backward()
            criticising.step()
        generating.zero_grad()
        (-critic(generator(torch.randn(BATCH, NOISE))).mean()).backward()
        generating.step()
        return loss

    if compiled:
        step = drypoint.compile(step, fullgraph=True)
    losses, seconds = [], []
    for _ in range(steps):
        real, start = ring(), time.perf_counter()
        losses.append(step(real).item())
        seconds.append(time.perf_counter() - start)
    radius, typical = generator(torch.randn(1000, NOISE)).norm(dim=1), statistics.median(seconds)
    print(
        f"{'compiled' if compiled else 'eager':8}  loss at step 5 {losses[4]:.4f}"
        f"  radius {radius.mean():.2f} +- {radius.std():.2f}"
        f"  {typical * 1e3:.2f} ms a step  {sum(seconds):.1f} s in all"
    )
    return typical


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    steps = max(parser.parse_args().steps, 5)
    print(f"{train(steps, compiled=False) / train(steps, compiled=True):.1f} times eager's speed")


if __name__ == "__main__":
    main()
