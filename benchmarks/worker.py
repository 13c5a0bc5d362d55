"""One engine on one workload, in a process of its own. Each line of input names a method, and is answered in JSON."""

import json
import os
import sys
import time
from collections import deque

import numpy as np

from benchmarks import engines, suite


def memory(field, file="status"):
    """In MiB. `VmHWM` is the peak; `ru_maxrss` would start from the parent process's."""
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def seconds_of(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


class Session:
    def __init__(self, engine, workload, folder, threads):
        self.engine, self.workload, self.threads = engine, workload, int(threads)
        self.training = workload in suite.TRAINING
        self.path = lambda name: os.path.join(folder, name)
        if engine in suite.FILES:
            self.inputs = [np.load(self.path(name)) for name in sorted(os.listdir(folder)) if name.startswith("input")]
        else:
            from benchmarks.workloads import load

            self.subject, self.inputs = load(workload, self.threads)
            if engine == "drypoint-bf16":
                self.subject.bfloat16()

    def ready(self):
        return True

    # For the one process that prepares a workload for the others

    def write_expected(self):
        for number, x in enumerate(self.inputs):
            np.save(self.path(f"input{number}.npy"), x.numpy())
        results = [self.subject(*self.inputs) for _ in range(suite.STEPS if self.training else 1)]
        np.save(self.path("expected.npy"), np.stack(results))

    def write_file(self, name):
        import torch

        import drypoint

        if name.endswith(".onnx"):
            torch.onnx.export(self.subject, self.inputs, self.path(name), verbose=False)
        else:
            drypoint.save(engines.export(self.subject, self.inputs, symbolic=True), self.path(name))

    def time_export(self):
        """Seconds for a repeated export: the least of several, which alternate."""
        import torch

        exports = {"drypoint": lambda *args: engines.export(*args, symbolic=False), "torch.export": torch.export.export}
        rounds = [[seconds_of(f, self.subject, self.inputs) for f in exports.values()] for _ in range(6)]
        return dict(zip(exports, map(min, zip(*rounds[1:]))))

    # For the others

    def start(self, calls):
        """Seconds from a cold cache to the last of `calls` results."""
        start = time.perf_counter()
        if self.engine in suite.FILES:
            self.call = engines.FROM_FILE[self.engine](self.path(suite.FILES[self.engine]), self.threads)
        else:
            self.call = engines.WITH_TORCH[self.engine](self.subject, self.inputs)
        self.results = deque((self.call(*self.inputs) for _ in range(calls)), None if self.training else 1)
        return time.perf_counter() - start

    def error(self):
        """The largest difference in a loss; the share of tokens that differ; else relative to the largest value."""
        expected = np.load(self.path("expected.npy"))
        if self.training:
            losses = [*self.results, *(self.call(*self.inputs) for _ in range(suite.STEPS - len(self.results)))]
            return float(np.abs(np.stack(losses) - expected).max())
        found = self.results.pop()
        if self.workload == "smollm2_bf16":  # one token that rounds the other way changes all that follow
            return self.subject.shortfall(self.inputs[0], found)
        if self.workload in suite.GENERATION:
            return float((found.numpy() != expected).mean())
        found = found if isinstance(found, np.ndarray) else found.float().numpy()
        return float(np.abs(found - expected).max() / np.abs(expected).max())

    def time(self, seconds):
        """The median call, in milliseconds."""
        call, inputs, clock, times = self.call, self.inputs, time.perf_counter, []
        end = clock() + seconds
        while clock() < end:
            start = clock()
            call(*inputs)
            times.append(clock() - start)
        return float(np.median(times[1:] or times)) * 1e3  # the first finds the CPU's caches full of another engine

    def peak(self):
        return memory("VmHWM")

    def proportional_memory(self):
        """Pages shared with other processes count in part."""
        return memory("Pss", "smaps_rollup")

    def recordings(self):
        import drypoint

        report = drypoint.explain(self.subject.model.forward if self.workload in suite.GENERATION else self.call)
        if report.torch_ops or report.graph_breaks or not report.compiled_calls:
            raise RuntimeError(f"not wholly native:\n{report}")
        return report.recordings


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print; only answers may reach the pipe
    session = Session(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(session, method)(*arguments)}
        except Exception:
            import traceback

            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
