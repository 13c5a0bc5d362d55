"""`drypoint export --task generate`: the settings that the file carries, and the check of its scores."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
import transformers

from drypoint.cli.hub.checkpoint import load_tokenizer
from drypoint.cli.hub.decoder import export_steps, require_plain_cache
from drypoint.cli.terminal import CommandError
from drypoint.cli.verify import Judge, load_saved
from drypoint.execution.accuracy import as_array
from drypoint.runtime.generation.audio import log_mel
from drypoint.runtime.generation.settings import SETTINGS_FILE, TOKENIZER_FILE, Settings

_USUAL_CAPACITY = 2048
_TEXT = "The river rises in the hills, and on its way to the sea it passes three towns and an old stone bridge."
_MESSAGE = "DRYPOINT-MESSAGE"
# Settings of transformers that `generate` lacks, each with the value that turns it off.
_REFUSED = {"guidance_scale": 1, "sequence_bias": None, "exponential_decay_length_penalty": None}
_REFUSED |= {"watermarking_config": None, "stop_strings": None, "return_timestamps": False}
_IGNORED = {"num_beams": 1, "min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class Generator:
    """A model that generates, exported: its `programs`, and the `files` that go with them."""

    def __init__(self, model: Any, name: str, max_length: int | None, precision: Mapping[str, str | None]) -> None:
        require_plain_cache(model)
        tokenizer, capacity = load_tokenizer(name), _capacity(model, max_length)
        self._model, self._settings = model, _settings(model, name, tokenizer, capacity)
        self.files = {SETTINGS_FILE: self._settings.text()}
        if tokenizer is None:
            warnings.warn("the checkpoint has no tokenizer.json to carry: the file takes only token ids", stacklevel=1)
        else:
            self.files[TOKENIZER_FILE] = tokenizer.backend_tokenizer.to_str()
            if tokenizer.chat_template:
                self.files["chat_template.jinja"] = tokenizer.get_chat_template()
        ids = tokenizer(_TEXT).input_ids if tokenizer is not None else []
        known = model.get_input_embeddings().num_embeddings
        self._text = [token % known for token in (ids if len(ids) > 4 else range(3, 24))][: capacity - 1]
        if audio := self._settings.audio:
            self._source = torch.from_numpy(log_mel(_noise(audio["samples"]), **audio))
        else:
            self._source = torch.tensor([self._text[: max(len(self._text) - 3, 1)]])
        self.programs, self._cache = export_steps(model, self._settings, self._source, capacity, precision)

    def check(self, file: BinaryIO, tolerance: float | None) -> list[float]:
        """The errors of the file's scores, after a prompt and for a few tokens more, against eager's with no cache."""
        saved, convert = load_saved(file, self.programs.values())
        judge, source, cache = Judge(self.programs.values(), tolerance), self._source, [*map(convert, self._cache)]
        if start := self._settings.start_tokens[:1]:
            tokens, read = torch.tensor([[*start, *self._text[:3]]]), 1
            encoder_input = source.to(self._model.dtype) if source.is_floating_point() else source
            inputs = {self._model.main_input_name: encoder_input, "decoder_input_ids": tokens}
        else:
            tokens, read = torch.tensor([self._text]), source.shape[1]
            inputs = {"input_ids": tokens}
        with torch.no_grad():
            expected = self._model(**inputs, use_cache=False).logits[0, read - 1 :].float()
            scores, *memory = saved["prompt"](convert(source), cache)
            rows = [scores]
            for count in range(read + 1, tokens.shape[1] + 1):
                rows.append(saved["decode"](convert(tokens[:, :count]), cache, memory))
        actual = np.stack([as_array(row) for row in rows])
        return [
            judge(actual, as_array(expected), "the next token's score", "Give more bits with --precision PATH=NAME")
        ]


def _capacity(model: Any, asked: int | None) -> int:
    config = model.config.get_text_config(decoder=True)
    most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(most or _USUAL_CAPACITY, _USUAL_CAPACITY)
    if most and asked > most:
        raise CommandError(f"--max-length {asked} is more than the {most} positions that the model has")
    if asked < 8:
        raise CommandError(f"--max-length {asked} leaves no room for a prompt and an answer; give at least 8")
    return asked


def _settings(model: Any, name: str, tokenizer: Any, capacity: int) -> Settings:
    given = {key: value for key, value in model.generation_config.to_dict().items() if value is not None}
    if refused := [key for key, off in _REFUSED.items() if given.get(key, off) != off]:
        problem = f"the checkpoint sets {', '.join(refused)}, which generate lacks"
        raise CommandError(f"{problem}; export from a copy whose generation_config.json does not")
    if ignored := [key for key, off in _IGNORED.items() if given.get(key, off) != off]:
        warnings.warn(f"generate will ignore the checkpoint's {', '.join(ignored)}", stacklevel=1)
    found = {field.name: given[field.name] for field in dataclasses.fields(Settings) if field.name in given}
    found |= {"capacity": capacity, "end_tokens": np.ravel(given.get("eos_token_id", [])).tolist()}
    if model.config.is_encoder_decoder:
        if (first := given.get("decoder_start_token_id", given.get("bos_token_id"))) is None:
            raise CommandError("the checkpoint has no decoder_start_token_id; add it to its generation_config.json")
        found["start_tokens"] = [first]
    if model.main_input_name != "input_ids":
        found["audio"] = _front_end(model, name)
        found["start_tokens"] += _speech_prompt(model, given)
        found["languages"] = sorted(given.get("lang_to_id", {}).values())
    elif tokenizer is not None and tokenizer.chat_template:
        chat = [{"role": "user", "content": f"\t{_MESSAGE}\t"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        found["chat_trims"] = chat[0]["content"] not in text
        found["chat"] = text.split(_MESSAGE if found["chat_trims"] else chat[0]["content"])
    return Settings(**found)


def _noise(samples: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, samples // 2).astype(np.float32)


def _front_end(model: Any, name: str) -> dict[str, Any]:
    """The arguments with which `log_mel` gives what the checkpoint's feature extractor gives."""
    problem = f"--task generate takes token ids, or sound as Whisper does; this model takes {model.main_input_name}"
    if model.main_input_name != "input_features" or not model.config.is_encoder_decoder:
        raise CommandError(problem)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    names = {"rate": "sampling_rate", "samples": "n_samples", "window": "n_fft", "hop": "hop_length"}
    if all(hasattr(extractor, key) for key in (*names.values(), "mel_filters")):
        audio = {ours: getattr(extractor, theirs) for ours, theirs in names.items()}
        audio["filters"], sound = extractor.mel_filters.tolist(), _noise(audio["samples"])
        actual = log_mel(sound, **audio)
        expected = extractor(sound, sampling_rate=audio["rate"], return_tensors="np").input_features
        if actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-3):
            return audio
    raise CommandError(f"{problem} from another front end")


def _speech_prompt(model: Any, given: Mapping[str, Any]) -> list[int | None]:
    """What follows Whisper's first token: a language, which is None if it is to be detected, a task, and no times."""
    language, task, tokens = given.get("language"), given.get("task"), list[int | None]()
    if language is None and task is None:
        forced = given.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or ()
        tokens = [token for _, token in forced]
    if language is not None:
        codes = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
        code = language.lower().strip("<|>")
        tokens = [given["lang_to_id"][f"<|{codes.get(code, code)}|>"]]
    elif "lang_to_id" not in given:
        tokens = [token for token in tokens if token is not None]
    elif not tokens:
        tokens = [None]
    if (language or task) and "task_to_id" in given:
        tokens.append(given["task_to_id"][task or "transcribe"])
    if "no_timestamps_token_id" in given and given["no_timestamps_token_id"] not in tokens:
        tokens.append(given["no_timestamps_token_id"])
    return tokens
