"""Save a sentence-embedding model, pooling included, in a folder that embeddings_serve.py runs without PyTorch.

python examples/embeddings_export.py minilm
"""

import argparse
from pathlib import Path

import torch
import transformers

import drypoint


class Embedder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1), dim=-1)


def export(name, folder, max_length=256):
    model = Embedder(transformers.AutoModel.from_pretrained(name, dtype=torch.float32)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    example = tokenizer(["An example.", "Another one, which is longer."], padding=True, return_tensors="pt")
    sizes = {0: drypoint.Dim("batch"), 1: drypoint.Dim("length", max=max_length)}
    program = drypoint.export(model, (example.input_ids, example.attention_mask), dynamic_shapes=(sizes, sizes))

    folder.mkdir(parents=True, exist_ok=True)
    drypoint.save(program, folder / "model.dry")
    splitter = tokenizer.backend_tokenizer
    splitter.enable_truncation(max_length)
    splitter.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    splitter.save(str(folder / "tokenizer.json"))
    vocabulary = splitter.get_vocab()  # for embeddings.c
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(vocabulary, key=vocabulary.get)), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-length", type=int, default=256, help="in tokens; longer sentences are cut")
    options = parser.parse_args()
    export(options.model, options.folder, options.max_length)
    print(f"Wrote {options.folder}. Serve it with: python examples/embeddings_serve.py {options.folder}")
