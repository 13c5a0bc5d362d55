"""Which engines run which workloads, and how close to eager each must come."""

import math

HUB = ["minilm_1x32", "minilm_8x128", "bert_1x128", "distilgpt2_1x128", "resnet50", "vit"]
TRANSFORMERS = [name for name in HUB if name != "resnet50"]
INFERENCE = ["policy_mlp", "lstm_loop", *HUB]
ARCHITECTURES = ["mobilenet_v2", "bilstm_300", "convnext_tiny", "swin_tiny", "wav2vec2_3s", "unet_256"]
SMALL_TRAINING = ["train_mlp", "train_gpt", "train_cnn"]
TRAINING = [*SMALL_TRAINING, "train_mobilenet"]
RANDOM_WEIGHTS = [*ARCHITECTURES, "train_mobilenet"]  # those of `benchmarks.architectures`
GENERATION = ["smollm2", "smollm2_bf16"]
DECODING, PROMPT = LANGUAGE = ["smollm2_360m_decode", "smollm2_360m_prompt"]  # against llama.cpp
WORKLOADS = [*INFERENCE, *ARCHITECTURES, *TRAINING, *GENERATION, *LANGUAGE]
JUDGED_BY_KL = ["distilgpt2_1x128", *LANGUAGE]

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 64  # generated in one call
PROMPT_TOKENS = 512
STEPS = 20  # whose losses are compared with eager's
SAMPLES = {**dict.fromkeys(HUB, 8), DECODING: 4, PROMPT: 1}  # inputs over which an integer engine's error is taken

INTEGER_ENGINES = {
    "onnxruntime-int8": HUB,
    "onnxruntime-int8-float-head": ["distilgpt2_1x128"],  # slower, and far more accurate
    "openvino-int8": HUB,
    "llama.cpp-q8_0": LANGUAGE,
    "llama.cpp-q4_0": LANGUAGE,
    "drypoint-int16": HUB,
    "drypoint-int8": HUB + LANGUAGE,
    "drypoint-int4": LANGUAGE,
    "archive-int8": LANGUAGE,
    "archive-int4": LANGUAGE,
}
ENGINES = {
    "eager": INFERENCE + ARCHITECTURES + TRAINING + GENERATION,
    "eager-fused": TRAINING,
    "torch.compile": INFERENCE + ARCHITECTURES + TRAINING,
    "onnxruntime": INFERENCE + ARCHITECTURES,
    "openvino": INFERENCE + ARCHITECTURES,
    "drypoint": INFERENCE + ARCHITECTURES + TRAINING + GENERATION,
    "drypoint-frozen": INFERENCE + ARCHITECTURES + GENERATION + LANGUAGE,
    "drypoint-bf16": ["bert_1x128"],
    "openvino-avx2": INFERENCE,
    "drypoint-avx2": INFERENCE,
    "export-static": HUB,
    "export-symbolic": HUB,
    "archive": HUB,
    "archive-packed": HUB,
    **INTEGER_ENGINES,
}
# What a run takes where the command line names nothing, without `--precision` and with it.
FLOAT_RUN = {
    "workloads": INFERENCE + ARCHITECTURES + TRAINING + GENERATION,
    "engines": [engine for engine in ENGINES if engine not in INTEGER_ENGINES],
    "rounds": 15,
}
PRECISION_RUN = {
    "workloads": HUB + LANGUAGE,
    "engines": ["onnxruntime", "openvino", "drypoint-frozen", *INTEGER_ENGINES],
    "rounds": 7,
}
FAST_ENGINES = ["eager", "eager-fused", "drypoint", "drypoint-frozen"]
ENVIRONMENTS = {"drypoint-avx2": {"DRYPOINT_CPU": "avx2"}, "openvino-avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}
# Engines that run a file, in a process without torch.
FILES = {
    **dict.fromkeys(("onnxruntime", "openvino", "openvino-avx2"), "model.onnx"),
    **dict.fromkeys(("archive", "archive-packed"), "model.dry"),
    "onnxruntime-int8": "int8.onnx",
    "onnxruntime-int8-float-head": "int8-float-head.onnx",
    "openvino-int8": "int8.xml",
    "llama.cpp-q8_0": "q8_0.gguf",
    "llama.cpp-q4_0": "q4_0.gguf",
    "archive-int8": "int8.dry",
    "archive-int4": "int4.dry",
}
# Engines that are also timed from the start of a process, to the first result or the first token.
START_UP = {
    "minilm_1x32": ["archive", "onnxruntime"],
    DECODING: ["archive-int8", "archive-int4", "llama.cpp-q8_0", "llama.cpp-q4_0"],
}


def judged_on_samples(workload, engine):
    return engine in INTEGER_ENGINES or workload in LANGUAGE


def tolerance(workload, engine):
    if engine in INTEGER_ENGINES:
        return math.inf  # the error is a figure to report, and only NaN fails
    if workload.endswith("bf16") or engine.endswith("bf16"):
        return 5e-2
    if workload == "train_mobilenet":
        return 5e-2  # eager's own gradient is about 1% from that in float64, so the losses drift apart
    return 1e-3 if workload in TRAINING else 1e-4
