"""Compare `compile` or `export` with eager on ParityBench, a corpus of modules from 2,000 GitHub projects.

The corpus is strangers' code. Clone jansel/pytorch-jit-paritybench, and run this without a network:

    unshare --map-root-user --net python tools/paritybench.py CLONE/generated --every 3

Each file runs in a process of its own, in a scratch folder. Files that seem to call the shell, delete files or open
sockets are skipped. That guards against accidents only: use a machine that you can throw away.
"""

import argparse
import copy
import gc
import importlib.abc
import importlib.util
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import socket
import sys
import tempfile
import time
import traceback
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

import drypoint

UNSAFE = re.compile(
    r"os\.(system|popen|exec|spawn|remove|unlink|rmdir|kill)|subprocess|shutil|\.unlink\(|cpp_extension|socket|urllib"
    r"|requests\.|load_url|from_url|urlopen|urlretrieve|hub\.load|from_pretrained|init_process_group"
)
STUBBED = {"matplotlib", "pandas", "scipy", "sklearn", "tensorflow", "torchaudio", "torchtext", "torchvision"}
TOLERANCE, WIDE_TOLERANCE, NUDGES = 1e-3, 1e-8, 8
SECONDS, BYTES = 300, 8 << 30  # for one module: processor time, and memory
GOOD = ("native", "whole", "ill-conditioned")


