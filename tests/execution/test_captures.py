"""How a CUDA graph is captured. torch's own context managers run here, over stand-ins for its devices and streams."""

import contextlib
import dataclasses
import threading
import types

import pytest
import torch

import drypoint
from drypoint.capture.tensors import devices as recorded_devices
from drypoint.execution import cuda
from drypoint.execution.cuda import Cuda
from tests.helpers import assert_same

GPUS = [torch.device("cuda", number) for number in range(2)]


@dataclasses.dataclass(eq=False)
class Stream:
    device: torch.device


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs. `captured` has the stream of each capture, and `failing` names the method that raises."""
    state = types.SimpleNamespace(device=GPUS[0], captured=[], under_way=False, failing=None)
    state.streams = {device: Stream(device) for device in GPUS}

    class Graph:
        def capture_begin(self, *args, **options):
            if state.under_way or state.failing == "capture_begin":
                raise RuntimeError("the capture cannot begin")
            state.under_way = True
            state.captured.append(state.streams[state.device])

        def capture_end(self):
            state.under_way = False
            if state.failing == "capture_end":
                raise RuntimeError("the capture was invalidated")

        def replay(self):
            pass

    @contextlib.contextmanager
    def on_device(device):
        before, state.device = state.device, device
        try:
            yield
        finally:
            state.device = before

    def set_stream(stream):
        state.device, state.streams[stream.device] = stream.device, stream

    stand_ins = {
        "CUDAGraph": Graph,
        "Stream": lambda device=None: Stream(device or state.device),
        "device": on_device,
        "current_stream": lambda device=None: state.streams[device or state.device],
        "set_stream": set_stream,
        "synchronize": lambda: None,
        "_get_device_index": lambda *args: state.device.index,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    cuda._side_stream.cache_clear()
    yield state
    cuda._side_stream.cache_clear()


def test_each_gpu_captures_on_a_side_stream_of_its_own(machine):
    before = machine.streams.copy()
    for device in GPUS:
        Cuda(device).capture(lambda: None)
    assert [stream.device for stream in machine.captured] == GPUS
    assert not {*machine.captured} & {*before.values()}
    assert (machine.device, machine.streams) == (GPUS[0], before)


@pytest.mark.parametrize("failing", ["capture_begin", "capture_end"])
def test_a_failed_capture_leaves_the_streams_as_they_were(machine, failing):
    before, machine.failing = machine.streams.copy(), failing
    with pytest.raises(RuntimeError, match="the capture"):
        Cuda(GPUS[1]).capture(lambda: None)
    assert (machine.device, machine.streams) == (GPUS[0], before)
    machine.failing = None
    Cuda(GPUS[1]).capture(lambda: None)


def test_captures_take_turns(machine):
    second = threading.Thread(target=Cuda(GPUS[1]).capture, args=(lambda: None,))

    def start_the_second():
        second.start()
        second.join(0.2)

    Cuda(GPUS[0]).capture(start_the_second)
    second.join()
    assert [stream.device for stream in machine.captured] == GPUS


def test_calls_run_eagerly_inside_the_users_own_capture(monkeypatch):
    """There torch lets nobody read a generator's state, capture again or replay."""
    monkeypatch.setattr(recorded_devices, "ACCELERATORS", {"cpu"})
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    warm, cold = drypoint.compile(model), drypoint.compile(lambda x: model(x) * 1)
    results = [warm(x) for _ in range(2)]
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_initialized", lambda: True)
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        capturing.setattr(torch.cuda, "get_rng_state_all", lambda: pytest.fail("a generator's state was read"))
        assert_same([warm(x), cold(x)], [model(x)] * 2)
        assert_same(*(torch.autograd.grad(result.sum(), model.weight) for result in results))
    assert (drypoint.explain(warm).compiled_calls, drypoint.explain(cold).recordings) == (1, 0)
    warm(x)
    assert drypoint.explain(warm).compiled_calls == 2
