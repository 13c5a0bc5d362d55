"""Static addresses, and the planning of CUDA graphs. Without a GPU, a stand-in replays launches on the CPU."""

import _thread
import gc
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import drypoint
from drypoint.capture.tensors import devices
from drypoint.execution.cuda import Cuda
from drypoint.execution.cuda_replay import Addresses
from tests.capture.autograd.programs import batch, follows_eager, network, plain_step, state
from tests.helpers import assert_same, run_python


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_a_marked_tensor_that_moves(whose, guard):
    import torch._dynamo

    total = torch.zeros(4)
    (drypoint if whose == "ours" else torch._dynamo).mark_static_address(total, guard=guard)
    fast = drypoint.compile(lambda x: total.add_(x) * 2, fullgraph=True)
    for _ in range(2):
        total.data = (old := total.data).clone()
        expected = old.clone()
        for _ in range(3):
            assert_same(fast(torch.ones(4)), expected.add_(1) * 2)
        assert_same([total, old], [expected, expected - 3])
    report = drypoint.explain(fast)
    assert (report.recordings, report.compiled_calls) == ((2, 4) if guard else (1, 5))
    assert ("total is at its static address" in str(report)) == guard


def test_only_a_tensor_can_be_marked():
    with pytest.raises(TypeError, match="takes a tensor, not a Linear"):
        drypoint.mark_static_address(nn.Linear(2, 2))


def test_a_gradient_that_is_copied_gets_a_hint():
    fast = drypoint.compile(network())
    for _ in range(2):
        fast(batch()[0]).square().sum().backward()
    assert "copies" not in str(drypoint.explain(fast))
    fast(batch()[0]).sum().backward()
    assert "copies a 2-dimensional gradient in its backward pass" in str(drypoint.explain(fast))


def released_by_deletion(device):
    def step(model, optimizer, x, y):
        return plain_step(model, optimizer)(x, y).detach()

    fast, model = drypoint.compile(step, fullgraph=True), network().to(device)
    optimizer = optim.Adam(model.parameters())
    for _ in range(6):
        fast(model, optimizer, *(x.to(device) for x in batch()))
    assert drypoint.explain(fast).compiled_calls == 4
    kept = [x for entry in optimizer.state.values() for x in entry.values()]
    kept += [*model.parameters(), *(x.grad for x in model.parameters())]
    references = [*map(weakref.ref, [model, optimizer, *kept, *(x.untyped_storage() for x in kept)])]
    del model, optimizer, kept
    gc.collect()
    return not any(reference() is not None for reference in references)


def test_deleting_the_model_and_the_optimizer_releases_them():
    assert released_by_deletion("cpu")


def test_memory_does_not_grow():
    growth = run_python(
        """
        import resource, torch, drypoint
        from tests.capture.autograd.programs import batch, network, plain_step

        model = network(torch.nn.Dropout(0.1))
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        whole, part = drypoint.compile(plain_step(model, optimizer)), drypoint.compile(model)

        def resident_after(steps):
            for _ in range(steps):
                x, y = batch(64)
                whole(x, y)
                scheduler.step()
                part(x).sum().backward()
                part(x)
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        before = resident_after(200)
        print(resident_after(2000) - before)
        assert drypoint.explain(whole).compiled_calls > 2190 and drypoint.explain(part).compiled_calls > 4390
        """,
        OMP_NUM_THREADS="1",
    )
    assert int(growth) < 200_000  # 100 bytes a step


def test_inputs_are_bound_until_they_keep_moving():
    addresses, static = Addresses(), {0}
    assert addresses.bind({0: 10, 1: 20, 2: 30}, static) is None
    assert addresses.bind({0: 10, 1: 20, 2: 31}, static) is None
    assert addresses.bind({0: 10, 1: 20, 2: 32}, static) == ((0, 10), (1, 20))
    assert addresses.bind({0: 11, 1: 21, 2: 33}, static) is None
    assert addresses.bind({0: 11, 1: 21, 2: 34}, static) == ((0, 11), (1, 21))
    assert addresses.bind({0: 12, 1: 22, 2: 35}, static) is None
    assert addresses.bind({0: 12, 1: 23, 2: 36}, static) == ((0, 12),)
    assert addresses.copied == {1, 2}