class _Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Every file imports these libraries, and few use them. Asked last, so those that are installed are real."""

    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] in STUBBED else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _support():
    """The module that the corpus's files import. The corpus's own needs a GPU."""

    class Settings(dict):
        def __getattr__(self, name):
            if name not in self:
                raise AttributeError(name)
            return self[name]

    class Activation(torch.nn.ReLU):
        expansion = 1

    def layer(in_features=None, out_features=None, *_, **options):
        return torch.nn.Linear(in_features, out_features, **options) if in_features and out_features else Activation()

    def merge_functionals():
        for one, other in ((torch.functional, torch.nn.functional), (torch.nn.functional, torch.functional)):
            vars(one).update({k: v for k, v in vars(other).items() if k[0].islower() and not hasattr(one, k)})

    return types.SimpleNamespace(
        _mock_config=Settings,
        _mock_layer=layer,
        _paritybench_base=object,
        _fails_compile=lambda: lambda test: test,
        patch_functional=merge_functionals,
    )


def _seed(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _gradients(results, sources):
    """As one vector, because one that is zero in theory holds nothing but rounding errors."""
    results = [x for x in results if isinstance(x, torch.Tensor) and x.grad_fn and x.is_floating_point()]
    if not (results and sources):
        return None
    tangents = [torch.randn(x.shape, dtype=x.dtype) for x in results]
    grads = torch.autograd.grad(results, sources, tangents, materialize_grads=True)
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def _run(function, inputs):
    """The result, the inputs as the call leaves them, and with autograd on, the gradients."""
    args, kwargs = copy.deepcopy(inputs)
    given = pytree.tree_leaves((args, kwargs))
    floats = [x for x in given if isinstance(x, torch.Tensor) and x.is_floating_point() and torch.is_grad_enabled()]
    sources = [x for x in function.parameters() if x.requires_grad] or [x.requires_grad_() for x in floats]
    _seed()
    leaves = pytree.tree_leaves(function(*args, **kwargs))
    leaves += [*given, _gradients(leaves, sources)]
    return [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _error(found, expected):
    """The largest difference in any leaf, over that leaf's largest value."""

    def one(a, b):
        if isinstance(b, float | np.ndarray | np.generic) and type(a) is type(b):
            a, b = torch.as_tensor(a), torch.as_tensor(b)
        if not isinstance(b, torch.Tensor):
            return 0 if type(a) is type(b) and (not isinstance(b, int | str) or a == b) else np.inf
        if not isinstance(a, torch.Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return np.inf
        a, b = (x.to_dense().to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
        gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(np.inf, np.inf))
        return float(gaps.max() / b.abs().nan_to_num(0, 0).max().clamp(min=1e-3)) if b.numel() else 0

    return max(map(one, found, expected), default=0) if len(found) == len(expected) else np.inf


def _sensitivity(model, inputs, expected):
    """How far eager's own result moves when the inputs and weights move by a few rounding errors, one at a time.

    A gradient jumps when one input of a ReLU changes its sign, so one nudge is not enough to tell.
    """

    def nudged(x):
        return x * (1 + 2e-7 * torch.randn_like(x)) if x.is_floating_point() else x

    for number in range(NUDGES):
        _seed(number)
        for weight in model.parameters():
            weight.data = nudged(weight.data)
        yield _error(_run(model, pytree.tree_map_only(torch.Tensor, nudged, inputs)), expected)


def _error_in_float64(model, inputs, options):
    """If rounding is the cause of a difference, it shrinks with the rounding errors."""
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    torch.set_default_dtype(torch.float64)
    try:
        fast, expected = MODES[options.mode](model.double(), inputs)[0], _run(model, inputs)
        return max(_error(_run(fast, inputs), expected) for _ in range(3))
    finally:
        torch.set_default_dtype(torch.float32)


def _compiled(model, inputs):
    fast = drypoint.compile(model, fullgraph=True)

    def torch_ops():
        report = drypoint.explain(fast)
        if not report.compiled_calls:
            raise RuntimeError(f"compiled code never ran: {report}")
        return report.torch_ops

    return fast, torch_ops


def _exported(model, inputs):
    from drypoint.ir.edit import host_calls

    args, kwargs = copy.deepcopy(inputs)
    program = drypoint.export(model, tuple(args), kwargs)
    return program.module(), lambda: sorted({node.attrs["target"] for node in host_calls(program.graph)})


def judge(kind, make_arguments, make_inputs, options):
    """The verdict on one module, and what lies behind it. None if eager is not deterministic, or too slow."""
    try:
        _seed(1)
        args, kwargs = make_arguments()
        model, samples = kind(*args, **kwargs), [make_inputs(), make_inputs()]
        model.train(options.train)
        start, expected = time.process_time(), [_run(model, samples[0])]
        if time.process_time() - start > options.slowest:
            return None
        expected.append(_run(model, samples[1]))
        if any(isinstance(leaf, mock.Mock) for leaf in expected[0]):
            return None
        if any(_error(_run(model, inputs), result) for inputs, result in zip(samples, expected)):
            return None
    except Exception:
        return None
    try:
        fast, torch_ops = MODES[options.mode](model, samples[0])
        error, sample = max((_error(_run(fast, samples[i]), expected[i]), i) for i in (0, 0, 0, 1, 1))
        if error > TOLERANCE:
            moves = _sensitivity(model, samples[sample], expected[sample])
            excused = error < np.inf and any(move > error / 10 for move in moves)
            wide = _error_in_float64(model, samples[sample], options) if excused else np.nan
            verdict = "ill-conditioned" if wide < WIDE_TOLERANCE else "wrong"
            return verdict, [f"error of {error:.1e}; {wide:.0e} in float64"]
        return "whole" if torch_ops() else "native", torch_ops()
    except drypoint.CaptureError as error:
        return "refused", [str(error)]
    except Exception as error:
        return "failed", [
            f"{type(error).__name__}: {error!s:.600}\n{''.join(traceback.format_tb(error.__traceback__)[-3:])}"
        ]


def _expire(*_):
    raise TimeoutError(f"no result in {SECONDS} s")


def _run_file(path, options, pipe):
    if not options.verbose:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    signal.signal(signal.SIGPROF, _expire)
    sys.meta_path.append(_Stubs())
    sys.modules["_paritybench_helpers"] = _support()
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        exec(compile(path.read_text(), path, "exec"), vars(module))
    except Exception:
        return
    for kind, make_arguments, make_inputs, _ in getattr(module, "TESTCASES", ()):
        name = f"{path.stem}:{getattr(kind, '__name__', kind)}"
        if options.only is None or name in options.only:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            pipe.send((name, ("crashed", [])))  # stands unless a verdict follows
            with torch.set_grad_enabled(options.grad):
                pipe.send((name, judge(kind, make_arguments, make_inputs, options)))


def run_file(path, options):
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_run_file, args=(path, options, writer))
    child.start()
    writer.close()
    verdicts = {}
    try:
        while reader.poll(4 * SECONDS):
            verdicts.update([reader.recv()])
    except EOFError:
        pass
    child.kill()
    child.join()
    return {name: verdict for name, verdict in verdicts.items() if verdict}


