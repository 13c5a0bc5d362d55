"""Workloads for side-by-side timing. Each builder returns (callable, inputs) in float32."""

import torch
from torch import nn

INFERENCE = {}


def _inference(build):
    INFERENCE[build.__name__] = build
    return build


class First(nn.Module):
    """A Hugging Face model as a tensor-in, tensor-out module."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, a, b=None):
        return self.model(**dict(zip(self.names, (a, b))), **self.fixed)[0]


def _hub(kind, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def _text(name, batch, length, kind="AutoModel", **fixed):
    ids = torch.randint(1000, 20000, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, length - length // 8 :] = 0
    return First(_hub(kind, name), ("input_ids", "attention_mask"), **fixed).eval(), (ids, mask)


def _image(name):
    model = _hub("AutoModelForImageClassification", name)
    return First(model, ("pixel_values",)).eval(), (torch.randn(1, 3, 224, 224),)


@_inference
def minilm_1x32():
    return _text("sentence-transformers/all-MiniLM-L6-v2", 1, 32)


@_inference
def minilm_8x128():
    return _text("sentence-transformers/all-MiniLM-L6-v2", 8, 128)


@_inference
def bert_1x128():
    return _text("google-bert/bert-base-uncased", 1, 128)


@_inference
def distilgpt2_1x128():
    return _text("distilbert/distilgpt2", 1, 128, "AutoModelForCausalLM", use_cache=False)


@_inference
def resnet50():
    return _image("microsoft/resnet-50")


@_inference
def vit():
    return _image("google/vit-base-patch16-224")


@_inference
def policy_mlp():
    net = nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    return net.eval(), (torch.randn(1, 24),)


class CellLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.x, self.h = nn.Linear(32, 256), nn.Linear(64, 256)

    def forward(self, xs):
        h = c = xs.new_zeros(xs.shape[1], 64)
        for x in xs.unbind(0):
            i, f, g, o = (self.x(x) + self.h(h)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


@_inference
def lstm_loop():
    return CellLoop().eval(), (torch.randn(32, 4, 32),)
