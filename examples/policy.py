"""A small control policy, which policy.c and policy.rs call.

drypoint export examples/policy.py:policy -o policy.dry
drypoint build policy.dry --name policy -o policy
"""

import torch
from torch import nn


def policy():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    return net.eval(), (torch.ones(1, 24),)
