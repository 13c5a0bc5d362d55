"""Fine-tune MiniLM with AdamW and warm-up on batches of varying length, eagerly and then compiled.

    python examples/finetune_minilm.py

It needs transformers, and downloads the model (90 MB).
"""

import argparse
import random
import statistics
import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import drypoint

SUBJECTS = ["the film", "this book", "our dinner", "the hotel room", "her latest album", "the second half of the play"]
VERDICTS = [["dull", "awful", "a waste of time", "badly made"], ["lovely", "superb", "worth every minute", "well made"]]
ASIDES = ["to be honest", "as my sister had told me", "at least on a rainy evening", "whatever the papers may say"]


def reviews(count, chance):
    """Made-up sentences with their labels. Put your own data here."""
    labels = [chance.randrange(2) for _ in range(count)]
    texts = [f"{chance.choice(SUBJECTS)} was {chance.choice(VERDICTS[label])}" for label in labels]
    most = chance.randrange(len(ASIDES)) + 1
    return [", ".join([text, *chance.sample(ASIDES, chance.randint(0, most))]) for text in texts], torch.tensor(labels)


def train(name, batches, compiled):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, len(batches) // 5, len(batches))

    def step(inputs, labels):
        optimizer.zero_grad()
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    if compiled:
        step = drypoint.compile(step)
    losses, seconds = [], []
    for inputs, labels in batches:
        start = time.perf_counter()
        losses.append(step(inputs, labels).item())
        scheduler.step()
        seconds.append(time.perf_counter() - start)
    typical = statistics.median(seconds[len(seconds) // 2 :])
    print(
        f"{'compiled' if compiled else 'eager':8}  loss {losses[0]:.4f} -> {losses[-1]:.4f}"
        f"  {typical * 1e3:.1f} ms a step  {sum(seconds):.1f} s in all"
    )
    return typical, step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    tokenizer, chance = AutoTokenizer.from_pretrained(options.model), random.Random(0)
    data = [reviews(16, chance) for _ in range(options.steps)]
    batches = [(dict(tokenizer(texts, padding=True, return_tensors="pt")), labels) for texts, labels in data]
    eager, _ = train(options.model, batches, compiled=False)
    fast, step = train(options.model, batches, compiled=True)
    report, lengths = drypoint.explain(step), {inputs["input_ids"].shape[1] for inputs, _ in batches}
    print(f"{eager / fast:.1f} times eager's speed; {report.recordings} recordings for {len(lengths)} lengths")


if __name__ == "__main__":
    main()
