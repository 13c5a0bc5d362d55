"""Run the recipes of docs/libraries.md on small models, and compare each with eager.

    python -m tools.recipes [HEADING...]

Each needs its library. That of sentence-transformers downloads all-MiniLM-L6-v2.
"""

import re
import sys
import tempfile
import types
from unittest import mock

import torch

import drypoint
from drypoint.jit import api
from tests.helpers import ROOT, assert_native, assert_same, snapshot

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def for_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    sentences = ["a cat " * (1 + number % 7) for number in range(130)]
    return {"model": SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), "sentences": sentences}


def for_generate():
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    return {"model": model, "inputs": torch.randint(3, 50, (1, 5))}


def for_trainer():
    import transformers

    return {
        "transformers": transformers,
        "model": transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL)),
        "arguments": transformers.TrainingArguments(tempfile.gettempdir(), save_strategy="no", use_cpu=True),
        "dataset": [{"input_ids": torch.randint(50, (6,)), "labels": row % 2, "unused": 0} for row in range(16)],
    }


def for_trainers_switch():
    return for_trainer() | {"folder": tempfile.mkdtemp()}


def for_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return {"lightning": lightning, "model": Regression(), "loader": torch.utils.data.DataLoader(torch.randn(16, 4), 4)}


def for_timm():
    import timm

    return {"model": timm.create_model("test_resnet"), "images": torch.randn(1, 3, 64, 64), "calls": 2}


def for_diffusers():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks)
    return {"pipeline": diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())}


GIVEN = {
    "sentence-transformers": for_sentence_transformers,
    "generate()": for_generate,
    "Trainer": for_trainer,
    "Trainer's own switch": for_trainers_switch,
    "Lightning": for_lightning,
    "timm": for_timm,
    "diffusers": for_diffusers,
}


def run(heading, compiler):
    """The variables that a recipe leaves, with `compiler` for `drypoint`. Its other lines run `calls` times."""
    page = (ROOT / "docs/libraries.md").read_text()
    compiling, _, rest = re.search(rf"## {re.escape(heading)}\s+```python\n(.*?)```", page, re.S)[1].partition("\n")
    torch.manual_seed(0)
    names = {"torch": torch, "drypoint": compiler, **GIVEN[heading]()}
    if compiler is not drypoint:
        compiling = compiling.replace(', torch_compile_backend="drypoint"', "")
    exec(compiling + "\n" + rest * names.get("calls", 1), names)
    return names


def main():
    for heading in sys.argv[1:] or GIVEN:
        eager = run(heading, types.SimpleNamespace(compile=lambda model, **options: model))
        compiled, compile = [], drypoint.compile

        def keep(*args, compiled=compiled, compile=compile, **kwargs):
            compiled.append(compile(*args, **kwargs))
            return compiled[-1]

        with mock.patch.object(api, "compile", keep):  # which is what Dynamo calls for each of its graphs
            ours = run(heading, drypoint)
        fast = ours["fast"] if "fast" in ours else compiled[-1]
        assert_same(snapshot(ours["result"]), snapshot(eager["result"]))
        assert_native(fast)
        print(f"{heading}: agrees with eager, in {drypoint.explain(fast).compiled_calls} native calls")


if __name__ == "__main__":
    main()
