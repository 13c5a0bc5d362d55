"""How recordings, memory and compile time grow: `python -m benchmarks.scaling [NAME ...]`, each in its own process."""

import argparse
import statistics
import subprocess
import sys
import time
import warnings

import torch

import drypoint
from benchmarks import suite, workloads
from benchmarks.worker import memory, seconds_of


def sizes():
    """Recordings of MiniLM over 100 different sizes."""
    model, _ = workloads.load("minilm_1x32", torch.get_num_threads())
    fast = drypoint.compile(model, fullgraph=True)
    for number in torch.randperm(8 * 48)[:100].tolist():
        ids = torch.randint(1000, 20000, (1 + number % 8, 1 + number // 8))
        mask = (torch.arange(ids.shape[1]) <= torch.randint(ids.shape[1], (len(ids), 1))).long()
        found = fast(ids, mask)
    torch.testing.assert_close(found, model(ids, mask), rtol=0, atol=1e-4)
    print(f"MiniLM at 100 sizes: {drypoint.explain(fast).recordings} recordings")


def schedules():
    """Recordings of each training step under OneCycleLR, and then its growth in memory."""
    for name in suite.SMALL_TRAINING:
        step, inputs = workloads.load(name, torch.get_num_threads())
        fast = drypoint.compile(step, fullgraph=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(step.optimizer, step.optimizer.defaults["lr"], total_steps=200)
        for _ in range(200):
            fast(*inputs)
            schedule.step()
        recordings, before = drypoint.explain(fast).recordings, memory("VmRSS")
        for _ in range(2000):
            fast(*inputs)
        print(f"{name}: {recordings} recordings in 200 steps; {memory('VmRSS') - before:+.1f} MiB over 2000 more")


def unsettled():
    """The speed of calls that never match an earlier one, once Drypoint has given up on them."""

    def renamed(x, name):
        return {name: x.sin().sum()}

    def branching(x, name):
        for value in torch.rand(24):
            x = x.sin() if value < 0.5 else x.cos()
        return x

    def with_model(x, name):
        return {name: model(x)}

    model, (x,) = workloads.load("policy_mlp", torch.get_num_threads())
    for function in (renamed, branching, with_model):
        fast = drypoint.compile(function)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            times = [[seconds_of(f, x, f"call {n}") for f in (function, fast)] for n in range(4000)]
        eager, ours = map(statistics.median, zip(*times[1000:]))
        figures = f"{ours * 1e6:.1f} us against eager's {eager * 1e6:.1f}, {ours / eager:.2f} of its time"
        print(f"{function.__name__}: {figures}; {drypoint.explain(fast).recordings} recordings, {len(caught)} warning")


def llama():
    """Tracing and summarising a Llama of 70 billion parameters, on the meta device."""
    transformers = workloads.transformers()
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    for layers in (1, 20, 40, 80):
        with torch.device("meta"):
            config = transformers.LlamaConfig(**shape, num_hidden_layers=layers, vocab_size=128256, use_cache=False)
            model, ids = transformers.LlamaForCausalLM(config), torch.zeros(1, 2048, dtype=torch.long)
        start = time.perf_counter()
        str(drypoint.trace(model, {"input_ids": ids}).summary())
        print(f"Llama of {layers} layers: {time.perf_counter() - start:.1f} s, peak {memory('VmHWM'):.0f} MiB")


def nodes():
    """Tracing and summarising a long graph."""

    def chain(x, count):
        for _ in range(count // 2):
            x = x.sin() + x
        return x

    def summarise(count):
        str(drypoint.trace(chain, {"x": torch.empty(8, device="meta")}, {"count": count}).summary())

    for count in (1000, 25_000, 50_000, 100_000):
        print(f"{count} nodes: {seconds_of(summarise, count):.1f} s, peak {memory('VmHWM'):.0f} MiB")


def main():
    known = {function.__name__: function for function in (sizes, schedules, unsettled, llama, nodes)}
    listing = "\n".join(f"  {name:11}{function.__doc__}" for name, function in known.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(known))
    names = parser.parse_args().names
    if unknown := set(names) - known.keys():
        parser.error(f"{', '.join(sorted(unknown))}: not one of {', '.join(known)}")
    if len(names) == 1:
        known[names[0]]()
    else:
        sys.exit(max(subprocess.call([sys.executable, "-m", "benchmarks.scaling", name]) != 0 for name in names))


if __name__ == "__main__":
    main()
