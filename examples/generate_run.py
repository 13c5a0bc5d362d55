"""Generate text from what generate_export.py saved. It needs tokenizers, NumPy and drypoint-runtime.

python examples/generate_run.py smollm "Why is the sky blue?"
"""

import argparse
import json
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

from drypoint import runtime


def generate(model, prompt, count, end=None):
    """Up to `count` tokens, each the likeliest. One program reads the prompt at once, and then each new token."""
    model.reset()  # empties the cache
    tokens = prompt
    for _ in range(count):
        tokens = [int(model([tokens]).argmax())]
        if tokens[0] == end:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    options = parser.parse_args()

    settings = json.loads((options.folder / "settings.json").read_text())
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
    prompt = tokenizer.encode(settings["template"].replace("{prompt}", options.prompt), add_special_tokens=False).ids
    if not 0 < len(prompt) < settings["capacity"]:
        parser.error(f"the prompt has {len(prompt)} tokens, but must have from 1 to {settings['capacity'] - 1}")
    model = runtime.load(options.folder / "model.dry")

    start, tokens, shown = time.perf_counter(), [], 0
    for token in generate(model, prompt, min(options.tokens, settings["capacity"] - len(prompt)), settings["end"]):
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may take several tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    print(f"{len(tokens)} tokens at {len(tokens) / (time.perf_counter() - start):.1f} a second", file=sys.stderr)


if __name__ == "__main__":
    main()
