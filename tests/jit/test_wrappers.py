"""What `compile` returns can stand wherever the original stood."""

import copy
import inspect
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import drypoint
from tests.helpers import assert_compiles, assert_native, assert_same, run_python


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.gain = nn.Linear(3, 4), nn.BatchNorm1d(4), 2

    def forward(self, x, *, shift=0):
        return self.norm(self.layer(x)) * self.gain + shift

    def describe(self):
        return f"gain {self.gain}"


class Decorated(Net):
    @drypoint.compile
    def forward(self, x):
        return super().forward(x)


@drypoint.compile(fullgraph=True)
def doubled(x: torch.Tensor, gain=2):
    """Twice `x`."""
    return x * gain


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(5, 3)


def agrees(fast, eager, *args, **kwargs):
    for _ in range(3):
        assert_same(fast(*args, **kwargs), eager(*args, **kwargs))


def test_a_function_keeps_its_name_and_signature(x):
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice `x`.")
    assert list(inspect.signature(doubled).parameters) == ["x", "gain"]
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    agrees(doubled, lambda x: x * 2, x)
    assert_native(doubled)


@pytest.mark.parametrize(
    "function", [torch.sin, torch.Tensor.exp, torch.nn.functional.gelu, torch.ops.aten.neg.default]
)
def test_torchs_own_functions_compile(function, x):
    assert_compiles(function, x)


def test_a_module_shares_its_attributes_and_state(x):
    net = Net()
    fast = drypoint.compile(net)
    assert isinstance(fast, nn.Module) and fast.layer is net.layer and fast.describe() == "gain 2"
    assert list(fast.state_dict()) == list(net.state_dict())
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(net).state_dict())
    assert fast.eval() is fast and not net.training
    agrees(fast, net, x, shift=1)
    fast.gain = 3
    fast.load_state_dict(other := Net().state_dict())
    assert net.gain == 3 and torch.equal(net.layer.weight, other["layer.weight"])
    agrees(fast, net, x)
    agrees(fast.double(), net, x.double())
    assert_native(fast)


def test_a_container_can_still_be_indexed():
    net = nn.Sequential(nn.ReLU(), nn.Tanh())
    fast = drypoint.compile(net)
    assert len(fast) == 2 and fast[1] is net[1] and list(fast) == list(net)


def saved_and_loaded(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item)), saved_and_loaded])
def test_a_copy_has_weights_of_its_own_and_is_compiled(duplicate, x):
    net = Net().eval()
    fast = assert_compiles(net, x)
    twin, expected = duplicate(fast), net(x)
    net.layer.weight.zero_()
    agrees(twin, lambda x: expected, x)
    assert_native(twin)


def test_forward_can_be_replaced_by_its_compiled_self(x):
    net = Net().eval()
    original = copy.deepcopy(net)
    net.forward = drypoint.compile(net.forward)
    assert list(inspect.signature(net.forward).parameters) == ["x", "shift"]
    agrees(net, original, x, shift=1)
    assert_native(net.forward)
    twin = copy.deepcopy(net)
    net.gain = 0
    agrees(twin, original, x)


def test_a_decorated_method_serves_every_instance(x):
    nets = Decorated().eval(), Decorated().eval()
    for net in nets * 2:
        agrees(net, lambda x, net=net: Net.forward(net, x), x)
    assert_native(nets[0].forward)


def test_nested_compiled_calls_become_one(x):
    net = Net().eval()
    inner = drypoint.compile(net)
    outer = assert_compiles(lambda x: doubled(inner(x)).tanh(), x)
    calls, net.gain = drypoint.explain(inner).compiled_calls, 5
    agrees(outer, lambda x: (net(x) * 2).tanh(), x)
    assert_native(outer)
    assert drypoint.explain(inner).compiled_calls == calls
    assert_compiles(drypoint.compile(net), x)


def test_recursion_through_the_compiled_name(x):
    @drypoint.compile(fullgraph=True)
    def power(x, n):
        return x * power(x, n - 1) if n else 1

    agrees(power, torch.pow, x, 4)
    assert_native(power)


