"""One engine on one workload, in a process of its own. Answers the lines that `run` writes to it with JSON."""

import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np


def _load(workload, threads):
    import torch

    from benchmarks.workloads import INFERENCE

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    return INFERENCE[workload]()


def _drypoint(model, freeze):
    import drypoint

    return drypoint.compile(model, fullgraph=True, freeze=freeze)


def _torch_compile(model):
    import torch

    return torch.compile(model)


def _onnxruntime(folder, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def _openvino(folder, threads):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own inert stand-in
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(folder / "model.onnx", "CPU", config).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


TORCH_ENGINES = {
    "eager": lambda model: model,
    "drypoint": partial(_drypoint, freeze=False),
    "drypoint-frozen": partial(_drypoint, freeze=True),
    "torch.compile": _torch_compile,
}
ONNX_ENGINES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def _prepare(workload, folder, threads, onnx):
    """Write the inputs, eager's answer and, if a peer needs it, the ONNX file."""
    import torch

    model, inputs = _load(workload, threads)
    np.savez(folder / "inputs.npz", *(x.numpy() for x in inputs))
    np.save(folder / "expected.npy", model(*inputs).numpy())
    start = time.perf_counter()
    if onnx:
        torch.onnx.export(model, inputs, folder / "model.onnx", verbose=False)
    return {"setup": time.perf_counter() - start}


def _start(engine, workload, folder, threads):
    """The callable, its inputs, and the seconds to its third result."""
    if engine in TORCH_ENGINES:
        model, inputs = _load(workload, threads)
        build = partial(TORCH_ENGINES[engine], model)
    else:
        inputs = list(np.load(folder / "inputs.npz").values())
        build = partial(ONNX_ENGINES[engine], folder, threads)
    start = time.perf_counter()
    call = build()
    for _ in range(3):
        call(*inputs)
    return call, inputs, time.perf_counter() - start


def _time(call, inputs, seconds):
    call(*inputs)  # the other engines have had the caches since the last round
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call(*inputs)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _finish(engine, call, inputs, folder):
    # Not ru_maxrss: that starts from the peak of the parent process.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    expected = np.load(folder / "expected.npy")
    error = np.abs(np.asarray(call(*inputs)) - expected).max() / np.abs(expected).max()
    if engine.startswith("drypoint"):
        import drypoint

        report = drypoint.explain(call)
        if report.torch_ops or not report.compiled_calls:
            raise RuntimeError(f"not wholly native:\n{report}")
    return {"peak": peak, "error": float(error)}


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print; only answers may reach the pipe

    def answer(value):
        print(json.dumps(value), file=answers)

    engine, workload, folder, threads = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    if engine.startswith("prepare"):
        answer(_prepare(workload, folder, threads, onnx=engine == "prepare-onnx"))
        return
    call, inputs, setup = _start(engine, workload, folder, threads)
    answer({"setup": setup})
    for line in sys.stdin:
        answer(_finish(engine, call, inputs, folder) if line == "finish\n" else _time(call, inputs, float(line)))


if __name__ == "__main__":
    main()
