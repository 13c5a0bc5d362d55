"""Hugging Face architectures, shrunk and with random weights. Nothing is downloaded."""

import torch
import transformers

_VOCABULARY = 100
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_TOKENS = {"vocab_size": _VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_ENCODER = _LAYERS | _TOKENS
_DECODER = _ENCODER | {"use_cache": False}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 8}
_BOTH = _TOKENS | {"d_model": 32, "use_cache": False, "decoder_start_token_id": 0}
_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_PATCHES = _LAYERS | {"image_size": 32, "patch_size": 8}
_WAVES = _LAYERS | {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 16}


def _text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - length // 4 :] = 0
    return {"input_ids": torch.randint(3, _VOCABULARY, (batch, length)), "attention_mask": mask}


def _translation(batch, length):
    return _text(batch, length) | {"decoder_input_ids": torch.randint(3, _VOCABULARY, (batch, length))}


def _image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def _wave(batch, length):
    return {"input_values": torch.randn(batch, 40 * length)}


def _speech(batch, length):
    return {"input_features": torch.randn(batch, 8, 24), "decoder_input_ids": _text(batch, length)["input_ids"]}


def _spectrogram(batch, length):
    return {"input_values": torch.randn(batch, 36, 26)}


# The model's class: what it takes, and its configuration.
ARCHITECTURES = {
    "BertForMaskedLM": (_text, _ENCODER),
    "RobertaForSequenceClassification": (_text, _ENCODER),
    "DistilBertModel": (_text, _TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "AlbertModel": (_text, _ENCODER | {"embedding_size": 16}),
    "ElectraForPreTraining": (_text, _ENCODER | {"embedding_size": 16}),
    "MPNetModel": (_text, _ENCODER),
    "DebertaV2Model": (_text, _ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "ModernBertModel": (_text, _ENCODER | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8}),
    "GPT2LMHeadModel": (_text, _DECODER),
    "GPTNeoXForCausalLM": (_text, _DECODER),
    "OPTForCausalLM": (_text, _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "BloomForCausalLM": (_text, _DECODER),
    "LlamaForCausalLM": (_text, _GROUPED),
    "MistralForCausalLM": (_text, _GROUPED | {"sliding_window": 6}),
    "Qwen3ForCausalLM": (_text, _GROUPED),
    "Gemma2ForCausalLM": (_text, _GROUPED),
    "PhiForCausalLM": (_text, _DECODER),
    "T5ForConditionalGeneration": (_translation, _BOTH | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}),
    "BartForConditionalGeneration": (_translation, _BOTH | _HALVES),
    "ViTForImageClassification": (_image, _PATCHES),
    "Dinov2Model": (_image, _PATCHES),
    "CLIPVisionModel": (_image, _PATCHES),
    "SwinModel": (_image, {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}),
    "ResNetForImageClassification": (_image, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
    "ConvNextModel": (_image, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]}),
    "MobileNetV2Model": (_image, {"depth_multiplier": 0.25, "initializer_range": 0.3}),
    "WhisperForConditionalGeneration": (_speech, _BOTH | _HALVES | {"num_mel_bins": 8, "max_source_positions": 12}),
    "Wav2Vec2Model": (_wave, _WAVES),
    "HubertModel": (_wave, _WAVES | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
    "ASTModel": (_spectrogram, _LAYERS | {"max_length": 36, "num_mel_bins": 26}),
}


def build(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**ARCHITECTURES[name][1])).eval()


def inputs(name, batch=2, length=9):
    """Keyword arguments. A quarter of the last row of text is padding."""
    return ARCHITECTURES[name][0](batch, length)


def varying_axes(name):
    """For each argument, the axes that follow `batch` and `length`."""
    short, long = inputs(name, 1, 1), inputs(name, 1, 2)
    return {key: {0: "batch"} | ({1: "length"} if short[key].shape != long[key].shape else {}) for key in short}
