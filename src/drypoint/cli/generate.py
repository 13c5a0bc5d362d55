"""`drypoint generate`."""

import argparse
import wave
from typing import Any

import numpy as np

from drypoint import runtime
from drypoint.cli.terminal import CommandError, printable
from drypoint.runtime.generation.settings import TOKENIZER_FILE, Settings, read_settings


def main(options: argparse.Namespace) -> None:
    try:
        import tokenizers
    except ImportError:
        raise CommandError("`drypoint generate` needs tokenizers: pip install tokenizers") from None
    model = runtime.load(options.archive, threads=options.threads, pack=options.pack, mmap=options.mmap)
    settings = read_settings(model.extra_files)
    if TOKENIZER_FILE not in model.extra_files:
        raise CommandError("the file has no tokenizer, as its checkpoint had none; give token ids to `Model.generate`")
    tokenizer: Any = tokenizers.Tokenizer.from_buffer(model.extra_files[TOKENIZER_FILE])
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
    chosen = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    prompt = _prompt(options, settings, tokenizer)
    # Text that is continued is decoded with its end, on which the space before the first new word may depend.
    continues = not settings.start_tokens and (options.raw or not settings.chat)
    tokens = prompt[-8:] if continues else []
    text = tokenizer.decode(tokens)
    shown = len(text)
    try:
        for token in model.generate(prompt, **chosen):
            if token not in settings.end_tokens:
                tokens.append(token)
                text = tokenizer.decode(tokens)
                whole = text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character may take several tokens
                _show(whole[shown:])
                shown = max(shown, len(whole))
    finally:
        _show(text[shown:] + "\n")


def _show(text: str) -> None:
    print("\t".join(map(printable, text.split("\t"))), end="", flush=True)


def _prompt(options: argparse.Namespace, settings: Settings, tokenizer: Any) -> Any:
    if settings.audio:
        return _sound(options.prompt, settings.audio["rate"])
    if options.raw or not settings.chat:
        return tokenizer.encode(options.prompt).ids
    message = options.prompt.strip() if settings.chat_trims else options.prompt
    return tokenizer.encode(message.join(settings.chat), add_special_tokens=False).ids


def _sound(path: str, rate: int) -> np.ndarray:
    """The samples of a WAV file, with its channels averaged."""
    problem = f"{path} is not a 16-bit WAV file at {rate} Hz; convert it, as with `ffmpeg -i FILE -ar {rate} out.wav`"
    try:
        with wave.open(path) as file:
            if file.getsampwidth() != 2 or file.getframerate() != rate:
                raise CommandError(problem)
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            return samples.reshape(-1, file.getnchannels()).mean(1) / 32768
    except (wave.Error, EOFError):
        raise CommandError(problem) from None
