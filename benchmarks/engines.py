"""How each engine turns a workload into a callable. Imports are inside, so that they count as set-up."""

import sys
from functools import cache, partial

import numpy as np

from benchmarks.suite import PROMPT_TOKENS


def _drypoint(subject, inputs, **options):
    import drypoint

    if "model" in vars(subject):  # generation
        subject.model.forward = drypoint.compile(subject.model.forward, fullgraph=True, **options)
        return subject
    return drypoint.compile(subject, fullgraph=True, **options)


def _fused(step, inputs):
    for group in step.optimizer.param_groups:
        group["fused"] = True
    return step


def _torch_compile(subject, inputs):
    import torch

    return torch.compile(subject)


def export(model, inputs, symbolic):
    import drypoint

    batch, length = drypoint.Dim("batch", min=1), drypoint.Dim("length", min=1, max=512)
    shapes = tuple({0: batch, 1: length} if x.dim() == 2 else {0: batch} for x in inputs)
    return drypoint.export(model, inputs, dynamic_shapes=shapes if symbolic else None)


def _onnxruntime(path, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def _openvino(path, threads):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own inert stand-in
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _llama_cpp(path, threads):
    """Greedy generation, with the same arguments and `scores` as the workload's own callable."""
    import llama_cpp

    sizes = {"n_ctx": PROMPT_TOKENS, "n_threads": threads, "n_threads_batch": threads}
    load = cache(partial(llama_cpp.Llama, path, flash_attn=True, verbose=False, **sizes))

    def step(tokens):
        model = load()
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    def generate(prompt, continuation):
        load().reset()
        tokens = [int(step(prompt[0].tolist()).argmax())]
        while len(tokens) < continuation.shape[1]:
            tokens.append(int(step(tokens[-1:]).argmax()))
        return tokens

    def scores(prompt, continuation):
        if continuation.shape[1] == 1:
            model = load(logits_all=True)
            model.reset()
            model.eval(prompt[0].tolist())
            return model.scores[None, : prompt.shape[1]]
        load().reset()
        steps = [prompt[0].tolist(), *continuation[0, :-1, None].tolist()]
        return np.stack([step(tokens).copy() for tokens in steps])[None]

    generate.scores = scores
    return generate


def _archive(path, threads, pack=False):
    from drypoint import runtime

    return runtime.load(path, threads=threads, pack=pack)


def _generating_archive(path, threads):
    """As `_llama_cpp`, from a file that `drypoint export --task generate` wrote."""
    model = _archive(path, threads)

    def generate(prompt, continuation):
        tokens = list(model.generate(prompt[0], max_new_tokens=continuation.shape[1], temperature=0))
        if len(tokens) < continuation.shape[1]:
            raise RuntimeError(f"the answer ended after {len(tokens)} tokens, so its time cannot be compared")
        return tokens

    def scores(prompt, continuation):
        text = np.concatenate([prompt, continuation[:, :-1]], 1)
        first = 1 if continuation.shape[1] == 1 else prompt.shape[1]
        cache = [np.zeros(port.shape, np.float32) for port in model["decode"].inputs if port.name.startswith("cache")]
        rows = [model["prompt"](text[:, :first], cache)[0]]
        rows += [model["decode"](text[:, : end + 1], cache, []) for end in range(first, text.shape[1])]
        return np.stack(rows)[None]

    generate.scores = scores
    return generate


# Each takes the workload's callable and its inputs.
WITH_TORCH = {
    "eager": lambda subject, inputs: subject,
    "eager-fused": _fused,
    "torch.compile": _torch_compile,
    "drypoint": _drypoint,
    "drypoint-bf16": _drypoint,
    "drypoint-frozen": partial(_drypoint, freeze=True),
    "drypoint-avx2": partial(_drypoint, freeze=True),
    **{f"drypoint-{name}": partial(_drypoint, precision=name) for name in ("int16", "int8", "int4")},
    "export-static": lambda model, inputs: export(model, inputs, symbolic=False).module(),
    "export-symbolic": lambda model, inputs: export(model, inputs, symbolic=True).module(),
}
# Each takes a file and a number of threads.
FROM_FILE = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino-avx2": _openvino,
    "onnxruntime-int8": _onnxruntime,
    "onnxruntime-int8-float-head": _onnxruntime,
    "openvino-int8": _openvino,
    "llama.cpp-q8_0": _llama_cpp,
    "llama.cpp-q4_0": _llama_cpp,
    "archive": _archive,
    "archive-int8": _generating_archive,
    "archive-int4": _generating_archive,
    "archive-packed": partial(_archive, pack=True),
}