class Launches(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory with the same numbers, and capturing does nothing."""

    def __init__(self, work):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0
        with torch.random.fork_rng(), self:
            work()
        for tensor, contents in reversed(self.overwritten):
            tensor.copy_(contents)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host reads a value during a capture"
        if op._schema.is_mutable:
            self.overwritten.append((args[0].detach(), args[0].clone()))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    def __call__(self):
        self.replays += 1
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if old is not None:
                    old.copy_(new)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """On the CPU, tensors with no axes stand for those of the host."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "cpu":
        # The stand-in draws from the CPU's generator, which a call would borrow if an earlier test had left a thread.
        monkeypatch.setattr(_thread, "_count", int)
        monkeypatch.setattr(devices, "ACCELERATORS", {"cpu"})
        monkeypatch.setattr(Cuda, "holds", lambda self, tensor: tensor.dim() > 0 and tensor.is_floating_point())
        monkeypatch.setattr(Cuda, "capture", lambda self, work: Launches(work))
    return request.param


@pytest.fixture
def launches(device, monkeypatch):
    """How often each capture has been replayed."""
    counts, capture = [], Cuda.capture

    def counted(self, work):
        replay, number = capture(self, work), len(counts)
        counts.append(0)
        return lambda: counts.__setitem__(number, counts[number] + 1) or replay()

    monkeypatch.setattr(Cuda, "capture", counted)
    monkeypatch.setenv("DRYPOINT_CUDA_GRAPHS", "1")
    return counts


def training_on(device, steps=10, whole=True, between=lambda number, model: None):
    def program(compile):
        model, seen = network(nn.Dropout(0.2)).to(device), []
        optimizer = optim.Adam(model.parameters(), 0.05)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps + 1)
        step = compile(plain_step(model, optimizer)) if whole else plain_step(compile(model), optimizer)
        for number in range(steps):
            x, y = (part.to(device) for part in batch())
            seen.append((x, y, step(x, y)))  # so that no address comes twice, and old results are compared again
            scheduler.step()
            torch.manual_seed(number)  # the stand-in has no generator of its own to move on
            yield seen, state(model, optimizer)
            between(number, model)

    return program


@pytest.mark.parametrize("whole", [True, False])
def test_the_graph_runs_on_torchs_kernels(device, whole, monkeypatch):
    monkeypatch.delenv("DRYPOINT_CUDA_GRAPHS", raising=False)
    monkeypatch.setattr(Cuda, "capture", lambda self, work: pytest.fail("CUDA graphs are on by default"))
    (report,) = follows_eager(training_on(device, 6, whole), 1 + whole, 5 - whole, torch_ops=None)
    assert "aten.addmm.default" in report.torch_ops


def test_one_capture_serves_changing_inputs_and_rates(device, launches):
    (report,) = follows_eager(training_on(device), 2, 8, torch_ops=None, tolerance=1e-8)
    assert launches == [6]
    assert "copies x at each call" in str(report) and "weight at each call" not in str(report)


def test_a_parameter_that_moves_is_bound_again(device, launches):
    def move(number, model):
        if number == 6:
            model[0].weight.data = model[0].weight.data * 2

    follows_eager(training_on(device, between=move), 2, 8, torch_ops=None, tolerance=1e-8)
    assert launches == [3, 2]


def test_gradients_that_move_get_a_hint_and_marked_ones_none(device, launches):
    def program(compile):
        model, old = network().to(device), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        step, fixed = compile(optimizer.step), torch.zeros_like(model[0].weight)
        drypoint.mark_static_address(fixed)
        for _ in range(6):
            model[0].weight.grad = fixed.normal_()
            old.append(torch.randn_like(model[0].bias))
            model[0].bias.grad = old[-1]
            step()
            yield state(model)

    (report,) = follows_eager(program, 1, 5, torch_ops=None)
    assert launches == [3]
    assert "[1].grad at each call" in str(report) and "[0].grad at each call" not in str(report)


def test_a_capture_keeps_nothing_alive(device, monkeypatch):
    monkeypatch.setenv("DRYPOINT_CUDA_GRAPHS", "1")
    if device == "cpu":  # the stand-in would hold the memory that it replays on
        monkeypatch.setattr(Cuda, "capture", lambda self, work: work() or (lambda: None))
    assert released_by_deletion(device)


def test_a_branch_on_the_devices_data_is_not_captured(device, launches):
    def program(compile):
        total = torch.zeros(3, device=device)
        step = compile(lambda x: total.add_(x).sum() if x.sum() > 0 else total.neg_().sum())
        for sign in (1, 1, 1, 1, 1, -1, 1, -1):
            yield step(torch.full_like(total, sign)), total

    (report,) = follows_eager(program, 2, 6, torch_ops=None)
    assert not launches and "runs without a CUDA graph" in str(report)


@pytest.mark.parametrize("replayed", [False, True])
def test_tensors_stay_on_their_devices(replayed, monkeypatch):
    """The meta device has no values, but like CUDA it refuses to mix its tensors with the host's."""
    monkeypatch.setattr(devices, "ACCELERATORS", {"meta"})
    monkeypatch.setattr(
        torch.Tensor, "data_ptr", lambda x: x.untyped_storage()._cdata << 12 if x.is_meta else address(x)
    )
    monkeypatch.setattr(Cuda, "capture", lambda self, work: captures.append(Launches(work)) or captures[-1])
    monkeypatch.setenv("DRYPOINT_CUDA_GRAPHS", str(int(replayed)))
    address, captures, model = torch._C.TensorBase.data_ptr, [], network(nn.BatchNorm1d(7), nn.Dropout(0.2)).to("meta")
    optimizer = optim.Adam(model.parameters())
    plain, (x, y) = plain_step(model, optimizer), (part.to("meta") for part in batch())
    step = drypoint.compile(lambda x, y: plain(x * torch.tensor([1, 2, 3, 4, 5]).to(x), y), fullgraph=True)
    for _ in range(5):
        loss = step(x, y)
        optimizer.param_groups[0]["lr"] *= 0.9
    assert drypoint.explain(step).compiled_calls == 3 and [each.replays for each in captures] == [2] * replayed
    assert loss.is_meta and all(parameter.grad.is_meta for parameter in model.parameters())
    assert [kept["step"].item() for kept in optimizer.state.values()] == [5] * 5
