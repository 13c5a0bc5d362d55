"""One engine on one workload, in a process of its own. Each line of input names a method, and is answered in JSON."""

import json
import os
import subprocess
import sys
import time
from collections import deque

import numpy as np

from benchmarks import convert, engines, suite


def memory(field, file="status"):
    """In MiB. `VmHWM` is the peak; `ru_maxrss` would start from the parent process's."""
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def seconds_of(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def relative_l2(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def mean_kl(found, expected):
    """The mean KL divergence of the distributions that rows of logits give, weighted by the expected ones."""

    def log_softmax(row):
        row = row.astype(np.float64) - row.max()
        return row - np.log(np.exp(row).sum())

    rows = zip(map(log_softmax, found), map(log_softmax, expected), strict=True)
    return float(np.mean([(np.exp(right) * (right - got)).sum() for got, right in rows]))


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
        if self.workload not in suite.LANGUAGE:
            results = [self.subject(*self.inputs) for _ in range(suite.STEPS if self.training else 1)]
            np.save(self.path("expected.npy"), np.stack(results))

    def write_samples(self):
        from benchmarks.workloads import samples_of

        samples = samples_of(self.subject, suite.SAMPLES[self.workload])
        np.savez(self.path("samples.npz"), *map(np.stack, zip(*samples)))
        call = self.subject.reference if self.workload in suite.LANGUAGE else self.subject
        np.save(self.path("reference.npy"), self._rows(call, samples))

    def _rows(self, call, samples):
        """The results for all of `samples`, as a row for each token or image. Padding has none."""
        rows = []
        for sample in samples:
            result = np.array(np.asarray(call(*sample)))  # a copy, since OpenVINO writes each result over the last
            if self.workload in suite.HUB and len(sample) == 2:
                result = result[np.asarray(sample[1]) == 1]
            rows.append(result.reshape(-1, result.shape[-1]))
        return np.concatenate(rows)

    def write_file(self, name):
        import drypoint

        if name in convert.WRITERS:
            convert.make(self.workload, name, self.subject, self.inputs)
        elif self.workload in suite.LANGUAGE:
            command = [sys.executable, "-m", "drypoint", "export", f"hf:{suite.LANGUAGE_MODEL}", "--task", "generate"]
            subprocess.run([*command, "--precision", name.removesuffix(".dry"), "-o", self.path(name)], check=True)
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
        if name := suite.FILES.get(self.engine):
            path = str(convert.path(self.workload, name)) if name in convert.WRITERS else self.path(name)
            self.call = engines.FROM_FILE[self.engine](path, self.threads)
        else:
            self.call = engines.WITH_TORCH[self.engine](self.subject, self.inputs)
        self.results = deque((self.call(*self.inputs) for _ in range(calls)), None if self.training else 1)
        return time.perf_counter() - start

    def first_result(self):
        if self.workload in suite.LANGUAGE:
            self.inputs[1] = self.inputs[1][:, :1]
        return self.start(1)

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

    def error_on_samples(self):
        """The mean KL divergence from eager for a language model, and else the relative L2 error."""
        samples = list(zip(*np.load(self.path("samples.npz")).values()))
        if self.engine not in suite.FILES:
            import torch

            samples = [tuple(map(torch.tensor, sample)) for sample in samples]
        found = self._rows(self.call.scores if self.workload in suite.LANGUAGE else self.call, samples)
        measure = mean_kl if self.workload in suite.JUDGED_BY_KL else relative_l2
        return measure(found, np.load(self.path("reference.npy"), mmap_mode="r"))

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

        generates = self.workload in suite.GENERATION + suite.LANGUAGE
        report = drypoint.explain(self.subject.model.forward if generates else self.call)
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
