"""Recurrent layers, attention layers and losses whose lowerings are more than a formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import drypoint
from tests.helpers import assert_compiles, assert_native, assert_same

RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 6, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True),
    "dropout": lambda: nn.RNN(5, 6, 2, dropout=0.3, bias=False),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_is_one_loop_for_all_lengths(name):
    layer = RECURRENT[name]().eval()
    fast = assert_compiles(layer, torch.randn(4, 3, 5), options={"dynamic": True})
    with torch.no_grad():
        for x in (torch.randn(9, 2, 5), torch.randn(40, 17, 5)):
            assert_same(fast(x), layer(x))
    assert drypoint.explain(fast).recordings == 1


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_serves_any_batch(kind):
    cell = kind(5, 6)

    def step(x):
        state = cell(x, cell(x))
        return state, x.take_along_dim(x.argsort(0)[:, :1] - 1, 0), x.kron(x[0])

    fast = assert_compiles(step, torch.randn(4, 5), options={"dynamic": True})
    with torch.no_grad():
        assert_same(fast(x := torch.randn(9, 5)), step(x))
    assert drypoint.explain(fast).recordings == 1


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_packed_sequences(name):
    layer = RECURRENT[name]()

    def encode(x, lengths):
        output, state = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1.0), state

    x = torch.randn(3, 6, 5)
    fast = assert_compiles(encode, x, torch.tensor([2, 5, 3]))
    with torch.no_grad():
        for lengths in torch.tensor([[6, 6, 6], [1, 4, 2]]):
            assert_same(fast(x, lengths), encode(x, lengths))
        with pytest.raises(RuntimeError, match="greater than 0"):
            fast(x, torch.tensor([2, 0, 3]))


def assert_same_gradients(layer, *inputs, loss=lambda result: result.square().sum()):
    def gradients(model, *inputs):
        return torch.autograd.grad(loss(model(*inputs)), [inputs[0], *model.parameters()])

    fast = drypoint.compile(gradients, fullgraph=True)
    for _ in range(2):
        assert_same(fast(layer, *inputs), gradients(copy.deepcopy(layer), *inputs))
    assert_native(fast)


def sequence_loss(result):
    output, state = result
    return output.square().sum() + state[-1].sin().sum()


@pytest.mark.parametrize("name", ["lstm", "gru", "relu", "dropout"])
def test_the_backward_of_a_recurrent_layer_is_a_loop_too(name):
    layer = RECURRENT[name]()
    fast = drypoint.compile(layer, fullgraph=True, dynamic=True)

    def gradients(model, x):
        torch.manual_seed(1)
        return torch.autograd.grad(sequence_loss(model(x)), [x, *layer.parameters()])

    for shape in ((4, 3, 5), (4, 3, 5), (9, 2, 5), (2, 7, 5)):
        x = torch.randn(shape, requires_grad=True)
        assert_same(gradients(fast, x), gradients(layer, x))
    assert_native(fast)
    assert drypoint.explain(fast).recordings == 1


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_gradients_of_packed_sequences(name):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = RECURRENT[name]()

        def forward(self, x, lengths):
            output, state = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
            return rnn.pad_packed_sequence(output, total_length=7)[0], state

    x = torch.randn(6, 3, 5, requires_grad=True)
    assert_same_gradients(Encoder(), x, torch.tensor([2, 5, 3]), loss=sequence_loss)


def test_a_gradient_penalty_through_a_recurrent_layer():
    x = torch.randn(3, 2, 5, requires_grad=True)

    def penalty(result):
        return torch.autograd.grad(sequence_loss(result), x, create_graph=True)[0].square().sum()

    assert_same_gradients(nn.GRU(5, 4), x, loss=penalty)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])  # only then does eager take its fused operator
def test_multihead_attention(batch_first, need_weights):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=batch_first).eval(), torch.randn(4, 4, 8)
    padding, future = torch.arange(4) > torch.arange(4)[:, None], torch.ones(4, 4).triu(1).bool()

    def attend(x):
        masks = {}, {"key_padding_mask": padding}, {"attn_mask": future}
        return [layer(x, x, x, need_weights=need_weights, **mask) for mask in masks]

    assert_compiles(attend, x)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    assert_compiles(layer, torch.randn(3, 5, 8), src_key_padding_mask=torch.arange(5) > torch.arange(3)[:, None])


@pytest.mark.parametrize("flat", [False, True])
def test_ctc_loss_and_its_gradient(flat):
    targets, lengths = torch.tensor([[1, 1, 2], [3, 2, 3], [2, 2, 2], [1, 2, 3]]), torch.tensor([3, 2, 3, 0])
    times = torch.tensor([7, 5, 4, 6])  # the third is too short for its target

    class Loss(nn.Module):
        def forward(self, x, targets, times, lengths):
            return F.ctc_loss(x.log_softmax(2), targets, times, lengths, reduction="none", zero_infinity=True)

    targets = targets[torch.arange(3) < lengths[:, None]] if flat else targets
    assert_same_gradients(Loss(), torch.randn(7, 4, 4, requires_grad=True), targets, times, lengths)


def test_ctc_loss_with_its_lengths_in_lists():
    targets = torch.tensor([[1, 1, 2], [3, 2, 3]])
    assert_compiles(lambda x: F.ctc_loss(x.log_softmax(2), targets, [7, 5], (3, 2)), torch.randn(7, 2, 4))


def test_grouped_products_and_their_gradients():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 12, 8))

        def forward(self, x, offsets):
            return F.grouped_mm(x, self.weight.mT, offs=offsets)

    x = torch.randn(40, 8, requires_grad=True)
    assert_same_gradients(Experts(), x, torch.tensor([1, 1, 38, 40], dtype=torch.int32))


def test_a_second_gradient_of_an_absolute_value():
    x = torch.randn(3, 5, requires_grad=True)

    def penalty(result):
        return torch.autograd.grad(result.abs().sum(), x, create_graph=True)[0].square().sum()

    assert_same_gradients(nn.Sequential(nn.Linear(5, 4), nn.Tanh()), x, loss=penalty)


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_window_far_larger_than_its_input_costs_no_more_than_the_input(pool, padding):
    def function(x):
        y = pool(x, (1_000_000, 3), padding=padding, ceil_mode=True)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    fast, x = drypoint.compile(function, fullgraph=True), torch.randn(2, 3, 7, 8, requires_grad=True)
    for _ in range(2):
        assert_same(fast(x), function(x))
    assert_native(fast)
    assert "1000000" not in str(drypoint.explain(fast).variants[0].profile)
