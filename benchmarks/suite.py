"""Which engines run which workloads, and how close to eager each must come."""

HUB = ["minilm_1x32", "minilm_8x128", "bert_1x128", "distilgpt2_1x128", "resnet50", "vit"]
INFERENCE = ["policy_mlp", "lstm_loop", *HUB]
TRAINING = ["train_mlp", "train_gpt", "train_cnn"]
GENERATION = ["smollm2", "smollm2_bf16"]
WORKLOADS = [*INFERENCE, *TRAINING, *GENERATION]

TOKENS = 64  # generated in one call
STEPS = 20  # whose losses are compared with eager's

ENGINES = {
    "eager": WORKLOADS,
    "eager-fused": TRAINING,
    "torch.compile": INFERENCE + TRAINING,
    "onnxruntime": INFERENCE,
    "openvino": INFERENCE,
    "drypoint": WORKLOADS,
    "drypoint-frozen": INFERENCE + GENERATION,
    "drypoint-bf16": ["bert_1x128"],
    "openvino-avx2": INFERENCE,
    "drypoint-avx2": INFERENCE,
    "export-static": HUB,
    "export-symbolic": HUB,
    "archive": HUB,
    "archive-packed": HUB,
}
FAST_ENGINES = ["eager", "eager-fused", "drypoint", "drypoint-frozen"]
ENVIRONMENTS = {"drypoint-avx2": {"DRYPOINT_CPU": "avx2"}, "openvino-avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}
# Engines that run a file, in a process without torch.
FILES = {
    **dict.fromkeys(("onnxruntime", "openvino", "openvino-avx2"), "model.onnx"),
    **dict.fromkeys(("archive", "archive-packed"), "model.dry"),
}


def tolerance(workload, engine):
    if workload.endswith("bf16") or engine.endswith("bf16"):
        return 5e-2
    return 1e-3 if workload in TRAINING else 1e-4
