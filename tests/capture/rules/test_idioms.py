"""Ways of writing models that are common in older or research code."""

import bisect
import collections
import copy
import heapq
import re
import warnings

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.autograd import Variable
from torch.nn.attention import SDPBackend, sdpa_kernel

import drypoint
from tests.helpers import assert_native, assert_same, snapshot

TABLE = np.arange(4.0, dtype=np.float32)
WORD = re.compile(r"\w+").findall

with warnings.catch_warnings(action="ignore"):

    @torch.jit.script
    def scripted(x: torch.Tensor, times: int):
        for _ in range(times):
            x = x * torch.tanh(x) if x.sum() > 0 else x + 1
        return x

    @torch.jit.script
    def talkative(x: torch.Tensor):
        print(x.dim())
        return x + 1


class Output(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def filled_by_hand(x):
    table = np.zeros((4, 4))
    table[0, 1] = 3
    table += np.eye(4)
    for at in np.arange(4):
        table[at, at] *= np.sin(at)
    return x * torch.from_numpy(table).float()


def quietly(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("hidden", stacklevel=1)
        return x + 1


def with_settings(x):
    with torch.backends.cudnn.flags(enabled=False), sdpa_kernel([SDPBackend.MATH]):
        return nn.functional.scaled_dot_product_attention(x, x, x) + torch.backends.cudnn.enabled


def on_a_side_stream(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return x + torch.rand(4)


WHOLE = {
    "backend settings": with_settings,
    "forked stream": on_a_side_stream,
    "variable": lambda x: Variable(x.data) * Variable(torch.ones(4), requires_grad=False),
    "distribution": lambda x: distributions.Categorical(logits=x).entropy(),
    "ordered subclass": lambda x: Output({"a": x + 1}, b=2).a,
    "scripted": lambda x: scripted(x, 2),
    "deep copy": lambda x: copy.deepcopy([x + 1, x])[1].add_(1),
    "tuple class": lambda x: collections.namedtuple("Pair", "a b")(x + 1, 2).a,
    "library": lambda x: (
        x * collections.Counter("aba")["a"] * bisect.bisect([1, 2], 1) * heapq.nlargest(2, [1, 3, 2])[1]
    ),
    "pattern": lambda x: x * len(WORD("a b")) * (torch.__version__ >= "1.8"),
    "warnings": quietly,
    "numpy mask": lambda x: x + torch.from_numpy(np.triu(np.ones(x.shape), k=1).astype("uint8")),
    "numpy numbers": lambda x: x.view(-1, np.prod(x.shape[1:])) * np.linspace(0, 1, 4)[1] / np.sqrt(x.size(-1)),
    "numpy index": lambda x: x[:, np.array([0, 2])] + torch.tensor(np.arange(2)) + torch.FloatTensor(np.ones(2)),
    "numpy writes": filled_by_hand,
    "numpy temporary": lambda x: torch.from_numpy(np.zeros((4, 4), np.float32)).add_(x),
    "numpy table": lambda x: x * TABLE[1] * len(TABLE) + sum(TABLE) + torch.from_numpy(TABLE[1:] * 2).sum(),
}


def compared(make, calls=4, **options):
    """`make()` gives a function, and one that makes its arguments for a call. Returns the compiled function."""
    histories = []
    for wrap in (lambda function: function, lambda function: drypoint.compile(function, **options)):
        np.random.seed(0)
        torch.manual_seed(0)
        function, arguments = make()
        function = wrap(function)
        given = (arguments(number) for number in range(calls))
        histories.append([snapshot([function(*args), args]) for args in given] + [np.random.rand()])
    assert_same(histories[1], histories[0])
    return function


def tensors(number):
    return (torch.rand(4, 4),)


@pytest.mark.parametrize("name", WHOLE)
def test_it_records_whole(name, recwarn):
    fast = compared(lambda: (WHOLE[name], tensors), fullgraph=True)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1 and not recwarn


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.as_tensor, torch.Tensor, torch.tensor, torch.FloatTensor])
def test_an_array_that_becomes_a_tensor_is_an_input(convert):
    def arguments(number):
        return (np.random.rand(3).astype(np.float32),)

    fast = compared(lambda: (lambda array: convert(array).mul_(2).sum(), arguments), fullgraph=True)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1


def test_numpys_random_streams_are_followed():
    def make():
        generator = np.random.default_rng(1)

        def mixed(x):
            noise = torch.from_numpy(np.random.randn(4))
            return x * np.random.beta(1, 2) + np.random.randint(low=1, high=9) + noise * generator.random()

        return mixed, tensors

    fast = compared(make, fullgraph=True)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1


def test_an_array_that_is_read_is_guarded_until_it_keeps_changing():
    def make():
        table = np.zeros(3)

        def arguments(number):
            table[1] = number // 2
            return tensors(number)

        return lambda x: x * table.sum(), arguments

    report = drypoint.explain(compared(make, calls=12))
    assert report.compiled_calls == 3 and "keep changing" in report.graph_breaks[0]


def array_changed_later(x, outside):
    array = np.ones(4, np.float32)
    tensor = torch.from_numpy(array)
    array[0] = 5
    return x * tensor


def tensor_changed_later(x, outside):
    array = np.ones(4, np.float32)
    torch.from_numpy(array[:]).add_(x[0])
    return x * array.sum()


def outside_changed(x, outside):
    try:
        outside += 1
    except ValueError:
        return x
    return x + 1


def outside_read_after_a_write(x, outside):
    part = outside[1:]
    torch.from_numpy(outside).add_(x[0])
    return x * part.sum()


@pytest.mark.parametrize(
    "function",
    [
        array_changed_later,
        tensor_changed_later,
        outside_changed,
        outside_read_after_a_write,
        lambda x, outside: torch.from_numpy(outside[1:]).add_(x[0, 0]),
        lambda x, outside: x * np.random.permutation(outside)[0],
        lambda x, outside: [part.add_(1) for part in copy.deepcopy((x + 1).unbind() + (x, x.t()))],
        lambda x, outside: talkative(x),
    ],
)
def test_what_cannot_be_followed_breaks_and_is_right(function):
    fast = compared(lambda: (function, lambda number: (torch.rand(4, 4), np.ones(4, np.float32))))
    assert drypoint.explain(fast).graph_breaks


def test_a_warning_of_numpys_is_given_at_each_call():
    fast = drypoint.compile(lambda x: x * np.log(np.zeros(1))[0])
    for _ in range(3):
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            fast(torch.ones(2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_gives_eagers_zeros_in_padded_rows():
    def make():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder, lengths = nn.TransformerEncoder(layer, 2).eval(), [[5, 2, 3], [1, 4, 2], [3, 0, 5], [2, 2, 2]]

        def arguments(number):
            return torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor(lengths[number])[:, None]

        return lambda x, padding: encoder(x, src_key_padding_mask=padding), arguments

    with torch.no_grad():
        fast = compared(make, fullgraph=True)
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1


def test_a_comprehension_after_a_break_gets_all_its_items():
    def function(x):
        return [row + 1 for row in torch.from_numpy(x.numpy()).unbind()]

    assert drypoint.explain(compared(lambda: (function, tensors))).graph_breaks


def test_a_constant_is_changed_at_a_place_that_varies():
    def function(x, at):
        mask = torch.ones(4)
        mask[at] = 0
        return x * mask

    assert_native(compared(lambda: (function, lambda number: (torch.rand(4), number)), fullgraph=True))


def test_what_a_constant_mask_selects_has_a_fixed_size():
    def off_diagonal(x):
        return x[~torch.eye(4, dtype=torch.bool)].view(4, -1)

    assert_native(compared(lambda: (off_diagonal, tensors), fullgraph=True))
    x = torch.rand(4, 4)
    assert_same(drypoint.export(off_diagonal, (x,)).module()(x), off_diagonal(x))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_mask_of_bytes_selects_as_one_of_bools():
    assert_native(compared(lambda: (lambda x: x[(x > 0.5).byte()].sum(), tensors), fullgraph=True))
