"""No stale results. Each case yields a function of `x`, and then yields after each change to what that reads."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import math
import operator
import os
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import drypoint
from tests.helpers import assert_same
from tests.jit.scenarios import Cases, like_eager, revisiting

reads = Cases()


@reads
def class_attribute_and_its_shadows():
    class Base:
        k = 2

    class Derived(Base):
        pass

    item = Derived()
    yield lambda x: x * item.k
    for owner, k in ((Base, 3), (Derived, 4), (item, 5)):
        owner.k = k
        yield
    Derived.k = property(lambda self: 6)
    yield
    del Derived.k, item.k
    yield


@reads
def class_of_an_object():
    one, other = (type("Kind", (), {"apply": staticmethod(f)}) for f in (torch.sin, torch.cos))
    item = one()
    yield lambda x: item.apply(x) + isinstance(item, one)
    item.__class__ = other
    yield


@reads
def descriptors_and_slots():
    class Doubled:
        def __get__(self, item, kind):
            return 2 * item.base

    class Item:
        __slots__ = ("base",)
        twice = Doubled()
        thrice = property(lambda self: 3 * self.base)

    item = Item()
    item.base = 1
    yield lambda x: x * item.twice + item.thrice
    item.base = 2
    yield
    Doubled.__get__ = lambda self, item, kind: -1
    yield


@reads
def attribute_fallbacks():
    class Settings:
        def __getattr__(self, name):
            if name not in table:
                raise AttributeError(name)
            return table[name]

    table, settings = {}, Settings()
    yield lambda x: x * getattr(settings, "gain", 1) + hasattr(settings, "shift")
    table["gain"] = 2
    yield
    settings.shift = None
    yield
    Settings.__getattribute__ = lambda self, name: 7
    yield


@reads
def cached_property():
    class Item:
        base = 2
        gain = functools.cached_property(lambda self: self.base * 2)

    item = Item()
    yield lambda x: x * item.gain
    item.base = 5
    del item.gain
    yield


@reads
def globals_and_builtins():
    scope = {"GAIN": 2}
    yield eval("lambda x: abs(x) * GAIN", scope)
    scope["GAIN"] = 3
    yield
    scope["abs"] = torch.neg
    yield


@reads
def closure_cell():
    act = torch.sin
    yield lambda x: act(x)
    act = torch.cos
    yield


@reads
def defaults_and_code():
    def helper(x, gain=2, *, shift=1):
        return x * gain + shift

    yield lambda x: helper(x)
    helper.__defaults__ = (3,)
    yield
    helper.__kwdefaults__["shift"] = 5
    yield
    helper.__code__ = (lambda x, gain, *, shift: x - gain * shift).__code__
    yield


@reads
def dict_order_and_membership():
    steps = {"a": torch.exp, "b": torch.neg}
    yield lambda x: functools.reduce(lambda y, step: step(y), steps.values(), x) + steps.get("c", abs)(x)
    steps["a"] = steps.pop("a")
    yield
    steps["c"] = torch.sin
    yield


@reads
def ordered_dict_moved():
    gains = collections.OrderedDict(a=2, b=3)
    yield lambda x: x * next(iter(gains.items()))[1]
    gains.move_to_end("a")
    yield


@reads
def sets():
    names = {"a"}
    yield lambda x: x * len(names) + ("b" in names) + 10 * sum(map(len, names & {"a", "cc"}))
    names ^= {"a", "b"}
    yield
    names |= {"cc"}
    yield


@reads
def lists_through_builtins():
    sizes = [3, 1, 2]
    yield lambda x: x * max(sizes) + sum(i * n for i, n in enumerate(reversed(sizes))) + sorted(sizes)[0]
    sizes.reverse()
    yield
    sizes.append(7)
    yield


@reads
def list_given_to_torch():
    axes, weights = [0], [1.0, 2.0, 3.0]
    yield lambda x: (x * torch.tensor(weights)).sum(axes)
    axes[0] = 1
    yield
    weights[1] = -1.0
    yield


@reads
def nested_containers_compared_and_formatted():
    table = {"k": [(1, 2)]}
    yield lambda x: x * (table == {"k": [(1, 2)]}) + len(f"{table}")
    table["k"][0] = (1, 3)
    yield
    table["k"].append(None)
    yield


@reads
def deque_and_counter():
    recent, counts = collections.deque([1, 2], maxlen=2), collections.Counter(a=1)
    yield lambda x: x * recent[0] + counts["b"]
    recent.append(3)
    yield
    counts["b"] += 2
    yield


@reads
def dataclass_named_tuple_and_enum():
    kind, pair = enum.Enum("Kind", {"A": 2, "B": 3}), collections.namedtuple("Pair", "gain kind")
    settings = dataclasses.make_dataclass("Settings", ["pair"])(pair(1, kind.A))

    def f(x):
        gain, which = settings.pair
        return x * gain + (which.value if which is kind.A else -len(settings.pair.kind.name))

    yield f
    settings.pair = pair(2, kind.A)
    yield
    settings.pair = pair(2, kind.B)
    yield


@reads
def copied_objects():
    class Settings:
        __slots__ = ("__dict__", "gain")

    settings = Settings()
    settings.gain, settings.terms = 2, [1]
    copy.copy(settings)  # so that the copy module has nothing left to find out about the class
    yield lambda x: x * copy.copy(settings).gain + sum(copy.deepcopy(settings).terms)
    settings.gain = 3
    yield
    settings.terms.append(5)
    yield
    settings.terms = [7]
    yield


@reads
def a_partial_of_a_partial():
    scale = functools.partial(torch.add, alpha=2)
    yield lambda x: functools.partial(scale, x)(x)
    scale.keywords["alpha"] = 5
    yield


@reads
def match_statement():
    point = dataclasses.make_dataclass("Point", ["a", "b"])
    holder = types.SimpleNamespace(value=point(1, 2))

    def f(x):
        match holder.value:
            case point(a=1, b=b):
                return x + b
            case {"gain": gain}:
                return x * gain
        return -x

    yield f
    holder.value.a = 0
    yield
    holder.value = {"gain": 4}
    yield


@reads
def context_variable():
    power = contextvars.ContextVar("power", default=1)
    yield lambda x: x ** power.get()
    token = power.set(2)
    yield
    power.reset(token)
    yield


@reads
def environment_variable():
    yield lambda x: x * int(os.environ.get("DRYPOINT_TEST_GAIN", "1"))
    with mock.patch.dict(os.environ, DRYPOINT_TEST_GAIN="4"):
        yield


@reads
def patched_functions():
    net = nn.Sequential(nn.ReLU())
    yield lambda x: net(x) * math.sqrt(4)
    with mock.patch.object(F, "relu", lambda x, inplace: x.tanh()):
        yield
    with mock.patch.object(nn.ReLU, "forward", lambda self, x: -x):
        yield
    with mock.patch.object(math, "sqrt", float):
        yield
    net[0].forward = torch.exp
    yield


@reads
def patched_tensor_method():
    yield lambda x: x.sin()
    with mock.patch.object(torch.Tensor, "sin", lambda x: x.cos()):
        yield


@reads
def partials_and_getters():
    holder = types.SimpleNamespace(gain=2)
    scale, get = functools.partial(torch.add, alpha=2), operator.attrgetter("gain")
    yield lambda x: scale(x, x) * get(holder)
    scale.keywords["alpha"] = 5
    yield
    holder.gain = 3
    yield


@reads
def special_methods_and_super():
    class Base:
        def __len__(self):
            return len(self.items)

    class Stack(Base):
        def __len__(self):
            return super().__len__()

        def __iter__(self):
            yield from self.items

        def __rmul__(self, x):
            return x * sum(self)

    stack = Stack()
    stack.items = []
    yield lambda x: 2 * stack * x if stack else x
    stack.items.append(3)
    yield
    Base.__len__ = lambda self: 0
    yield


@reads
def identity_of_two_objects():
    holder = types.SimpleNamespace(a=[], b=[])
    yield lambda x: x + (holder.a is holder.b)
    holder.b = holder.a
    yield


@reads
def flag_deep_in_a_module():
    class Adapter(nn.Linear):
        active = True

        def forward(self, x):
            return x + super().forward(x) if self.active else x

    net = nn.Sequential(nn.Sequential(Adapter(3, 3)), nn.Tanh())
    yield net
    net[0][0].active = False
    yield


@reads
def layers_replaced_and_added():
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Tanh()])

    def f(x):
        for number, layer in enumerate(layers):
            x = layer(x) + number
        return x

    yield f
    layers[1] = nn.Sigmoid()
    yield
    layers.append(nn.Linear(3, 2))
    yield
    layers[0].bias = None
    yield


@reads
def the_way_that_a_module_is_called():
    class Net(nn.Tanh):
        pass

    net = Net()
    yield lambda x: net(x)
    Net._call_impl = lambda self, x: x + 1
    yield
    del Net._call_impl
    net._call_impl = lambda x: x + 2
    yield
    del net._call_impl
    yield
    net._compiled_call_impl = lambda x: x + 3
    yield
    del net._compiled_call_impl
    net.forward = torch.cos
    yield


@reads
def hooks_added_and_removed():
    net = nn.Sequential(nn.Linear(3, 5), nn.GELU())
    yield net
    with net[1].register_forward_hook(lambda module, args, result: -result):
        yield
        with net.register_forward_pre_hook(lambda module, args: args[0] + 1):
            yield
    yield
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        yield


@reads
def weights_changed_by_any_means():
    net = nn.Linear(3, 3)
    yield net
    net.weight.data.mul_(2)
    yield
    net.weight.detach().numpy()[0] = 5
    yield
    net.weight.data = torch.randn(3, 3).t()
    yield
    net.weight = nn.Parameter(torch.randn(4, 3)[1:])
    yield
    net.load_state_dict(nn.Linear(3, 3).state_dict())
    yield
    nn.utils.parametrize.register_parametrization(net, "weight", nn.Tanh())
    yield


@reads
def tensor_attribute_changed_in_place():
    table = torch.randn(2, 3)
    yield lambda x: table.sum(0, keepdim=True).sum(1) * x * table.shape[0]
    table.t_()
    yield
    table.resize_(1, 3)
    yield
    table.set_(torch.randn(1, 3))
    yield


@reads
def default_dtype():
    yield lambda x: x + torch.ones(3) / 3
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@reads
def autocast():
    yield nn.Linear(3, 3)
    with torch.autocast("cpu"):
        yield
    with torch.autocast("cpu", torch.float16):
        yield
    yield


@pytest.mark.parametrize("case", reads)
@torch.no_grad()
def test_a_change_shows_in_the_next_call(case):
    stages, x = case(), torch.randn(2, 3)
    function = next(stages)
    fast = drypoint.compile(function)

    def settle():
        calls = drypoint.explain(fast).compiled_calls
        for _ in range(3):
            assert_same(fast(x), function(x))
        report = drypoint.explain(fast)
        assert report.compiled_calls > calls and not report.graph_breaks, str(report)
        return function(x)

    try:
        before = settle()
        for _ in stages:
            after = settle()
            assert after.dtype != before.dtype or not torch.equal(after, before), "the change must matter"
            before = after
    finally:
        stages.close()


@like_eager
def test_numbers_that_are_equal_but_not_the_same(wrap):
    fast = wrap(lambda x, k: (x * k, torch.full((2,), k), 1 / ((x + 1.0) * k), type(k).__name__))
    for k in revisiting(1, 1.0, True, 0.0, -0.0, math.nan):
        yield fast(torch.randint(9, (4,)), k)


@like_eager
def test_the_form_of_a_call(wrap):
    fast = wrap(lambda x, y=2, *rest, **named: (x * y + sum(rest), list(named)))
    for args, kwargs in revisiting(
        ((), {}), ((3,), {}), ((), {"y": 4}), ((3, 1), {"a": 0, "b": 0}), ((3, 1), {"b": 0, "a": 0})
    ):
        yield fast(torch.randn(3), *args, **kwargs)


@like_eager
def test_the_layout_and_dtype_of_an_input(wrap):
    fast = wrap(lambda x: x * 2 + x.is_contiguous())
    for change in revisiting(
        torch.clone, torch.t, torch.Tensor.double, lambda x: x[:1].expand(3, 3), lambda x: x[1:], torch.sum
    ):
        y = fast(change(torch.randn(3, 3)))
        yield y, y.stride()


@like_eager
def test_closures_of_one_function_keep_their_own_cells(wrap):
    def smoother(rate):
        total = torch.zeros(3)

        def add(x):
            nonlocal total
            total = total * rate + x
            return total * 2

        return wrap(add), lambda: total

    smoothers = smoother(0.5), smoother(-1.0)
    for _ in range(4):
        yield [(add(torch.randn(3)), total()) for add, total in smoothers]


@like_eager
def test_train_and_eval(wrap):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    fast = wrap(net)
    for training in revisiting(True, False):
        net.train(training)
        yield fast(torch.randn(8, 3) + 2), net.state_dict()


@like_eager
def test_grad_mode_and_frozen_parameters(wrap):
    layer = nn.Linear(3, 2)

    @wrap
    def normalised(x):
        with torch.no_grad():
            norm = layer.weight.norm()
        return layer(x) / norm, norm, torch.is_grad_enabled()

    modes = (torch.no_grad, True), (torch.enable_grad, True), (torch.enable_grad, False), (torch.inference_mode, True)
    for mode, trainable in revisiting(*modes):
        layer.zero_grad()
        layer.weight.requires_grad_(trainable)
        x = torch.randn(4, 3)
        with mode():
            y, norm, enabled = normalised(x)
        if y.requires_grad:
            y.square().sum().backward()
        yield y, enabled, y.requires_grad, y.is_inference(), norm.requires_grad, layer.weight.grad, layer.bias.grad


@like_eager
def test_weights_tied_and_untied(wrap):
    net = nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6, bias=False))
    fast, shared, own = wrap(net), net[0].weight, net[2].weight
    for net[2].weight in revisiting(shared, own):
        shared.grad = own.grad = None
        F.cross_entropy(fast(torch.randint(6, (5,))), torch.randint(6, (5,))).backward()
        yield shared.grad, own.grad


@like_eager
def test_an_objects_id(wrap):
    layers = [nn.Identity(), nn.Identity()]
    chosen = {id(layers[0])}
    fast = wrap(lambda layer, x: x * (id(layer) in chosen))
    for number in revisiting(0, 1):
        yield fast(layers[number], torch.randn(3))
