"""Train a recurrent model that is written with plain loops, and ship it with its greedy decoder inside the archive.

python examples/recurrent_decoder.py reverser.dry
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import drypoint
from drypoint import runtime

DIGITS, END, WIDTH, LONGEST = 10, 10, 96, 6


class Reverser(nn.Module):
    """Reads digits, and writes them backwards and then `END`."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(DIGITS + 1, 32), nn.Linear(WIDTH, DIGITS + 1)
        self.reader, self.writer = nn.GRUCell(32, WIDTH), nn.GRUCell(32, WIDTH)

    def read(self, digits):
        state = torch.zeros(digits.shape[1], WIDTH)
        for row in digits:
            state = self.reader(self.embed(row), state)
        return state

    def loss(self, digits):
        """`digits` is `[length, batch]`."""
        state, end, scores = self.read(digits), torch.full_like(digits[:1], END), []
        for row in torch.cat([end, digits.flip(0)]):
            state = self.writer(self.embed(row), state)
            scores.append(self.head(state))
        return functional.cross_entropy(torch.cat(scores), torch.cat([digits.flip(0), end]).flatten())

    def forward(self, digits):
        """Decode one sequence. The last token is `END`."""
        state, token, tokens = self.read(digits[:, None]), torch.tensor([END]), []
        for _ in range(100):
            state = self.writer(self.embed(token), state)
            token = self.head(state).argmax(1)
            tokens.append(token)
            if token == END:
                break
        return torch.cat(tokens)


def train(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)

    @drypoint.compile(fullgraph=True)
    def step(digits):
        optimizer.zero_grad()
        loss = model.loss(digits)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for number in range(steps):
        loss = step(torch.randint(DIGITS, (2 + number % (LONGEST - 1), 32)))
    print(f"loss {loss:.3f} after {steps} steps, with {drypoint.explain(step).recordings} recordings")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    train(model := Reverser(), options.steps)
    with torch.no_grad():
        program = drypoint.export(model, (torch.tensor([1, 2, 3]),), dynamic_shapes=({0: drypoint.Dim("length")},))
    drypoint.save(program, options.archive)

    shipped = runtime.load(options.archive)  # this part needs only NumPy
    for digits in ([4, 2], [3, 1, 4, 1, 5], [2, 7, 1, 8, 2, 8]):
        print(digits, "->", shipped(torch.tensor(digits).numpy())[:-1].tolist())
    return model, shipped


if __name__ == "__main__":
    main()
