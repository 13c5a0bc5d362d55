"""A transformers model as two programs: `prompt` reads the prompt, and `decode` reads one more token.

The cache is a list of tensors with room for all tokens, which both take and change in place. How much of it is filled
follows from the length of their tokens, so that attention reads no more than that.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import drypoint
from drypoint.cli.find_model import declared_names
from drypoint.cli.terminal import CommandError
from drypoint.exporting.program import ExportedProgram
from drypoint.ir.edit import host_calls
from drypoint.runtime.callbacks import operator_name
from drypoint.runtime.generation.settings import Settings


class _Layer(DynamicLayer):
    """One layer's cache, of which the first `length` places are filled."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values, self.length, self.is_initialized = keys, values, length, True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start, self.length = self.length, self.length + key_states.shape[-2]
        filled = []
        for stored, new in ((self.keys, key_states), (self.values, value_states)):
            assert stored is not None
            stored[..., start : self.length, :] = new
            filled.append(stored[..., : self.length, :].to(new.dtype))
        return tuple(filled)

    def get_seq_length(self) -> int:
        return self.length


def _cache_of(tensors: Sequence[torch.Tensor], length: int) -> Any:
    return transformers.Cache(layers=[_Layer(*pair, length) for pair in zip(tensors[::2], tensors[1::2], strict=True)])


def _tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _scores(model: Any, tokens: torch.Tensor, cache: Any, encoded: torch.Tensor | None = None) -> torch.Tensor:
    """The logits of the token that follows `tokens`."""
    inputs: dict[str, Any] = {"input_ids": tokens}
    if encoded is not None:
        outputs = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=encoded)
        inputs = {"decoder_input_ids": tokens, "encoder_outputs": outputs}
    if "logits_to_keep" in declared_names(model):
        inputs["logits_to_keep"] = 1
    return model(**inputs, cache=cache, use_cache=True).logits[0, -1].float()


def _read_prompt(model: Any, source: torch.Tensor, cache: Any, first: int | None) -> list[torch.Tensor]:
    """The scores. After an encoder, also its result, and the keys and values that cross-attention makes of that."""
    if first is None:
        return [_scores(model, source, cache)]
    encoded = model.get_encoder()(source.to(model.dtype) if source.is_floating_point() else source)[0]
    both = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    scores = _scores(model, torch.full((1, 1), first), both, encoded)
    return [scores, *(tensor.float().contiguous() for tensor in (encoded, *_tensors_of(both.cross_attention_cache)))]


def _decode(model: Any, tokens: torch.Tensor, cache: list[torch.Tensor], memory: list[torch.Tensor]) -> torch.Tensor:
    past = _cache_of(cache, tokens.shape[1] - 1)
    if not memory:
        return _scores(model, tokens[:, -1:], past)
    encoded, *crossed = (tensor.to(model.dtype) for tensor in memory)
    both = transformers.EncoderDecoderCache(past, _cache_of(crossed, encoded.shape[1]))
    return _scores(model, tokens[:, -1:], both, encoded)


def require_plain_cache(model: Any) -> None:
    """Refuse a model that does not generate, or that remembers more than each token's keys and values."""
    name = type(model).__name__
    if not model.can_generate():
        raise CommandError(f"{name} does not generate; name a class that does, such as --hf-class AutoModelForCausalLM")
    kinds = {type(layer) for layer in transformers.DynamicCache(config=model.config).layers}
    if "cache" not in declared_names(model) or kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise CommandError(
            f"--task generate needs a cache of attention's keys and values alone, and {name} has another"
        )


def _require_native(program: ExportedProgram) -> None:
    called = {node.attrs["target"] for node in host_calls(program.graph)}
    if names := ", ".join(sorted(map(operator_name, called))):
        problem = f"the model calls {names}, which only torch runs, so the file could not generate"
        raise CommandError(f"{problem}; use `drypoint.compile` on its `forward` instead")


def export_steps(
    model: Any, settings: Settings, source: torch.Tensor, longest: int, precision: Mapping[str, str | None]
) -> tuple[dict[str, ExportedProgram], list[torch.Tensor]]:
    """The two programs, and an empty cache for them. `source` is a prompt, and `longest` the most that one may hold."""
    first = settings.start_tokens[0] if settings.start_tokens else None

    def prompt(model: Any, source: torch.Tensor, cache: list[torch.Tensor]) -> list[torch.Tensor]:
        return _read_prompt(model, source, _cache_of(cache, 0), first)

    with torch.no_grad():
        _, *memory = _read_prompt(model, source, probe := transformers.DynamicCache(), first)
        cache = [torch.zeros(*each.shape[:-2], settings.capacity, each.shape[-1]) for each in _tensors_of(probe)]
        length = None if settings.audio else drypoint.Dim("source", max=longest)
        total, fixed = drypoint.Dim("tokens", min=2, max=settings.capacity), [None] * len(cache)
        tokens = torch.zeros(1, min(5, settings.capacity), dtype=torch.int64)
        calls: dict[str, Any] = {
            "prompt": (prompt, (source, cache), ({1: length}, fixed)),
            "decode": (_decode, (tokens, cache, memory), ({1: total}, fixed, [{x.ndim - 2: length} for x in memory])),
        }
        programs = {}
        for name, (function, example, shapes) in calls.items():
            method = types.MethodType(function, model)  # so that weights and precisions go by the model's own paths
            programs[name] = drypoint.export(method, example, dynamic_shapes=shapes, precision=precision)
            _require_native(programs[name])
            programs[name].example_inputs = None  # or the file would hold a cache
    return programs, cache