def summarise(verdicts):
    counts = Counter(verdict for verdict, _ in verdicts.values())
    print(f"\n{len(verdicts)} modules from {len({name.split(':')[0] for name in verdicts})} files")
    for verdict, count in counts.most_common():
        print(f"  {verdict:16}{count:6}{count / len(verdicts):8.1%}")
    left = Counter(op for verdict, ops in verdicts.values() if verdict == "whole" for op in ops)
    print("Most often left to torch:", ", ".join(f"{op} ({count})" for op, count in left.most_common(25)))
    return counts["wrong"] + counts["crashed"]


MODES = {"compile": _compiled, "export": _exported}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="the corpus's folder `generated`")
    parser.add_argument("--mode", choices=MODES, default="compile")
    parser.add_argument("--files", default="test_[a-l]*.py", help="a glob")
    parser.add_argument("--every", type=int, default=1, help="take one file in so many")
    parser.add_argument("--first", type=int, default=0, help="start at the file of this number")
    parser.add_argument(
        "--slowest", type=float, default=SECONDS, help="skip modules whose eager call takes more seconds"
    )
    parser.add_argument("--grad", action="store_true", help="leave autograd on, and compare gradients too")
    parser.add_argument("--train", action="store_true", help="put the modules in training mode")
    parser.add_argument("--json", type=Path, help="write the verdicts here as they come")
    parser.add_argument("--retry", action="store_true", help="run only the modules that did not pass in --json")
    parser.add_argument("--verbose", action="store_true", help="show what the modules print")
    options = parser.parse_args()
    if any(name != "lo" for _, name in socket.if_nameindex()):
        parser.error("the network is reachable; run this under `unshare --map-root-user --net`")
    if options.retry and not options.json:
        parser.error("--retry needs --json")
    output = options.json and options.json.resolve()
    verdicts = json.loads(output.read_text()) if options.retry else {}
    options.only = (
        {name for name, (verdict, _) in verdicts.items() if verdict not in GOOD[:2]} if options.retry else None
    )
    paths = [
        path for path in sorted(options.corpus.resolve().glob(options.files)) if not UNSAFE.search(path.read_text())
    ]
    if options.retry:
        paths = [path for path in paths if any(name.startswith(f"{path.stem}:") for name in options.only)]
    if not paths:
        parser.error("there is no file to run")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(HOME=scratch, DRYPOINT_CACHE_DIR=scratch)
        with torch.set_grad_enabled(options.grad):  # so that each child finds all that it needs imported
            warm = torch.nn.Linear(2, 2), lambda: ([torch.ones(2)], {})
            judge(
                lambda: warm[0], lambda: ([], {}), warm[1], argparse.Namespace(**vars(options) | {"slowest": SECONDS})
            )
        gc.freeze()
        for path in paths[options.first :: options.every]:
            for name, (verdict, details) in (found := run_file(path, options)).items():
                if verdict not in GOOD:
                    print(f"{verdict} {name}: {' '.join(details)}", flush=True)
            verdicts |= found
            if output:
                output.write_text(json.dumps(verdicts, indent=1))
    sys.exit(1 if summarise(verdicts) else 0)


if __name__ == "__main__":
    main()
