"""The files that the peers run, made from a workload's own weights and kept between runs."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks import suite


def path(workload, name):
    """Where a file is kept. It has a folder to itself, since its weights may lie beside it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "drypoint-benchmarks")
    return cache / ("smollm2_360m" if workload in suite.LANGUAGE else workload) / name / name


def make(workload, name, subject, inputs):
    """The path of a file, which is written now unless an earlier run wrote it."""
    target = path(workload, name)
    if not target.exists():
        target.parent.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent.parent) as scratch:
            folder = Path(scratch, name)
            folder.mkdir()
            WRITERS[name](str(folder / name), workload, subject, inputs)
            folder.rename(target.parent)
    return str(target)


def _calibration(subject, names):
    from benchmarks.workloads import samples_of

    return [{name: x.numpy() for name, x in zip(names, sample)} for sample in samples_of(subject, 16, calibration=True)]


def _onnx(target, workload, model, inputs):
    import torch

    torch.onnx.export(model, inputs, target, verbose=False)


def _onnxruntime_int8(target, workload, model, inputs, float_head=False):
    import onnx
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        prepared = os.path.join(folder, "prepared.onnx")
        quantization.quant_pre_process(onnx.load(make(workload, "model.onnx", model, inputs)), prepared)
        graph = onnx.load(prepared)
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if float_head:
        options["nodes_to_exclude"] = [node.name for node in graph.graph.node if node.op_type == "MatMul"][-1:]
    if workload in suite.TRANSFORMERS:
        quantization.quantize_dynamic(graph, target, op_types_to_quantize=["MatMul"], **options)
    else:
        feeds = iter(_calibration(model, [spec.name for spec in graph.graph.input]))
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(graph, target, reader, activation_type=quantization.QuantType.QUInt8, **options)


def _openvino_int8(target, workload, model, inputs):
    sys.modules["openvino_telemetry"] = None  # both then use their own inert stand-ins
    import nncf
    import openvino

    graph = openvino.Core().read_model(make(workload, "model.onnx", model, inputs))
    feeds = _calibration(model, [spec.any_name for spec in graph.inputs])
    kind = nncf.ModelType.TRANSFORMER if workload in suite.TRANSFORMERS else None
    tuning = nncf.AdvancedQuantizationParameters()
    if workload == "vit":  # SmoothQuant fits its calibration, and is five times as far off on other photographs
        tuning.smooth_quant_alphas.matmul = -1
    quantised = nncf.quantize(
        graph, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds), advanced_parameters=tuning
    )
    openvino.save_model(quantised, target, compress_to_fp16=False)


def _write_llama(target, model):
    """A Llama in float32 as a GGUF file. It has no vocabulary, since it is given token ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _gguf(kind, target, workload, generate, inputs):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.NamedTemporaryFile(suffix=".gguf") as source:
        _write_llama(source.name, generate.model)
        if llama_cpp.llama_model_quantize(source.name.encode(), target.encode(), options):
            raise RuntimeError(f"llama.cpp could not quantise {workload} to {kind}")


# Each takes the path to write, and the workload's name, callable and inputs.
WRITERS = {
    "model.onnx": _onnx,
    "int8.onnx": _onnxruntime_int8,
    "int8-float-head.onnx": partial(_onnxruntime_int8, float_head=True),
    "int8.xml": _openvino_int8,
    "q8_0.gguf": partial(_gguf, "Q8_0"),
    "q4_0.gguf": partial(_gguf, "Q4_0"),
}
