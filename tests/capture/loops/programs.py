"""Programs with loops, each a function of `x[length, 3, 4]` and `w[4, 4]`."""

import collections
import random
import types

import torch
from torch._higher_order_ops.scan import scan

import drypoint

State = collections.namedtuple("State", "hidden memory")


def rows(x, w):
    h, outs = torch.zeros(3, 4), []
    for row in x:
        h = (row @ w + h @ w.t()).tanh()
        outs.append(h)
    return torch.stack(outs, 1), h


def by_counter(x, w):
    x, total, h = x.transpose(0, 1), 0, None
    for t in range(x.shape[1]):
        h = x[:, t] if h is None else (h @ w).sin() + x[:, t] * (0.1 * t) - x[:, t - 1]
        total = total + h.square().mean()
    return total


def combined(x, w):
    state, outs = State(x[0], x[-1]), []
    for number, (a, b) in enumerate(zip(x.unbind(0), reversed(x)), 1):
        state = State((state.memory @ w + state.hidden + a).tanh(), state.hidden * b.sigmoid() / number)
        outs.append((state.hidden, state.memory.sum(0)))
    total = w[0]
    for hidden, memory in reversed(outs):
        total = total * 0.5 + hidden[0] * memory
    return total, state.memory


def rows_written(x, w):
    out, h = x.new_zeros(3, len(x), 4), x[0] * 2
    for t in reversed(range(len(x))):
        h = (h @ w).tanh() + x[t]
        out[:, t] = h
    return out


def own_objects(x, w):
    layers, held = [x[0] * 1, x[1] * 1], types.SimpleNamespace(count=0, scale=1.0, table={"sum": w[0] * 1})
    for row in x:
        for at in range(2):
            layers[at] = row = (row @ w + layers[at]).tanh()
        held.count += 2
        held.scale *= 0.9
        held.table["sum"] = held.table["sum"] + sum([layer[0] * held.scale for layer in layers])
    return layers, held.table["sum"] / held.count


def windows(x, w):
    return torch.cat([x[t : t + 2].sum(0) @ w for t in range(len(x) - 1)], 1)


def last_items(x, w):
    path = [x[0], x[1]]
    for t in range(2, len(x)):
        path.append((path[-1] @ w).tanh() - 0.5 * path[-2] + x[t])
    return torch.stack(path[::-1]), sum(path), path[-1] * len(path)


def at_the_front(x, w):
    states, outs = [x[0] * 1], [x[:1, 0] * 1]
    for t in range(len(x)):
        states.append((states[t] @ w).tanh())
    for row in x.split(1):
        outs.insert(0, row[:, 0] @ w)
    return torch.stack(states[1:]), torch.cat(outs)


def nested(x, w):
    total = w[0] * 1
    for a in x:
        inner = a[0]
        for t in range(0, len(x), 2):
            inner = (inner @ w + x[t, 1]).tanh()
        total = total * 0.5 + inner
    return total


def leapfrog(x, w):
    now, before, unused = x[0] * 1, x[1] * 1, x[0].abs() + 1
    for t in range(len(x)):
        now, before = (now @ w).tanh() - 0.3 * before + unused.log(), now
        unused = (unused * (len(x) - 1 - t)).sqrt()  # in the last turn its derivative is infinite
    return now


def noisy(x, w):
    h = x[0] * 1
    for row in x:
        h = torch.dropout(h @ w, 0.25, True).tanh() + row * torch.randn(4)
    return h, torch.rand(2)


def looked_up(x, w):
    at, score = x[0, 0].argmax(), 0
    for row in x:
        following = row[0].argmin()
        score, at = score + w[at, following - 4] * row[1, at], following
    return score


def counting_while(x, w):
    t, h = 0, x[0] * 1
    while t < len(x):
        h = (h @ w + x[t]).tanh()
        t += 1
    return h * t


def converging(x, w):
    h, steps = x.sum(0), 0
    while h.norm() > 0.05:
        h = 0.5 * (h @ w).tanh()
        steps += 1
    return h, steps


def branching(x, w):
    h = x[0] * 1
    for t, row in enumerate(x):
        if t % 3 == 0:
            h = (h @ w + row).tanh()
        elif row.sum() > 0:
            h = (h * row) @ w
        else:
            h = (h - row).sin() @ w.t()
    return h


def burning_in(x, w):
    h, loss = x[0] * 1, w.sum() * 0
    for t in range(len(x)):
        h = (h + x[t]).tanh()
        loss = loss + ((h @ w).square().mean() if t >= 3 else h.mean())
    return loss


