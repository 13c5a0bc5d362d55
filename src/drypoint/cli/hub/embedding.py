"""`drypoint export --task embed`: an encoder, and the steps that sentence-transformers puts after it."""

import posixpath
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from drypoint.cli.hub.checkpoint import find_file, load_tokenizer, read_json
from drypoint.cli.terminal import CommandError
from drypoint.runtime.generation.settings import TOKENIZER_FILE


def _row(tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return tokens.gather(1, places[:, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _places(mask: torch.Tensor) -> torch.Tensor:
    """1, 2, 3 and so on where there are tokens, and 0 in the padding."""
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


def _mean(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


# Each takes `[batch, seq, width]` and a mask of `[batch, seq, 1]`. Several are joined in this order.
_POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda tokens, mask: _row(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, _places(mask)),
    "lasttoken": lambda tokens, mask: _row(tokens * mask, _places(mask).argmax(1)),
}


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:  # an older checkpoint has a flag for each
        flags = [f"pooling_mode_{{}}{end}" for end in ("", "_token", "_tokens")]
        named = [mode for mode in _POOLINGS if any(config.get(flag.format(mode)) for flag in flags)]
    modes = [named] if isinstance(named, str) else named
    if not modes or set(modes) - _POOLINGS.keys():
        raise CommandError(f"the checkpoint's pooling is {modes}, but --task embed has only {', '.join(_POOLINGS)}")
    return modes


def _dense(name: str, folder: str) -> torch.nn.Module:
    config = read_json(name, posixpath.join(folder, "config.json")) or {}
    path = find_file(name, posixpath.join(folder, "model.safetensors"))
    path = path or find_file(name, posixpath.join(folder, "pytorch_model.bin"))
    package, _, activation = config.get("activation_function", "").rpartition(".")
    if not path or not package.startswith("torch.nn") or not hasattr(torch.nn, activation):
        raise CommandError(f"the checkpoint's {folder} lacks its weights, or an activation from torch.nn")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    dense = torch.nn.Sequential(OrderedDict(linear=linear, activation_function=getattr(torch.nn, activation)()))
    dense.load_state_dict(load_state_dict(path))
    return dense.eval()


def _steps(name: str) -> tuple[list[str], list[Callable[[torch.Tensor], torch.Tensor]]]:
    """The checkpoint's kinds of pooling, and the steps that follow it."""
    modules = read_json(name, "modules.json")
    if modules is None:
        warnings.warn("the checkpoint has no modules.json: its tokens are averaged, and not normalised", stacklevel=1)
        return ["mean"], []
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        problem = f"--task embed takes Transformer, Pooling, Dense and Normalize, not {', '.join(kinds)}"
        raise CommandError(f"{problem}; make the model in a factory")
    modes = _modes(read_json(name, posixpath.join(modules[1]["path"], "config.json")) or {})
    later = zip(kinds[2:], modules[2:])
    return modes, [
        _dense(name, step["path"]) if kind == "Dense" else torch.nn.functional.normalize for kind, step in later
    ]


def embedder(model: Any, name: str) -> tuple[Any, dict[str, str]]:
    """A method of `model` that gives a vector for each row of tokens, and the files that go with it."""
    if model.main_input_name != "input_ids":
        raise CommandError(f"--task embed is for text, and this model takes {model.main_input_name}")
    modes, steps = _steps(name)

    def embed(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        tokens = encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        pooled = torch.cat([_POOLINGS[mode](tokens, attention_mask[..., None].float()) for mode in modes], 1)
        for step in steps:
            pooled = step(pooled)
        return pooled

    files = {}
    if (tokenizer := load_tokenizer(name)) is not None:
        splitter = tokenizer.backend_tokenizer
        limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1 << 30)]
        splitter.enable_truncation(
            (read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length") or min(limits)
        )
        if tokenizer.pad_token is not None:
            splitter.enable_padding(
                direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
            )
        files[TOKENIZER_FILE] = splitter.to_str()
    return types.MethodType(embed, model), files
