"""Steps that Python runs for native code are prepared once, and stay right when sizes and addresses change."""

import pytest
import torch

import drypoint
from drypoint.execution import host_steps
from drypoint.runtime.native.executable import Executable

KEPT = []


@torch.library.custom_op("host_steps::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


@pytest.fixture
def preparations(monkeypatch):
    made, prepare = [], host_steps.PreparedCall
    monkeypatch.setattr(host_steps, "PreparedCall", lambda *args: made.append(args) or prepare(*args))
    return made


def test_a_step_is_prepared_once_for_each_size(preparations):
    def function(x):
        return torch.special.airy_ai(torch.special.airy_ai(x).sin()) * 2

    fast, inputs = drypoint.compile(function, fullgraph=True), [torch.rand(rows, 3) for rows in (2, 5, 7) * 8]
    for x in inputs[:12]:
        fast(x)
    count = len(preparations)
    results = [*map(fast, inputs)]
    assert len(preparations) == count > 0
    torch.testing.assert_close(results, [*map(function, inputs)])


def test_what_a_custom_operator_keeps_outlasts_later_calls(preparations):
    def function(x):
        return keep(keep(keep(x).sin())).cos()

    fast, inputs, seen = drypoint.compile(function, fullgraph=True), torch.rand(4, 6), []
    for each in (fast, function):
        KEPT.clear()
        seen.append([*[each(x.clone()) for x in inputs], *KEPT])
    assert preparations
    torch.testing.assert_close(*seen)


def test_a_custom_operator_runs_once_in_a_call_that_changes_its_path(preparations):
    fast = drypoint.compile(lambda x: y * 2 if (y := keep(x)).sum() > 0 else y * 3, fullgraph=True)
    KEPT.clear()
    numbers = [1.0, 1.0, 1.0, -5.0, -5.0, -5.0, 1.0, -5.0]
    assert [fast(torch.tensor([n])).item() for n in numbers] == [4.0 if n > 0 else -12.0 for n in numbers]
    assert preparations and len(KEPT) == len(numbers)


def test_a_large_result_becomes_an_output_without_a_copy(monkeypatch):
    def function(x):
        y = torch.special.airy_ai(x.sin())
        return y, y.clone(), y.sum()

    fast, given, run = drypoint.compile(function, fullgraph=True), [], host_steps.PreparedCall.run
    monkeypatch.setattr(host_steps.PreparedCall, "run", lambda *args: given.append(run(*args)) or given[-1])
    for rows in (64, 64, 70, 80, 80):
        found = fast(x := torch.rand(rows, 32).T)
        torch.testing.assert_close(found, function(x), check_stride=True)
    assert found[0] is given[-1][0] and found[0].data_ptr() != found[1].data_ptr()


LONE = {
    "two calls and a view": lambda x: torch.special.airy_ai(torch.special.airy_ai(x)[1:].T),
    "a check": lambda x: torch.linalg.inv(x[:, None].expand(-1, 2, -1).transpose(0, 1)[:, :70]),
    "random numbers": lambda x: torch.randperm(300),
    "a custom operator": lambda x: keep(x),
}


@pytest.mark.parametrize("function", LONE.values(), ids=LONE)
def test_a_graph_that_leaves_all_to_the_host_enters_no_native_code(function, monkeypatch):
    fast, inputs = drypoint.compile(function, fullgraph=True), [torch.rand(rows, 70) for rows in (71, 72, 73, 74)]
    for x in (*inputs, inputs[0]):
        fast(x)
    monkeypatch.setattr(Executable, "run", None)
    monkeypatch.setattr("drypoint.jit.variant.is_alone", lambda: True)  # the test runner may have threads
    calls = drypoint.explain(fast).compiled_calls
    for x in inputs[1:]:
        found = [(torch.manual_seed(1) and f(x), torch.rand(1)) for f in (fast, function)]
        torch.testing.assert_close(*found, check_stride=True)
    assert drypoint.explain(fast).compiled_calls == calls + 3


def test_such_a_graph_raises_as_eager_does_and_has_gradients():
    fast, x = drypoint.compile(torch.linalg.inv, fullgraph=True), (torch.rand(70, 70) + 9 * torch.eye(70))
    for _ in range(3):
        found = [torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (fast, torch.linalg.inv)]
        torch.testing.assert_close(*found)
    assert drypoint.explain(fast).compiled_calls == 2
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(70, 70, requires_grad=True))


@pytest.mark.parametrize("after", [lambda y: y, torch.special.airy_ai], ids=["alone", "with another call"])
def test_a_call_whose_sizes_depend_on_data(after):
    def function(x):
        return after(torch.unique_consecutive(x, dim=0))

    fast = drypoint.compile(function, fullgraph=True)
    for count in (3, 4, 5, 6, 3):
        x = torch.arange(12.0).clamp(max=count)[:, None].repeat(1, 2)
        torch.testing.assert_close(fast(x), function(x))
    report = drypoint.explain(fast)
    assert report.compiled_calls >= 3 and any("unique" in name for name in report.torch_ops)