def forces(x, w):
    position = x[0].detach()
    for row in x:
        with torch.enable_grad():
            probe = position.detach().requires_grad_()
            (force,) = torch.autograd.grad((probe @ w).sin().sum(), probe)
        position = position - 0.1 * force + 0.1 * row
    return position


def mapped(x, w):
    return drypoint.map(lambda row, w: {"y": (row @ w).tanh()}, x, w)["y"]


def explicit_while(x, w):
    return drypoint.while_loop(lambda i, h: i < len(x), lambda i, h: (i + 1, (h @ w).tanh()), (0, x[0] * 1))[1]


DIFFERENTIABLE = [
    *(
        rows,
        by_counter,
        combined,
        rows_written,
        own_objects,
        windows,
        last_items,
        at_the_front,
        nested,
        leapfrog,
        noisy,
        looked_up,
    ),
    *(counting_while, converging, branching, burning_in, forces, mapped, explicit_while),
]


def scanned(x, w):
    return scan(
        lambda h, row: ((h @ w + row).tanh(), h * row), torch.ones(3, 4), x.transpose(0, 1), dim=1, reverse=True
    )


def in_place(x, w):
    grid, speed, table = x[0] * 1, torch.zeros(3, 4), torch.zeros(len(x) + 1, 4)
    edge = grid[0]
    for t in range(len(x)):
        speed += 0.1 * (grid @ w).sin()
        grid[1:] -= speed[:-1]
        edge.mul_(0.9)
        table[t + 1, 1:] = table[t, :3] * 0.5 + x[t, 0, 1:]
        w[0, 0] *= 0.99
    return grid, table, w


def skipping(x, w):
    kept, total = [x[0]], x[0] * 1
    for row in x:
        if row.sum() < 0:
            continue
        total = total + row @ w
        if total.abs().max() > 4:
            break
        kept.append(row * 2)
    return torch.stack(kept), total


def searching(x, w):
    h = x[0] * 1
    for t in range(len(x)):
        h = (h @ w).tanh() + x[t]
        assert h.isfinite().all()
        if h[0, 0] > 1.2:
            return h * t
    return -h


def collecting(x, w):
    h, done, found = x.sum(0), False, []
    while not done:
        h = h * 0.6
        found.append(h.argmax().item())
        done = bool(h.abs().max() < 0.1)
    return torch.tensor(found)


def continuing_while(x, w):
    h, total = x.abs().sum(0), w[0] * 0
    while h.sum() > 1:
        h = h * 0.7
        if (h @ w)[0, 0] > 0.1:
            continue
        total = total + h[0]
    return total


OTHERS = [in_place, skipping, searching, collecting, continuing_while]
HELD = types.SimpleNamespace(count=0)


def counts_outside(x, w):
    for row in x:
        w, HELD.count = w + row[0], HELD.count + 1
    return w


def grows(x, w):
    for row in x:
        w = torch.cat([w, w + row[0]])
    return w


def picks_by_counter(x, w):
    functions = [torch.sin, torch.cos] * 4
    for t in range(len(x)):
        w = functions[t](w)
    return w


def draws_in_python(x, w):
    w = w * random.random()
    for row in x:
        w = w * random.random() + row[0]
    return w


def returns_one_tensor_many_times(x, w):
    doubled = w * 2
    return [(doubled, row @ w) for row in x]


def changes_what_it_has_kept(x, w):
    kept, h = [], w * 1
    for row in x:
        kept.append(h.add_(row[0]))
    return torch.stack(kept)


def advances_an_iterator(x, w):
    scales = iter([1, 2, 3, 4, 5])
    for row in x:
        w = w * next(scales) + row[0]
    return w


def keeps_closures(x, w):
    later = []
    for row in x:
        later.append(lambda row=row: row @ w)
    return later[0]() + later[-1]()


OBSTACLES = {
    counts_outside: "changing HELD.count",
    grows: "the variable w, which",
    picks_by_counter: "indexing by the counter a list",
    draws_in_python: "drawing from Python's",
    returns_one_tensor_many_times: "list",
    changes_what_it_has_kept: "the list kept, which shares memory",
    advances_an_iterator: "the variable scales",
    keeps_closures: "the list later",
}


def twice_differentiated(x, w):
    h = x[0]
    for row in x:
        h = (h @ w + row).tanh()
    return torch.autograd.grad(h.sum(), w, create_graph=True)


def seldom_reached(x, w):
    h = x[0] * 1
    for row in x:
        h = h @ w if row.sum() > 0 else row @ w
    return h


GRADIENT_OBSTACLES = {twice_differentiated: "differentiated again", seldom_reached: "from some turns but not"}
