"""Time each workload on each engine, in alternating rounds, and print Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.worker import ONNX_ENGINES, TORCH_ENGINES
from benchmarks.workloads import INFERENCE

ENGINES = [*TORCH_ENGINES, *ONNX_ENGINES]
FAST_ENGINES = ["eager", "drypoint", "drypoint-frozen"]
TOLERANCE = 1e-4
SETTLE_SECONDS = 0.1  # lets the last engine's thread pool stop spinning


class WorkerFailed(Exception):
    pass


class Worker:
    """A `benchmarks.worker` process whose caches start empty."""

    def __init__(self, engine, workload, folder, threads):
        cache = tempfile.mkdtemp(dir=folder)
        self.name, self.log = f"{engine} on {workload}", Path(cache, "log")
        env = os.environ | dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR"), cache)
        command = [sys.executable, "-m", "benchmarks.worker", engine, workload, folder, str(threads)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env, text=True
            )
        self.setup = self._answer()["setup"]

    def _answer(self):
        line = self.process.stdout.readline()
        if not line:
            self.close()
            raise WorkerFailed(f"{self.name} failed:\n{self.log.read_text()[-2000:]}")
        return json.loads(line)

    def ask(self, request):
        time.sleep(SETTLE_SECONDS)
        print(request, file=self.process.stdin, flush=True)
        return self._answer()

    def close(self):
        self.process.kill()
        self.process.wait()


def measure(workload, engines, threads, rounds, seconds):
    """Each engine's figures. An engine that fails to start is reported and left out."""
    workers = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            onnx = any(engine in ONNX_ENGINES for engine in engines)
            exporter = Worker("prepare-onnx" if onnx else "prepare", workload, folder, threads)
            exporter.close()
            for engine in engines:
                try:
                    workers[engine] = Worker(engine, workload, folder, threads)
                except WorkerFailed as error:
                    print(error, file=sys.stderr)
            medians = [{engine: worker.ask(seconds) for engine, worker in workers.items()} for _ in range(rounds)]
            return {
                engine: {
                    "call": statistics.median(row[engine] for row in medians) * 1e3,
                    "setup": worker.setup + (exporter.setup if engine in ONNX_ENGINES else 0),
                    **worker.ask("finish"),
                }
                for engine, worker in workers.items()
            }
        finally:
            for worker in workers.values():
                worker.close()


def table(title, results, engines, cell):
    print(f"\n{title}\n\n| workload | {' | '.join(engines)} |\n|---|{'--:|' * len(engines)}")
    for workload, row in results.items():
        print(f"| {workload} | {' | '.join(cell(row, e) if e in row else 'failed' for e in engines)} |")


def report(results, engines):
    table("Median call, ms", results, engines, lambda row, e: f"{row[e]['call']:.4g}")
    if all("drypoint" in row for row in results.values()):
        title, others = "Drypoint's speed as a multiple of each engine's", [e for e in engines if e != "drypoint"]
        table(title, results, others, lambda row, e: f"{row[e]['call'] / row['drypoint']['call']:.2f}")
    table("Time to the third result from a cold cache, s", results, engines, lambda row, e: f"{row[e]['setup']:.2f}")
    table("Peak memory, MiB", results, engines, lambda row, e: f"{row[e]['peak']:.0f}")
    table("Largest error, over eager's largest value", results, engines, lambda row, e: f"{row[e]['error']:.0e}")


def names_from(known):
    def parse(text):
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--workloads", type=names_from(INFERENCE), default=list(INFERENCE), help="comma-separated")
    parser.add_argument("--engines", type=names_from(ENGINES), default=ENGINES, help="comma-separated")
    parser.add_argument("--fast", action="store_true", help="skip the peers, which are slow to set up")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.4, help="of calls, for each engine in each round")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    engines = [engine for engine in args.engines if not args.fast or engine in FAST_ENGINES]
    results = {}
    for workload in args.workloads:
        print(f"{workload} ...", file=sys.stderr)
        try:
            results[workload] = measure(workload, engines, args.threads, args.rounds, args.seconds)
        except WorkerFailed as error:
            print(error, file=sys.stderr)
            results[workload] = {}
    report(results, engines)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    bad = [(w, e) for w, row in results.items() for e in engines if not (e in row and row[e]["error"] <= TOLERANCE)]
    if bad:
        sys.exit("Failed, or disagreed with eager: " + ", ".join(f"{e} on {w}" for w, e in bad))


if __name__ == "__main__":
    main()
