"""Work out the inputs of a Hugging Face model."""

from typing import Any

from drypoint.cli.find_model import declared_names
from drypoint.cli.hub.checkpoint import load_tokenizer, read_json
from drypoint.cli.terminal import CommandError

TOKENS = ["input_ids=i64[batch,seq]", "attention_mask=i64[batch,seq]"]


def usual_inputs(model: Any, name: str) -> list[str]:
    """The inputs, as a user would type them."""
    config, main, declared = model.config, model.main_input_name, declared_names(model)
    floats = str(model.dtype).removeprefix("torch.")
    if main == "input_ids":
        inputs = [text for text in TOKENS if text.partition("=")[0] in declared]
        if "token_type_ids" in declared and "token_type_ids" in getattr(load_tokenizer(name), "model_input_names", ()):
            inputs.append("token_type_ids=i64[batch,seq]")
        if "pixel_values" in declared and not model.can_generate():
            inputs.append(f"pixel_values={floats}[images,{_image(config, name)}]")
    elif main == "pixel_values" and not hasattr(config, "num_frames"):
        inputs = [f"pixel_values={floats}[batch,{_image(config, name)}]"]
    elif main == "input_features" and (audio := read_json(name, "preprocessor_config.json") or {}).get("nb_max_frames"):
        inputs = [f"input_features={floats}[batch,{audio['feature_size']},{audio['nb_max_frames']}]"]
    else:
        raise CommandError(
            f"the shape of {main} cannot be worked out; give the model's inputs, as in {main}=f32[batch,16000]"
        )
    if config.is_encoder_decoder and "decoder_input_ids" in declared:
        inputs.append("decoder_input_ids=i64[batch,target]")
    return inputs


def _image(config: Any, name: str) -> str:
    """Channels, height and width: those of the image processor, else the model's, else the usual ones."""
    config, processor = getattr(config, "vision_config", config), read_json(name, "preprocessor_config.json") or {}
    size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = size or processor.get("size") or getattr(config, "image_size", None) or 224
    if isinstance(size, dict):
        size = [size.get(side, size.get("shortest_edge", 224)) for side in ("height", "width")]
    height, width = (size, size) if isinstance(size, int) else size
    return f"{getattr(config, 'num_channels', 3)},{height},{width}"
