"""torch's switches, and the warnings of its C++, act on a compiled call as on an eager one."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from drypoint.lowering import OPERATORS
from tests.helpers import run_python
from tests.jit.scenarios import like_eager, outcome, revisiting


@contextlib.contextmanager
def deterministic(mode, fill=True):
    torch.set_deterministic_debug_mode(mode)
    torch.utils.deterministic.fill_uninitialized_memory = fill
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        torch.utils.deterministic.fill_uninitialized_memory = True


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [(str(x.message), x.category, x.filename, x.lineno) for x in caught]


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


@like_eager
def test_attention_under_another_backend(wrap):
    fast, q = wrap(attend), torch.randn(1, 2, 4, 8, requires_grad=True)

    def penalty():
        (slope,) = torch.autograd.grad(fast(q).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)

    yield [fast(q) for _ in range(3)]
    with sdpa_kernel(SDPBackend.MATH):
        yield [penalty() for _ in range(3)]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), warnings.catch_warnings(action="ignore"):
        yield outcome(fast, q)


@like_eager
def test_backends_of_attention_lay_their_results_out_differently(wrap):
    def both(q):
        with sdpa_kernel(SDPBackend.MATH):
            plain = attend(q)
        return attend(q).stride(), plain.stride(), plain

    fast, q = wrap(both), torch.randn(2, 4, 3, 8).transpose(1, 2)
    for backends in revisiting([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], [SDPBackend.MATH]):
        with sdpa_kernel(backends):
            yield fast(q)


@like_eager
def test_mkldnn_flags_around_a_call_and_inside_it(wrap):
    layer, x = nn.Conv3d(4, 4, 3), torch.randn(2, 4, 5, 5, 5).to(memory_format=torch.channels_last_3d)

    def both(x):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            plain = layer(x)
        return layer(x), plain

    for fast in (wrap(lambda x: [layer(x)]), wrap(both)):
        for enabled in revisiting(True, False):
            with torch.no_grad(), torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
                yield [(y, y.stride()) for y in fast(x)]


@like_eager
def test_an_operator_that_is_not_deterministic(wrap):
    fast = wrap(lambda x, places: F.max_unpool1d(x, places, 2))
    for mode in revisiting("default", "warn", "error"):
        with deterministic(mode):
            yield outcome(warnings_of, fast, torch.ones(1, 2), torch.tensor([[0, 3]]))


@like_eager
def test_deterministic_algorithms_fill_new_memory(wrap):
    def blanks(x):
        pairs = torch.view_as_real(torch.empty(2, dtype=torch.complex64))
        return [torch.empty(3), x.new_empty(2, dtype=torch.int16), torch.empty_like(x, dtype=torch.bool), pairs]

    fast = wrap(blanks)
    for fill in revisiting(False, True):
        with deterministic("error", fill):
            results = fast(torch.ones(2))
            yield results if fill else None


WARNING = {
    "kernel": lambda x: x[:1].std() + x[1:2].std(),
    "composite": lambda x: torch.cov(x[:1]) + torch.cov(x[1:2]),
    "mask of bytes": lambda x: x[x.byte()],
    "binding": lambda x: torch.tensor(x) + 1,
    "looked at": lambda x: x + 1 if x[:1].var().isnan() else x,
}


@pytest.mark.parametrize("place", WARNING)
@like_eager
def test_a_warning_comes_at_every_call_from_its_line(wrap, place):
    fast, x = wrap(WARNING[place]), torch.ones(3)
    for _ in range(3):
        yield (given := warnings_of(fast, x))
        assert given
    with warnings.catch_warnings(action="error"):
        yield [outcome(fast, x) for _ in range(2)]


@like_eager(recordings=3)
def test_a_warning_for_some_sizes_only(wrap):
    fast = wrap(lambda x: x.std(0))
    for rows in (3, 4, 5, 1, 1, 6, 1):
        yield warnings_of(fast, torch.ones(rows, 2))


@like_eager
def test_an_operator_that_is_left_to_torch_warns_in_python(wrap, monkeypatch):
    monkeypatch.delitem(OPERATORS, "var", raising=False)
    fast = wrap(torch.var)
    for _ in range(3):
        yield [text for text, *_ in warnings_of(fast, torch.ones(1, dtype=torch.complex64))]


def test_a_warning_that_torch_gives_once_comes_once():
    code = """
        import warnings, torch, drypoint
        fast = drypoint.compile(lambda x: torch.conv1d(x, x[:, :, :2], padding="same"), fullgraph=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(3):
                fast(torch.ones(1, 1, 4))
        print([x.lineno for x in caught], drypoint.explain(fast).compiled_calls)
    """
    assert run_python(code) == "[3] 2\n"
