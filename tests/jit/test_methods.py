"""The methods of what `compile` returns run compiled code, and look like the original's."""

import functools
import inspect
import warnings

import pytest
import torch
from torch import nn

import drypoint
from tests.helpers import assert_compiles, assert_native, assert_same


class Sampler:
    def __call__(self, model, x):
        return [model.__call__(x) for _ in range(2)][-1]


class Speaker(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, gain=1):
        return self.decoder(x).tanh() * gain

    @torch.no_grad()
    def generate(self, x, steps=2):
        x = functools.partial(self.encoder, x)()
        for _ in range(steps):
            x = Sampler()(self, x)
        return x

    def encode(self, x):
        return self.forward(self.encoder.forward(x))

    def training_step(self, x):
        return self(self.encoder(x)).sum()

    def stream(self, x):
        while (given := (yield (x := self(x)))) is None:
            pass
        return given


def native_calls(fast):
    return {variant.name: variant.calls for variant in drypoint.explain(fast).variants}


@pytest.mark.parametrize(("name", "suffix"), [("generate", ""), ("encode", ".forward")])
def test_a_method_runs_the_module_and_its_submodules_compiled(name, suffix):
    fast, x = drypoint.compile(net := Speaker()), torch.randn(2, 4)
    with torch.no_grad():
        for _ in range(3):
            assert_same(getattr(fast, name)(x), getattr(net, name)(x))
    calls = native_calls(fast)
    assert set(calls) == {f"Speaker{suffix}", f"Linear{suffix}"} and all(calls.values())
    assert_native(fast)


def test_a_helper_that_calls_a_module_stays_compiled_in_a_long_loop():
    fast, x = drypoint.compile(Speaker()), torch.randn(2, 4)
    fast.generate(x, steps=20)
    assert native_calls(fast) == {"Speaker": 39}


def test_a_training_step_gives_eagers_gradients():
    fast, x = drypoint.compile(net := Speaker()), torch.randn(2, 4)
    for _ in range(3):
        assert_same(*(torch.autograd.grad(model.training_step(x), [*net.parameters()]) for model in (fast, net)))
    assert_native(fast)


@torch.no_grad()
def test_a_method_that_yields_goes_on_compiled():
    fast, x = drypoint.compile(net := Speaker()), torch.randn(2, 4)
    steps, expected = fast.stream(x), net.stream(x)
    for _ in range(3):
        assert_same(next(steps), next(expected))
    with pytest.raises(StopIteration, match="enough"):
        steps.send("enough")
    assert_native(fast)


def test_a_precision_reaches_through_a_method():
    net, x = Speaker(256), torch.randn(2, 256)
    fast = drypoint.compile(net, precision={"": "int8", "encoder": "int16"})
    first, expected = fast.generate(x), net.generate(x)
    assert_same(first, expected, 0.05)
    assert not torch.equal(first, expected) and torch.equal(fast.generate(x), first)
    assert drypoint.explain(fast).precisions == {"encoder.weight": "int16", "decoder.weight": "int8"}
    with pytest.raises(drypoint.CaptureError, match="compiled with a precision"):
        drypoint.compile(lambda x: fast.generate(x), fullgraph=True)(x)


def test_an_outer_recording_takes_a_method_in():
    fast, x = drypoint.compile(net := Speaker()), torch.randn(2, 4)
    encode = fast.encode
    assert_compiles(lambda x: fast.encode(x) + encode(x) + fast.forward(x), x)
    assert_same(drypoint.export(fast.encode, (x,)).module()(x), net.encode(x))


@pytest.mark.parametrize("name", ["forward", "generate"])
def test_a_method_keeps_its_signature(name):
    fast = drypoint.compile(net := Speaker())
    assert inspect.signature(getattr(fast, name)) == inspect.signature(getattr(net, name))
    assert getattr(fast, name) == getattr(fast, name) and getattr(fast, name).__self__ is net


@torch.no_grad()
def test_forward_can_be_wrapped_in_place():
    fast, x = drypoint.compile(net := Speaker()), torch.randn(2, 4)
    inner, expected = fast.forward, net(x) + 1
    fast.forward = lambda x: inner(x) + 1
    for _ in range(3):
        assert_same([fast(x), fast.forward(x)], [expected, expected])
    assert_native(fast)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_compiled_step_takes_a_scheduler(scheduler_first):
    def train(wrap):
        optimizer = torch.optim.SGD([weight := torch.ones(3, requires_grad=True)], lr=0.5)
        schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
        scheduler = schedule() if scheduler_first else None
        optimizer.step = step = wrap(optimizer.step)
        scheduler, weight.grad = scheduler or schedule(), torch.ones(3)
        for _ in range(5):
            optimizer.step()
            scheduler.step()
        return weight, step

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        weight, step = train(drypoint.compile)
    assert_same(weight, train(lambda step: step)[0])
    assert_native(step)


def test_a_stream_of_mixed_generation_takes_five_recordings():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, eos_token_id=None, **sizes)).eval()
    fast = drypoint.compile(model)
    greedy, sampled, beams = {}, {"do_sample": True}, {"num_beams": 3}
    requests = [(1, 5, greedy), (1, 8, sampled), (3, 7, greedy), (1, 6, beams), (2, 9, sampled), (2, 4, beams)]
    for rows, length, options in requests:
        ids = torch.randint(3, 30, (rows, length))
        ids[1:, :2] = 0
        given = {"attention_mask": (ids > 0).long(), "max_new_tokens": 4, "pad_token_id": 0, **options}
        assert_same(*((torch.manual_seed(1), each.generate(ids, **given))[1] for each in (fast, model)))
    report = drypoint.explain(fast)
    assert report.recordings <= 5 and report.compiled_calls >= 4 * len(requests) - 5, str(report)
