"""What a checkpoint holds beside its model."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file


def find_file(name: str, file: str) -> str | None:
    """The path of a file of the checkpoint, or None if it has no such file."""
    try:
        return cached_file(name, file)
    except OSError:
        return None


def read_json(name: str, file: str) -> Any:
    """The contents of a file of the checkpoint, or None if it has no such file."""
    path = find_file(name, file)
    return json.loads(Path(path).read_text("utf-8")) if path else None


def load_tokenizer(name: str) -> Any:
    """None if the checkpoint has none that the `tokenizers` package runs."""
    if not any(
        find_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
    ):
        return None  # transformers would make one up, with an empty vocabulary
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (ImportError, ValueError):
        return None
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") else None
