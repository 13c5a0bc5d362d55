"""Workloads for side-by-side timing. Each builder returns (callable, inputs), in float32 unless its name says not."""

from functools import partial
from importlib import import_module
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import samples
from benchmarks.suite import LANGUAGE_MODEL, PROMPT_TOKENS, RANDOM_WEIGHTS, TOKENS, TRAINING


class First(nn.Module):
    """A Hugging Face model as a tensor-in, tensor-out module."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, a, b=None):
        return self.model(**dict(zip(self.names, (a, b))), **self.fixed)[0]


def transformers():
    """Imported on demand, so that the small workloads do not carry its memory."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _hub(kind, name, dtype=torch.float32):
    return getattr(transformers(), kind).from_pretrained(name, dtype=dtype).eval()


def samples_of(subject, count, calibration=False):
    """Real inputs for the callable of a hub workload. Without `calibration`, the first are those that are timed."""
    return list(islice(subject.samples(calibration), count))


def _with_samples(subject, source):
    subject.samples = source
    return subject, samples_of(subject, 1)[0]


def _text(name, batch, length, kind="AutoModel", **fixed):
    model = First(_hub(kind, name), ("input_ids", "attention_mask"), **fixed).eval()
    return _with_samples(model, partial(samples.text, name, batch, length))


def _image(name, mean, deviation):
    model = First(_hub("AutoModelForImageClassification", name), ("pixel_values",)).eval()
    return _with_samples(model, partial(samples.photographs, mean, deviation))


def minilm_1x32():
    return _text("sentence-transformers/all-MiniLM-L6-v2", 1, 32)


def minilm_8x128():
    return _text("sentence-transformers/all-MiniLM-L6-v2", 8, 128)


def bert_1x128():
    return _text("google-bert/bert-base-uncased", 1, 128)


def distilgpt2_1x128():
    return _text("distilbert/distilgpt2", 1, 128, "AutoModelForCausalLM", use_cache=False)


def resnet50():
    return _image("microsoft/resnet-50", mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))


def vit():
    return _image("google/vit-base-patch16-224", mean=0.5, deviation=0.5)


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


def lstm_loop():
    return CellLoop().eval(), (torch.randn(32, 4, 32),)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.before_attention, self.before_mlp, self.heads = nn.LayerNorm(width), nn.LayerNorm(width), heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.before_attention(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.before_mlp(x))


def training_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    step.optimizer = optimizer
    return step


def train_mlp():
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return training_step(net, torch.optim.Adam(net.parameters(), 1e-3)), (torch.randn(64, 64), torch.randint(10, (64,)))


def train_gpt():
    net = nn.Sequential(
        nn.Embedding(256, 128), *[Block(128, 4) for _ in range(4)], nn.LayerNorm(128), nn.Linear(128, 256)
    )
    ids = torch.randint(256, (12, 65))
    return training_step(net, torch.optim.AdamW(net.parameters(), 1e-3)), (ids[:, :-1].clone(), ids[:, 1:].clone())


def train_cnn():
    def stage(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    net = nn.Sequential(*stage(3, 32), *stage(32, 64), *stage(64, 128), nn.Flatten(), nn.Linear(2048, 10))
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    return training_step(net, optimizer), (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def _generation(dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = _hub("AutoModelForCausalLM", name, dtype)
    question = [{"role": "user", "content": "Explain how a compiler works, step by step."}]
    prompt = (
        transformers()
        .AutoTokenizer.from_pretrained(name)
        .apply_chat_template(question, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    )

    def generate(ids, mask):
        tokens = model.generate(ids, attention_mask=mask, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        return tokens[0, -TOKENS:]

    def shortfall(ids, tokens):
        """How far the worst of `tokens` scores below eager's choice after the same text, over the largest score."""
        scores = type(model).forward(model, torch.cat([ids, tokens[None, :-1]], 1)).logits[0, -TOKENS:].float()
        largest = scores.abs().max()
        scores[:, model.generation_config.eos_token_id] = -torch.inf
        return float((scores.amax(1) - scores[range(TOKENS), tokens]).max() / largest)

    generate.model, generate.shortfall = model, shortfall
    return generate, (prompt["input_ids"], prompt["attention_mask"])


def smollm2():
    return _generation(torch.float32)


def smollm2_bf16():
    return _generation(torch.bfloat16)


def _language(prompt_tokens, new_tokens):
    model = _hub("AutoModelForCausalLM", LANGUAGE_MODEL)

    def generate(prompt, continuation, **options):
        """As many tokens as `continuation` has, chosen greedily."""
        count = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **count, **options)

    def scores(prompt, continuation):
        """The logits of each step when it is made to choose `continuation`; for one step, of the whole prompt."""
        if new_tokens == 1:
            return model(prompt, use_cache=False).logits
        forced = {"prefix_allowed_tokens_fn": lambda row, ids: [int(continuation[0, len(ids) - prompt_tokens])]}
        result = generate(prompt, continuation, output_logits=True, return_dict_in_generate=True, **forced)
        return torch.stack(result.logits, 1)

    def reference(prompt, continuation):
        """What `scores` gives, from one pass over the whole text."""
        logits = model(torch.cat([prompt, continuation[:, :-1]], 1), use_cache=False).logits
        return logits if new_tokens == 1 else logits[:, -new_tokens:]

    generate.model, generate.scores, generate.reference = model, scores, reference
    return _with_samples(generate, partial(samples.prompts, LANGUAGE_MODEL, prompt_tokens, new_tokens))


def smollm2_360m_decode():
    return _language(4, TOKENS)


def smollm2_360m_prompt():
    return _language(PROMPT_TOKENS, 1)


def load(name, threads):
    torch.set_num_threads(threads)
    torch.set_grad_enabled(name in TRAINING)
    torch.manual_seed(0)
    return getattr(import_module("benchmarks.architectures" if name in RANDOM_WEIGHTS else __name__), name)()
