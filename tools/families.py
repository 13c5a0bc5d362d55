"""Small instances, with random weights, of the model families of timm, torchvision and transformers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn

VOCABULARY, IMAGE_TOKEN = 64, 3


class Axis(NamedTuple):
    """A size that varies: `step` times a number from `low` to `high`."""

    name: str
    low: int
    high: int
    step: int = 1


class Operand(NamedTuple):
    """An argument of a model. `make` gives a tensor of a shape."""

    shape: tuple[int | Axis, ...]
    make: Callable[..., torch.Tensor] = torch.randn


class Family(NamedTuple):
    build: Callable[[], nn.Module]
    operands: dict[str, Operand]


BATCH = Axis("batch", 1, 4)


def _ids(shape):
    return torch.randint(4, VOCABULARY, shape)


def _padding_mask(shape):
    """The first row is full, and the others may end early."""
    lengths = torch.randint(shape[1] // 2 + 1, shape[1] + 1, (shape[0], 1))
    lengths[0] = shape[1]
    return (torch.arange(shape[1]) < lengths).long()


def _prompts(shape):
    """Each has a place for every patch of its image."""
    return _ids(shape).index_fill(1, torch.arange(1, 17), IMAGE_TOKEN)


def _boxes(shape):
    return torch.randint(1000, shape).sort().values


def images(low=48, high=112, step=1, name="x"):
    height, width = (Axis(side, low // step, high // step, step) for side in ("height", "width"))
    return {name: Operand((BATCH, 3, height, width))}


def squares(side, name="x"):
    """For a model that eager runs at one resolution only."""
    return {name: Operand((BATCH, 3, side, side))}


def text(low=3, high=40):
    shape = (BATCH, Axis("length", low, high))
    return {"input_ids": Operand(shape, _ids), "attention_mask": Operand(shape, _padding_mask)}


def sound(*channels):
    return {"input_values": Operand((BATCH, *channels, Axis("samples", 200, 600)))}


TARGETS = {"decoder_input_ids": Operand((BATCH, Axis("targets", 1, 12)), _ids)}
PAIRS = text() | TARGETS
PADDED_SOUND = sound() | {"attention_mask": sound()["input_values"]._replace(make=_padding_mask)}
PICTURE = {"image": Operand((3, Axis("height", 48, 112), Axis("width", 48, 112)), torch.rand)}
PROMPTS = {"input_ids": Operand((BATCH, Axis("length", 18, 40)), _prompts)}
WORD_BOXES = {"bbox": Operand((*text()["input_ids"].shape, 4), _boxes)}
POINTS = {"input_points": Operand((BATCH, Axis("masks", 1, 3), Axis("points", 1, 4), 2), torch.rand)}
pixels = functools.partial(images, name="pixel_values")


def _structure(block):
    """What tells a block from one that does the same with other weights."""
    settings = [
        (type(part), [item for item in vars(part).values() if isinstance(item, int | tuple | list)])
        for part in block.modules()
    ]
    return repr((settings, [weight.shape for weight in block.parameters()]))


def _without_repeats(model):
    """Keep one block of each kind in each stack of blocks."""
    for path, stack in list(model.named_modules()):
        if isinstance(stack, nn.Sequential) or (isinstance(stack, nn.ModuleList) and "blocks" in path.split(".")[-1]):
            kinds = [_structure(block) if len([*block.parameters()]) > 2 else id(block) for block in stack]
            for position in reversed(range(len(kinds))):
                if kinds[position] in kinds[:position]:
                    del stack[position]
    return model


def from_timm(name, operands=None, **options):
    return Family(lambda: _without_repeats(timm.create_model(name, num_classes=10, **options)), operands or images())


def from_torchvision(name, operands=None, **options):
    build = functools.partial(torchvision.models.get_model, name, weights=None, **{"num_classes": 3} | options)
    return Family(lambda: _without_repeats(build()), operands or images())


class _OfOneImage(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image):
        return self.detector([image])[0]


class _Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.raft = torchvision.models.optical_flow.raft_small()

    def forward(self, image1, image2):
        return self.raft(image1, image2, num_flow_updates=2)


def detector(name, **options):
    family = from_torchvision(name, weights_backbone=None, **options)
    return Family(lambda: _OfOneImage(family.build()), PICTURE)


# What each setting of a configuration becomes, under all the names that it goes by.
_SMALL = {
    name: value
    for names, value in {
        "vocab_size": VOCABULARY,
        "hidden_size d_model n_embd embedding_size projection_dim": 32,
        "intermediate_size d_ff d_inner n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 48,
        "num_hidden_layers n_layer n_layers": 2,
        "num_layers num_decoder_layers encoder_layers decoder_layers": 1,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim d_kv d_head": 16,
        "num_experts num_local_experts n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "pad_token_id": 1,
        "bos_token_id decoder_start_token_id": 0,
        "eos_token_id": 2,
    }.items()
    for name in names.split()
}


def _configuration(kind, settings):
    """A dict among the `settings` is for the configuration of a part, and may name its `model_type`."""
    cls = transformers.CONFIG_MAPPING[kind] if isinstance(kind, str) else kind
    fields = {field.name: field.default for field in dataclasses.fields(cls)}
    chosen = {name: value for name, value in _SMALL.items() if isinstance(fields.get(name, ()), int | None)}
    for name, value in settings.items():
        if name in cls.sub_configs:
            own = {key: item for key, item in value.items() if key != "model_type"}
            value = _configuration(value.get("model_type", cls.sub_configs[name]), own)
        chosen[name] = value
    return cls(**chosen)


def from_transformers(name, operands=None, **settings):
    def build():
        cls = getattr(transformers, name)
        return cls(_configuration(cls.config_class, settings))

    return Family(build, operands or text())


_ONES = (1, 1, 1, 1)
_NARROW = (16, 32, 48, 64)
_TINY_VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2}
_RESIZED = {"min_size": 64, "max_size": 96}
_FEW_BOXES = {"detections_per_img": 4, "topk_candidates": 10}
_FEW_REGIONS = {"rpn_post_nms_top_n_test": 8, "box_detections_per_img": 4, **_RESIZED}
_RESNET = {"model_type": "resnet", "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4, "layer_type": "basic"}
_WAVES = {
    **{"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_hidden_layers": 1},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}
_CODEC = {"num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 16, "codebook_dim": 32}
_PATCHES = {"image_size": 32, "patch_size": 8}

VISION = {
    "resnet": from_timm("resnetblur18", channels=_NARROW),
    "bit": from_timm("resnetv2_50x1_bit"),
    "nfnet": from_timm("test_nfnet"),
    "efficientnet": from_timm("tf_efficientnet_b0"),
    "mobilenetv4": from_timm("mobilenetv4_conv_small_035"),
    "ghostnet": from_timm("ghostnetv2_100"),
    "res2net": from_timm("res2net50_48w_2s", layers=_ONES, channels=_NARROW),
    "resnest": from_timm("resnest14d", channels=_NARROW),
    "sknet": from_timm("skresnet18"),
    "densenet": from_timm("densenet121", block_config=(1, 3, 2), growth_rate=8),
    "dpn": from_timm("dpn68", k_sec=(2, 1, 1, 1)),
    "convnext": from_timm("convnextv2_atto", depths=_ONES, dims=_NARROW),
    "focalnet": from_timm("focalnet_tiny_srf"),
    "metaformer": from_timm("caformer_s18"),
    "vit": from_timm("vit_tiny_patch16_224", images(step=16), dynamic_img_size=True, **_TINY_VIT),
    "eva": from_timm("eva02_tiny_patch14_224", dynamic_img_size=True, dynamic_img_pad=True, **_TINY_VIT),
    "naflex": from_timm("naflexvit_base_patch16_gap", images(step=16), **_TINY_VIT),
    "sam": from_timm("samvit_base_patch16", images(step=16), global_attn_indexes=[1], window_size=4, **_TINY_VIT),
    "cait": from_timm("cait_xxs24_224", squares(64), img_size=64, **_TINY_VIT),
    "xcit": from_timm("xcit_nano_12_p16_224", **_TINY_VIT),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        images(step=4),
        strict_img_size=False,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 2),
    ),
    "maxvit": from_timm("maxvit_pico_rw_256", squares(64), img_size=64),
    "coat": from_timm("coat_lite_tiny", squares(64), img_size=64, serial_depths=_ONES, embed_dims=_NARROW),
    "twins": from_timm("twins_svt_small", depths=(2, 2, 1, 1), embed_dims=_NARROW),
    "pvt": from_timm("pvt_v2_b0", depths=_ONES),
    "davit": from_timm("davit_tiny", depths=(1, 1), embed_dims=(16, 32), num_heads=(2, 2)),
    "edgenext": from_timm("edgenext_xx_small"),
    "levit": from_timm("levit_128s", squares(64), img_size=64),
    "efficientvit": from_timm("efficientvit_b0"),
    "mobilevit": from_timm("mobilevit_xxs"),
    "tinyvit": from_timm("tiny_vit_5m_224", depths=_ONES),
    "halonet": from_timm("eca_halonext26ts", squares(256)),
    "gmlp": from_timm("gmlp_ti16_224", squares(64), img_size=64),
    "volo": from_timm("volo_d1_224", squares(64), img_size=64),
    "crossvit": from_timm("crossvit_tiny_240", squares(240), embed_dim=[24, 48], depth=[[1, 1, 0]]),
    "mvit": from_timm("mvitv2_tiny", squares(64), img_size=(64, 64)),
    "hiera": from_timm(
        "sam2_hiera_tiny", images(64, 192, 32), embed_dim=16, stages=(1, 1, 2, 1), global_att_blocks=(3,)
    ),
    "sequencer": from_timm("sequencer2d_s", layers=_ONES, embed_dims=(16, 32, 32, 32), hidden_sizes=(8, 8, 8, 8)),
    "hrnet": Family(lambda: timm.create_model("hrnet_w18_small", num_classes=10), images(64, 128, 32)),
    "dla": from_timm("dla46_c", images(64, 128, 32)),
    "fastvit": from_timm("fastvit_sa12", layers=_ONES),
    "repvit": from_timm("repvit_m0_9"),
    "efficientformer": from_timm("efficientformerv2_s0", squares(64), img_size=64),
    "gcvit": from_timm("gcvit_xxtiny", squares(128), img_size=128),
    "pit": from_timm("pit_ti_distilled_224", squares(64), img_size=64),
    "inception": from_torchvision("inception_v3", images(80, 128), aux_logits=False, init_weights=False),
    "raft": Family(_Flow, images(128, 160, 8, "image1") | images(128, 160, 8, "image2")),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "googlenet": from_torchvision("googlenet", aux_logits=False, init_weights=False, transform_input=True),
    "regnet": from_torchvision("regnet_y_400mf"),
    "swin_v2": from_torchvision("swin_v2_t"),
    "video_resnet": from_torchvision(
        "r2plus1d_18", {"x": Operand((BATCH, 3, Axis("frames", 2, 6), Axis("height", 16, 32), 16))}
    ),
    "fcn": from_torchvision("fcn_resnet50", weights_backbone=None),
    "deeplab": from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "ssdlite": detector("ssdlite320_mobilenet_v3_large", **_FEW_BOXES),
    "retinanet": detector("retinanet_resnet50_fpn", score_thresh=0.01, **_FEW_BOXES, **_RESIZED),
    "fcos": detector("fcos_resnet50_fpn", score_thresh=0.05, **_FEW_BOXES, **_RESIZED),
    "faster_rcnn": detector("fasterrcnn_mobilenet_v3_large_fpn", **_FEW_REGIONS),
    "mask_rcnn": detector("maskrcnn_resnet50_fpn", **_FEW_REGIONS),
    "keypoint_rcnn": detector("keypointrcnn_resnet50_fpn", num_keypoints=3, **_FEW_REGIONS),
}

_T = from_transformers
TRANSFORMERS = {
    # Text encoders
    "bert": _T("BertForMaskedLM"),
    "deberta_v2": _T("DebertaV2Model", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
    "modernbert": _T("ModernBertModel", local_attention=8, cls_token_id=0, sep_token_id=2),
    "mpnet": _T("MPNetModel"),
    "longformer": _T("LongformerModel", attention_window=8, num_hidden_layers=1),
    "funnel": _T("FunnelModel", text(8), block_sizes=[1, 1]),
    "xlnet": _T("XLNetModel"),
    "convbert": _T("ConvBertModel"),
    "fnet": _T("FNetModel", {"input_ids": text()["input_ids"]}),
    "canine": _T("CanineModel", text(8), num_hidden_layers=1, num_hash_buckets=64, max_position_embeddings=64),
    "roformer": _T("RoFormerModel"),
    "xlm": _T("XLMModel", emb_dim=32),
    "albert": _T("AlbertForQuestionAnswering"),
    "big_bird": _T(
        "BigBirdModel", text(16, 48), sep_token_id=2, block_size=2, num_random_blocks=1, num_hidden_layers=1
    ),
    # Decoders
    "opt": _T("OPTForCausalLM"),
    "phi3": _T("Phi3ForCausalLM"),
    "qwen3_next": _T(
        "Qwen3NextForCausalLM", text(3, 100), layer_types=["linear_attention", "full_attention"],
        shared_expert_intermediate_size=16, linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=1,
        linear_num_value_heads=2,
    ),
    "gpt2": _T("GPT2LMHeadModel"),
    "llama": _T("LlamaForCausalLM"),
    "gemma3": _T("Gemma3ForCausalLM", layer_types=["sliding_attention", "full_attention"]),
    "bloom": _T("BloomForCausalLM"),
    "falcon": _T("FalconForCausalLM", alibi=True),
    "gptj": _T("GPTJForSequenceClassification", rotary_dim=8),
    "mixtral": _T("MixtralForCausalLM"),
    "deepseek_v3": _T(
        "DeepseekV3ForCausalLM", first_k_dense_replace=1, n_group=2, topk_group=1, num_key_value_heads=2,
        kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8,
    ),
    "gpt_oss": _T("GptOssForCausalLM"),
    "mamba": _T("MambaForCausalLM", state_size=4, num_hidden_layers=1),
    "mamba2": _T("Mamba2ForCausalLM", num_heads=4, n_groups=1, state_size=4, chunk_size=8, num_hidden_layers=1),
    "lfm2": _T("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]),
    # Encoders with decoders
    "t5": _T("T5ForConditionalGeneration", PAIRS),
    "bart": _T("BartForConditionalGeneration"),
    "m2m_100": _T("M2M100ForConditionalGeneration", PAIRS),
    "longt5": _T("LongT5Model", PAIRS, local_radius=3, global_block_size=4, encoder_attention_type="transient-global"),
    "pegasus_x": _T("PegasusXModel", PAIRS, block_size=8, num_global_tokens=2, max_position_embeddings=64),
    "prophetnet": _T(
        "ProphetNetModel", PAIRS, num_encoder_layers=1, num_encoder_attention_heads=2, num_decoder_attention_heads=2
    ),
    "switch": _T(
        "SwitchTransformersModel", PAIRS, num_layers=2, num_sparse_encoder_layers=1, num_sparse_decoder_layers=0,
        expert_capacity=8,
    ),
    # Vision
    "dinov2": _T("Dinov2Model", pixels(), **_PATCHES),
    "beit": _T("BeitModel", pixels(step=8), use_relative_position_bias=True, **_PATCHES),
    "swinv2": _T("Swinv2Model", pixels(), image_size=64, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "segformer": _T("SegformerForSemanticSegmentation", pixels(), depths=[1] * 4, decoder_hidden_size=16),
    "mobilenet_v2": _T("MobileNetV2Model", pixels(), depth_multiplier=0.25),
    "depth_anything": _T(
        "DepthAnythingForDepthEstimation", pixels(step=8), patch_size=8, reassemble_hidden_size=32,
        neck_hidden_sizes=[8, 8], reassemble_factors=[2, 1], fusion_hidden_size=8, head_hidden_size=8,
        backbone_config={"model_type": "dinov2", "out_indices": [1, 2], "reshape_hidden_states": False, **_PATCHES},
    ),
    "detr": _T("DetrForObjectDetection", pixels(), num_queries=4, backbone_config=_RESNET),
    "deformable_detr": _T(
        "DeformableDetrForObjectDetection", pixels(), num_queries=4, num_feature_levels=2, decoder_layers=2,
        backbone_config=_RESNET | {"out_indices": [3, 4]},
    ),
    "yolos": _T("YolosForObjectDetection", pixels(), image_size=[32, 48], patch_size=8, num_detection_tokens=4),
    "clip": _T("CLIPModel", text() | squares(32, "pixel_values"), text_config={}, vision_config=_PATCHES),
    "videomae": _T("VideoMAEModel", {"pixel_values": Operand((BATCH, 4, 3, 32, 32))}, num_frames=4, **_PATCHES),
    "swin2sr": _T(
        "Swin2SRForImageSuperResolution", pixels(8, 24, 4), embed_dim=8, depths=[2], num_heads=[2], window_size=4
    ),
    "rt_detr": _T(
        "RTDetrForObjectDetection", pixels(64, 128, 32), num_queries=4, encoder_hidden_dim=32,
        encoder_in_channels=[16, 24, 32], decoder_in_channels=[32] * 3,
        backbone_config=_RESNET | {"model_type": "rt_detr_resnet", "embedding_size": 8, "out_indices": [2, 3, 4]},
    ),
    "mask2former": _T(
        "Mask2FormerModel", pixels(), num_queries=4, feature_size=32, mask_feature_size=32,
        hidden_dim=32, encoder_feedforward_dim=48, dim_feedforward=48, decoder_layers=2,
        backbone_config=_RESNET | {"out_indices": [1, 2, 3, 4]},
    ),
    "segment_anything": _T(
        "SamModel", squares(32, "pixel_values") | POINTS, prompt_encoder_config=_PATCHES,
        mask_decoder_config={"mlp_dim": 48, "iou_head_hidden_dim": 16},
        vision_config={
            "output_channels": 32, "num_pos_feats": 16, "window_size": 3, "global_attn_indexes": [1], **_PATCHES
        },
    ),
    # Text with images
    "siglip": _T("SiglipModel", text() | squares(32, "pixel_values"), text_config={}, vision_config=_PATCHES),
    "blip": _T(
        "BlipForConditionalGeneration", text() | squares(32, "pixel_values"), vision_config=_PATCHES,
        text_config={"encoder_hidden_size": 32, "sep_token_id": 2},
    ),
    "llava": _T(
        "LlavaForConditionalGeneration", PROMPTS | squares(32, "pixel_values"), image_token_index=IMAGE_TOKEN,
        text_config={"model_type": "llama"}, vision_config={"model_type": "clip_vision_model", **_PATCHES},
    ),
    "layoutlmv3": _T(
        "LayoutLMv3Model", text() | WORD_BOXES | squares(32, "pixel_values"), input_size=32, coordinate_size=4,
        shape_size=8,
    ),
    # Audio
    "wav2vec2": _T("Wav2Vec2ForCTC", PADDED_SOUND, **_WAVES),
    "wavlm": _T("WavLMModel", sound(), **_WAVES),
    "conformer": _T("Wav2Vec2ConformerModel", sound(), **_WAVES),
    "sew_d": _T("SEWDModel", sound(), position_buckets=8, **_WAVES),
    "whisper": _T(
        "WhisperForConditionalGeneration", {"input_features": Operand((BATCH, 80, 32))} | TARGETS,
        max_source_positions=16,
    ),
    "speech_to_text": _T(
        "Speech2TextModel", {"input_features": Operand((BATCH, Axis("frames", 8, 60), 80))} | TARGETS, conv_channels=16
    ),
    "ast": _T("ASTModel", {"input_values": Operand((BATCH, 40, 32))}, max_length=40, num_mel_bins=32),
    "encodec": _T("EncodecModel", sound(1), num_lstm_layers=1, target_bandwidths=[24.0], **_CODEC),
    "mimi": _T(
        "MimiModel", sound(1), num_hidden_layers=1, num_quantizers=2, upsample_groups=32,
        vector_quantization_hidden_dimension=32, **_CODEC,
    ),
    "speecht5": _T("SpeechT5ForSpeechToText", sound() | TARGETS, **{k: v for k, v in _WAVES.items() if "conv" in k}),
    "moonshine": _T(
        "MoonshineForConditionalGeneration", {"input_values": Operand((BATCH, Axis("samples", 2000, 6000)))} | TARGETS,
        encoder_num_hidden_layers=1, decoder_num_hidden_layers=1, encoder_num_attention_heads=2,
        decoder_num_attention_heads=2,
    ),
    "dac": _T(
        "DacModel", sound(1), encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 4], n_codebooks=2,
        codebook_size=16,
    ),
    "vits": _T(
        "VitsModel", text(), num_hidden_layers=1, flow_size=8, spectrogram_bins=9, upsample_initial_channel=16,
        upsample_rates=[2], upsample_kernel_sizes=[4], resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3]],
        duration_predictor_num_flows=2, prior_encoder_num_flows=1, prior_encoder_num_wavenet_layers=1,
        depth_separable_num_layers=1, noise_scale=0.0, noise_scale_duration=0.0,
    ),
}  # fmt: skip

GROUPS = {"timm and torchvision": VISION, "transformers": TRANSFORMERS}
FAMILIES = VISION | TRANSFORMERS
