"""What an archive says about how to generate from it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from drypoint._errors import ArchiveError

SETTINGS_FILE, TOKENIZER_FILE = "generation.json", "tokenizer.json"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The contents of `generation.json`. From `max_new_tokens` on, the names are those of transformers."""

    capacity: int  # the most tokens in a prompt and its answer
    end_tokens: Sequence[int] = ()
    start_tokens: Sequence[int | None] = ()  # the decoder's prompt, if there is an encoder. None is a language.
    languages: Sequence[int] = ()  # the tokens from which the model picks that language
    audio: Mapping[str, Any] | None = None  # the arguments of `log_mel`, if the encoder takes sound
    chat: Sequence[str] | None = None  # the text that the chat template puts before a user's message, and after it
    chat_trims: bool = False  # whether it strips the message

    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def read_settings(files: Mapping[str, bytes]) -> Settings:
    """The settings among an archive's extra files."""
    if SETTINGS_FILE not in files:
        raise ArchiveError("this file cannot generate; make one with `drypoint export hf:NAME --task generate`")
    try:
        return Settings(**json.loads(files[SETTINGS_FILE]))
    except (TypeError, ValueError) as error:
        raise ArchiveError(f"the file's {SETTINGS_FILE} is not one that this version reads: {error}") from None
