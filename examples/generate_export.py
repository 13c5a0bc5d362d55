"""Save a language model with a fixed-size cache, in a folder that generate_run.py runs without PyTorch.

python examples/generate_export.py smollm
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import drypoint


class Decoder(torch.nn.Module):
    """Takes the next tokens, one or many, and gives the logits of the one after them. The cache is its state."""

    def __init__(self, model, capacity):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=capacity)
        with torch.no_grad():
            self(torch.zeros(1, 1, dtype=torch.int64))  # the cache makes its tensors at the first call
        self.cache.reset()

    def forward(self, input_ids):
        return self.model(input_ids, cache=self.cache, use_cache=True, logits_to_keep=1).logits[0, -1]


def export(name, folder, capacity=512, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    length = drypoint.Dim("length", max=capacity)
    example = torch.zeros(1, 2, dtype=torch.int64)
    program = drypoint.export(Decoder(model, capacity), (example,), dynamic_shapes=({1: length},))

    folder.mkdir(parents=True, exist_ok=True)
    drypoint.save(program, folder / "model.dry")
    tokenizer, template = transformers.AutoTokenizer.from_pretrained(name), "{prompt}"
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": template}]
        template = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    settings = {"capacity": capacity, "template": template, "end": tokenizer.eos_token_id}
    (folder / "settings.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--capacity", type=int, default=512, help="the most tokens in a prompt and its answer")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    export(options.model, options.folder, options.capacity, getattr(torch, options.dtype))
    print(f'Wrote {options.folder}. Run it with: python examples/generate_run.py {options.folder} "A question?"')
