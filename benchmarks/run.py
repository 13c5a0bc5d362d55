"""Time each workload on each engine, each in its own process and in alternating rounds, and print Markdown tables."""

import argparse
import compileall
import contextlib
import importlib.util
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report, suite

SETTLE_SECONDS = 0.1  # lets the last engine's thread pool stop spinning
PATIENCE_SECONDS = 300  # for one answer of a worker


class WorkerFailed(Exception):
    pass


class Worker:
    """A `benchmarks.worker` process whose caches start empty. Calling it calls a method of its `Session`."""

    def __init__(self, engine, workload, folder, threads):
        cache = tempfile.mkdtemp(dir=folder)
        self.name, self.log = f"{engine} on {workload}", Path(cache, "log")
        caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "DRYPOINT_CACHE_DIR"), cache)
        environment = os.environ | caches | suite.ENVIRONMENTS.get(engine, {})
        command = [sys.executable, "-m", "benchmarks.worker", engine, workload, folder, str(threads)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, bufsize=0
            )

    def __call__(self, *request):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]:
            self.process.kill()
            raise WorkerFailed(f"{self.name} gave no answer in {PATIENCE_SECONDS} s")
        line = self.process.stdout.readline()
        answer = json.loads(line) if line else {"error": self.log.read_text()}
        if "error" in answer:
            raise WorkerFailed(f"{self.name} failed:\n{answer['error'][-2000:]}")
        return answer["value"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()


class Run:
    """The figures so far. A failure is noted, and costs only what depended on it."""

    def __init__(self, options):
        self.options = options
        self.results = {"machine": report.machine(options.threads), "workloads": {}, "export": {}, "start-up": {}}
        self.failures = self.results["failures"] = []

    @contextlib.contextmanager
    def attempt(self, what):
        try:
            yield
        except WorkerFailed as error:
            print(error, file=sys.stderr)
            self.failures.append(what)

    def measure(self, workload):
        engines = [engine for engine in self.options.engines if workload in suite.ENGINES[engine]]
        if not engines:
            return
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes, self.attempt(workload):

            def spawn(engine):
                return processes.enter_context(Worker(engine, workload, folder, self.options.threads))

            # Models load side by side. Nothing is timed until all are ready.
            preparer = spawn("eager")
            workers = {engine: spawn(engine) for engine in engines if engine not in suite.FILES}
            preparer("write_expected")
            if any(suite.judged_on_samples(workload, engine) for engine in engines):
                preparer("write_samples")
            for file in sorted({suite.FILES[engine] for engine in engines if engine in suite.FILES}):
                with self.attempt(f"{file} of {workload}"):
                    preparer("write_file", file)
                    workers |= {engine: spawn(engine) for engine in engines if suite.FILES.get(engine) == file}
            for worker in workers.values():
                with contextlib.suppress(WorkerFailed):  # reported below
                    worker("ready")
            self.compare(workload, workers)
            if "export-static" in engines:
                with self.attempt(f"export of {workload}"):
                    self.results["export"][workload] = preparer("time_export")
            starting = [engine for engine in suite.START_UP.get(workload, ()) if engine in workers]
            if len(starting) > 1:
                self.start_up(workload, starting, spawn)

    def compare(self, workload, workers):
        rows, calls = {}, 1 if workload in suite.GENERATION else 3
        for engine, worker in workers.items():
            with self.attempt(f"{engine} on {workload}"):
                judge = "error_on_samples" if suite.judged_on_samples(workload, engine) else "error"
                row = {"setup": worker("start", calls), "peak": worker("peak"), "error": worker(judge), "rounds": []}
                if not row["error"] <= suite.tolerance(workload, engine):
                    raise WorkerFailed(f"{worker.name} disagrees with eager: the error is {row['error']:.1e}")
                rows[engine] = row
        for _ in range(self.options.rounds):
            for engine in list(rows):
                time.sleep(SETTLE_SECONDS)
                row = rows.pop(engine)
                with self.attempt(f"{engine} on {workload}"):
                    row["rounds"].append(workers[engine]("time", self.options.seconds))
                    rows[engine] = row
        for engine, row in rows.items():
            row["call"] = statistics.median(row["rounds"])
            if engine.startswith("drypoint"):
                with self.attempt(f"{engine} on {workload}"):
                    row["recordings"] = workers[engine]("recordings")
        self.results["workloads"][workload] = rows

    def start_up(self, workload, engines, spawn):
        """From the start of a process to its first result. Meanwhile other processes have the same file open."""
        trials = {engine: [] for engine in engines}
        for engine in engines * self.options.rounds:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            with spawn(engine) as worker:
                worker("first_result")
                trials[engine].append((time.perf_counter() - start, worker("peak"), worker("proportional_memory")))
        for engine, found in trials.items():
            self.results["start-up"][f"{engine} on {workload}"] = dict(
                zip(("seconds", "peak", "share"), map(statistics.median, zip(*found)))
            )


def names_from(known):
    def parse(text):
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    for name, known in (("--workloads", suite.WORKLOADS), ("--engines", list(suite.ENGINES))):
        parser.add_argument(name, type=names_from(known), help=f"comma-separated, of {', '.join(known)}")
    parser.add_argument("--fast", action="store_true", help=f"only {', '.join(suite.FAST_ENGINES)}")
    parser.add_argument("--precision", action="store_true", help="the integer precisions and their peers")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, help="15, or 7 with --precision")
    parser.add_argument("--seconds", type=float, default=0.2, help="of calls, for each engine in each round")
    parser.add_argument("--json", type=Path, help="write the figures here after each workload, for benchmarks.report")
    parser.add_argument("--svg", type=Path, help="write a chart here")
    parser.set_defaults(**suite.PRECISION_RUN if parser.parse_args().precision else suite.FLOAT_RUN)
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.seconds) <= 0:
        parser.error("threads, rounds and seconds must be positive")
    options.engines = [engine for engine in options.engines if not options.fast or engine in suite.FAST_ENGINES]
    # pip has done this for the peers. From a checkout, each process might otherwise compile our source anew.
    for package in ("drypoint", "benchmarks"):
        compileall.compile_dir(Path(importlib.util.find_spec(package).origin).parent, quiet=2)
    run = Run(options)
    for workload in options.workloads:
        print(f"{time.strftime('%H:%M:%S')} {workload} ...", file=sys.stderr)
        run.measure(workload)
        if options.json:
            options.json.write_text(json.dumps(run.results, indent=1))
    print(report.markdown(run.results))
    if options.svg:
        options.svg.write_text(report.chart(run.results["workloads"]))
    sys.exit(1 if run.failures else 0)


if __name__ == "__main__":
    main()
