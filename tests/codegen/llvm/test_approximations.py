"""The vectorised functions against torch's in float64, in units of the last place."""

import math

import pytest
import torch

from tests.graphs import run_graph

EDGES = [0.0, 1.0, 2.0, 3.0, 0.5, 1e-45, 5e-324, 88.7, 709.7, math.inf, math.nan]


def spread(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(math.log10(limits.tiny) - 5, math.log10(limits.max), 3000, dtype=torch.float64)
    near = torch.arange(2000, dtype=torch.float64)
    sizes = torch.cat([sizes, near / 20, near / 1000, near * (math.pi / 2), torch.tensor(EDGES, dtype=torch.float64)])
    return torch.cat([sizes, -sizes]).to(dtype)


def native(names, *operands):
    kind = f"{'f32' if operands[0].dtype is torch.float32 else 'f64'}[{len(operands[0])}]"
    inputs = [f"x{number}" for number in range(len(operands))]
    lines = [f"graph f({', '.join(f'{x}: {kind}' for x in inputs)}):"]
    lines += [f"  y_{name} = {name} {', '.join(inputs)} : {kind}" for name in names]
    return run_graph("\n".join([*lines, f"  return {', '.join(f'y_{name}' for name in names)}"]), *operands)


def assert_accurate(names, *operands, units):
    for name, found in zip(names, native(names, *operands), strict=True):
        expected = getattr(torch, name)(*(x.double() for x in operands)).to(found.dtype)
        limits = torch.finfo(found.dtype)
        tolerances = {"rtol": units * limits.eps, "atol": units * limits.eps * limits.tiny}
        torch.testing.assert_close(found, expected, **tolerances, equal_nan=True, msg=lambda text: f"{name}: {text}")  # noqa: B023
        assert not ((found == expected) & (found.signbit() != expected.signbit())).any(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_one_number(target, dtype):
    names = "exp expm1 log log1p sin cos tan atan exp2 log2 log10 asin acos asinh acosh atanh erfc"
    assert_accurate([*names.split(), *["tanh"] * (dtype is torch.float64)], spread(dtype), units=3)
    assert_accurate(["sinh", "cosh"], spread(dtype).clamp(-709, 709), units=3)  # torch's overflow a little early


def test_the_logistic_functions(target):
    x = torch.cat([spread(torch.float32), torch.linspace(-90, -86, 999)])
    for found, function in zip(native(["sigmoid", "silu"], x), (torch.sigmoid, torch.nn.functional.silu)):
        torch.testing.assert_close(found, function(x), rtol=4 * 2.0**-23, atol=1e-44, equal_nan=True)


def test_functions_of_two_numbers(target):
    x, edges = spread(torch.float32), torch.tensor([*EDGES, *(-edge for edge in EDGES)])
    pairs = torch.cat([torch.stack([x, x[torch.randperm(len(x))]], 1), torch.cartesian_prod(edges, edges)])
    assert_accurate(["pow", "atan2", "hypot"], *pairs.T.contiguous(), units=2)
    torch.testing.assert_close(
        native(["nextafter"], *pairs.T.contiguous())[0], torch.nextafter(*pairs.T), rtol=0, atol=0, equal_nan=True
    )
    a, b = pairs[(pairs[:, 0] / pairs[:, 1]).abs().nan_to_num(0, 0) < 1e30].T.contiguous()
    assert_accurate(["fmod"], a, b, units=0)


def test_whole_powers_and_logarithms_are_exact(target):
    counts = torch.arange(11.0)
    assert torch.equal(native(["pow"], torch.full_like(counts, 10), counts)[0], (10 ** counts.double()).float())
    assert torch.equal(native(["log10"], (10 ** counts.double()).float())[0], counts)
    assert torch.equal(native(["log2"], 2 ** (9 * counts))[0], 9 * counts)