def test_no_user_python_runs_in_a_steady_call(x):
    code = """
        import sys, torch, drypoint
        net, ran = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).requires_grad_(False), []
        fast, x = drypoint.compile(net), torch.ones(3)
        fast(x), fast(x)
        sys.setprofile(lambda frame, event, _: ran.append(frame.f_code.co_name))
        fast(x), ran.append("eager"), net(x)
        sys.setprofile(None)
        print(ran.index("eager") < ran.index("forward"), [m for m in ("torch._dynamo", "sympy") if m in sys.modules])
    """
    assert run_python(code) == "True []\n"


def test_results_are_never_overwritten(x):
    net = Net().eval()
    fast, batches = assert_compiles(net, x), [torch.randn(5, 3) for _ in range(4)]
    assert_same([fast(batch) for batch in batches], [net(batch) for batch in batches])


def test_frozen_weights_give_the_same_results(x):
    net = Net()
    net(x)
    fast = assert_compiles(net.eval(), x, options={"freeze": True})
    agrees(fast, net, torch.randn(40, 3))


def test_a_profile_shows_one_span_and_no_operator(x):
    fast = assert_compiles(Net().eval(), x)
    calls = drypoint.explain(fast).compiled_calls
    with torch.profiler.profile() as profile:
        fast(x)
    names = [event.name for event in profile.events() if not event.name.startswith("aten::empty")]
    assert names == ["drypoint::Net"] and drypoint.explain(fast).compiled_calls == calls + 1


def test_modes_and_transforms_of_torch_see_every_operator(x):
    from torch.utils.flop_counter import FlopCounterMode

    net = nn.Linear(3, 4)
    fast = assert_compiles(net, x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 5 * 3 * 4
    agrees(torch.vmap(fast), torch.vmap(net), torch.randn(2, 5, 3))
    assert_same(torch.func.jvp(fast, (x,), (x,)), torch.func.jvp(net, (x,), (x,)))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        agrees(*(lambda x, f=f: torch.autograd.forward_ad.unpack_dual(f(x)) for f in (fast, net)), dual)


def test_the_environment_turns_compilation_off(monkeypatch, x):
    monkeypatch.setenv("DRYPOINT_DISABLE", "1")
    net = Net()
    assert drypoint.compile(net) is net and drypoint.compile(fullgraph=True)(torch.sin) is torch.sin


@pytest.mark.parametrize(
    "elsewhere",
    [
        "sys.platform = 'sunos5'",
        "from drypoint.pytrace import bytecode; bytecode.SUPPORTED = False",
    ],
)
def test_an_unknown_platform_or_python_warns_once_and_runs_eagerly(elsewhere):
    code = f"""
        import sys, warnings, torch, drypoint, llvmlite.binding
        {elsewhere}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [drypoint.compile(f)(torch.ones(())).item() for f in (torch.neg, torch.abs) * 2]
        print(results, [str(warning.message) for warning in caught])
    """
    printed = run_python(code)
    assert printed.startswith("[-1.0, 1.0, -1.0, 1.0]") and printed.count("eagerly") == 1


def test_options_for_torch_compile_get_one_notice(x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_compiles(torch.sin, x, options={"mode": "max-autotune", "backend": "inductor", "options": {}})
    assert len(caught) == 1 and "no effect" in str(caught[0].message)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: drypoint.compile(3), "not an? int"),
        (lambda: drypoint.compile(torch.sin, fullgraph="yes"), "fullgraph must be"),
        (lambda: drypoint.explain(torch.sin), "what drypoint.compile returns"),
    ],
)
def test_misuse_is_named(call, complaint):
    with pytest.raises(TypeError, match=complaint):
        call()


def test_an_unknown_cpu_is_named(monkeypatch, x):
    monkeypatch.setenv("DRYPOINT_CPU", "z80")
    with pytest.raises(ValueError, match="z80 is not a known CPU"):
        assert_compiles(torch.sin, x)


def test_a_torch_without_a_name_that_we_need_warns_once_and_runs_eagerly():
    code = """
        import warnings, torch, drypoint
        del torch._C._AutoDispatchBelowAutograd
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print([drypoint.compile(torch.neg)(torch.ones(())).item() for _ in range(2)])
        print([str(warning.message) for warning in caught])
    """
    results, messages = run_python(code).splitlines()
    assert results == "[-1.0, -1.0]" and messages.count("_AutoDispatchBelowAutograd") == 1
