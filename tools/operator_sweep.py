"""Compare `compile` with eager on PyTorch's own operator samples (`op_db`, which needs the package `expecttest`).

    python tools/operator_sweep.py                        # every sample, in float32 and int64
    python tools/operator_sweep.py --mode sizes --only 'nn.functional.*'
    python tools/operator_sweep.py --mode export          # `whole` means here that the program has only fixed sizes
    python tools/operator_sweep.py --mode speed           # times, as `operator_speed.py` says; 1 if any is too slow

An operator is `native` if each of its samples ran as compiled code with nothing left to torch, `whole` if torch ran a
part, and `eager` if a sample was not compiled. It is `ill-conditioned` if a result differs, but eager's own is out of
tolerance against float64, by at least a tenth as much.
The exit status is 1 if any is `wrong`, has `failed` or has `crashed`.
"""

import argparse
import fnmatch
import json
import math
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import drypoint

# This import replaces the calls of TorchScript's callables, for which the recorder has rules. Put them back.
with (
    mock.patch.object(torch.jit.ScriptFunction, "__call__", torch.jit.ScriptFunction.__call__),
    mock.patch.object(torch.ScriptMethod, "__call__", torch.ScriptMethod.__call__),
):
    from torch.testing._internal import common_methods_invocations as samples_module

FAULTS = ("wrong", "failed", "crashed")
VERDICTS = ("native", "whole", "eager", "ill-conditioned", *FAULTS)  # from best to worst
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
EDGES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 100.0, -100.0)
_CALLS = 3  # the second may find that an operator has to be left to torch
SECONDS = 600  # for one operator
# Their results hold whatever was in the memory, so only the sizes, strides and dtypes count.
UNINITIALISED = ("empty*", "new_empty*", "resize_", "resize_as_")
# At other sizes eager itself reads memory that it should not, or, for the last, factors nothing but rounding errors.
FIXED_SIZES = (
    "as_strided*",
    "_unsafe_*",
    "_segment_reduce*",
    "*batch_norm*",
    "*ctc_loss",
    "*embedding_bag",
    "lu_unpack",
    "*multi_margin_loss",
    "*_lowrank",
)
# They sum in another order than eager, or multiply by zeros of padding, so an infinity may come out as NaN or the
# reverse. LAPACK's own results on such values are undefined.
FINITE_ONLY = (
    "*_mean*",
    "*_norm*",
    "*conv_transpose*",
    "*_aa",
    "*bilinear",
    "linalg.*",
    "norm.nuc",
    "*chol*",
    "*solve",
)


def name_of(info):
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def is_among(info, patterns):
    return any(fnmatch.fnmatchcase(name_of(info), pattern) for pattern in patterns)


def operators(patterns=("*",)):
    return [info for info in samples_module.op_db if is_among(info, patterns) and info.supported_dtypes("cpu")]


def _is_plain(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def _copied(x):
    """With the same strides and offset, and its own memory."""
    if not _is_plain(x):
        return x.clone() if isinstance(x, torch.Tensor) else x
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def _outcome(function, inputs):
    """The result or the type of the exception, then the inputs and the random state as the call leaves them."""
    args, kwargs = pytree.tree_map(_copied, inputs)
    torch.default_generator.manual_seed(0)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        result = error
    return result, pytree.tree_leaves((args, kwargs)), torch.get_rng_state()


def _compare(found, expected, values):
    if not isinstance(expected, torch.Tensor):
        assert type(found) is type(expected), f"{found!r:.200}, not {expected!r:.200}"
        if isinstance(expected, float | complex):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        elif isinstance(expected, int | str):
            assert found == expected, f"{found!r}, not {expected!r}"
        return
    assert isinstance(found, torch.Tensor), f"{found!r:.200}, not a tensor"
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{found.dtype} of {found.shape}"
    if _is_plain(expected) and expected.numel():
        steps = [[step for step, size in zip(x.stride(), x.shape) if size > 1] for x in (found, expected)]
        assert steps[0] == steps[1], f"strides {found.stride()}, not {expected.stride()}"
    if values and expected.numel() and expected.dtype is not torch.complex32:
        tolerance = TOLERANCES.get(expected.dtype.to_real(), 0)
        largest = tolerance and max(1, expected.detach().to_dense().abs().nan_to_num(0, 0, 0).max().item())
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * largest / 10, equal_nan=True)


def _compare_outcomes(found, expected, values):
    if isinstance(found[0], Exception) and type(found[0]) is not type(expected[0]):
        raise found[0]
    found, expected = pytree.tree_leaves(found), pytree.tree_leaves(expected)
    assert len(found) == len(expected), "another number of results"
    for pair in zip(found, expected):
        _compare(*pair, values)


def _is_ill_conditioned(function, inputs, found, expected):
    def widened(x):
        wide = {torch.float32: torch.float64, torch.complex64: torch.complex128}.get(x.dtype)
        return x.detach().to(wide).requires_grad_(x.requires_grad) if wide else x

    exact = _outcome(function, pytree.tree_map_only(torch.Tensor, widened, inputs))
    for ours, eager, wide in zip(*map(pytree.tree_leaves, (found, expected, exact))):
        try:
            _compare(ours, eager, True)
        except AssertionError:
            if not all(
                _is_plain(x) and x.dtype.to_real().is_floating_point and x.shape == eager.shape
                for x in (eager, ours, wide)
            ):
                return False
            own_error, allowed = (eager - wide).abs().max(), TOLERANCES[torch.float32] / 10 * eager.abs().max()
            if ours.stride() != eager.stride() or not (allowed < own_error > (ours - eager).abs().max() / 10):
                return False
    return len({len(pytree.tree_leaves(outcome)) for outcome in (found, expected, exact)}) == 1


def _with_edge_values(inputs, rng):
    def spiked(x):
        if not _is_plain(x) or not x.is_floating_point() or not x.numel():
            return x
        x = _copied(x.detach())
        for _ in range(rng.choice([0, 1, 1, 3, 8])):
            x[tuple(map(rng.randrange, x.shape))] = rng.choice(EDGES)
        return x

    return pytree.tree_map(spiked, inputs)


def _resized(inputs, rng):
    """Mostly, sizes that were equal stay equal."""
    sizes, consistent = {1: 1}, rng.random() < 0.8

    def other(size):
        choice = rng.choice([size, size, size + 1, size + 3, 2 * size, max(size - 1, 0), 1, rng.choice([0, 2])])
        return sizes.setdefault(size, choice) if consistent else rng.choice([size, choice])

    def resized(x):
        if not _is_plain(x) or not x.numel():
            return x
        shape = [other(size) for size in x.shape]
        return x.detach().flatten()[torch.randint(x.numel(), shape)].requires_grad_(x.requires_grad)

    return pytree.tree_map(resized, inputs)


def _without_phases(function):
    """A complex singular vector has no phase of its own, and eager's moves with the last bit of the input."""

    def run(*args, **kwargs):
        u, s, v = function(*args, **kwargs)
        return (u.unsqueeze(-2) * v.conj().unsqueeze(-3), s) if u.is_complex() else (u, s, v)

    return run


def _differentiated(function, order):
    """The gradients of a weighted sum of the results; with an `order` of 2, the same of those in turn."""

    def run(*args, **kwargs):
        leaves = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list | tuple) else [arg])]
        leaves = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
        results = function(*args, **kwargs)
        for level in range(order):
            results = results if isinstance(results, list | tuple) else [results]
            results = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
            weights = [(torch.arange(y.numel()) % 3 + 1).to(y.dtype).view(y.shape) for y in results]
            results = torch.autograd.grad(results, leaves, weights, create_graph=level + 1 < order, allow_unused=True)
        return results

    return run


def _more_samples(info, *args, **kwargs):
    """Those with mixed dtypes, odd layouts and extreme values too. Each is given other strides half the time."""
    dense = not name_of(info).startswith("sparse.")
    samples = enumerate(info.reference_inputs(*args, **kwargs))
    return [x.noncontiguous() if number % 2 and dense else x for number, x in samples]


class Mode(NamedTuple):
    """`order` is how often to differentiate, and `vary` changes a sample once it is compiled."""

    order: int = 0
    vary: Callable | None = None
    operator: Callable = samples_module.OpInfo.get_op
    samples: Callable = samples_module.OpInfo.sample_inputs
    exports: bool = False


MODES = {
    "samples": Mode(),
    "more-samples": Mode(samples=_more_samples),
    "in-place": Mode(operator=samples_module.OpInfo.get_inplace),
    "edges": Mode(vary=_with_edge_values),
    "sizes": Mode(vary=_resized),
    "export": Mode(exports=True),
    "gradients": Mode(order=1),
    "gradient-sizes": Mode(order=1, vary=_resized),
    "second-gradients": Mode(order=2),
}


def _brief(inputs):
    def brief(x):
        return f"{x.dtype}{list(x.shape)}".removeprefix("torch.") if isinstance(x, torch.Tensor) else x

    return f"{pytree.tree_map(brief, inputs)}".replace("'", "")


def _judge_export(info, operator, inputs, rng):
    """Every size is left free. The program must be right for all the sizes that it accepts."""
    leaves, tree = pytree.tree_flatten(inputs)
    places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = pytree.tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], tree)
        return operator(*args, **kwargs)

    def dense(outcome):  # as a program gives its results
        return pytree.tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), outcome)

    example = tuple(leaves[at] for at in places), {}
    try:
        shapes = tuple([drypoint.Dim.AUTO] * x.dim() for x in example[0])
        program = drypoint.export(call, example[0], dynamic_shapes=shapes)
        program.validate()
        module = program.module()
        for trial in [example, *(_resized(example, rng) for _ in range(0 if is_among(info, FIXED_SIZES) else 3))]:
            expected, found = _outcome(call, trial), _outcome(module, trial)
            refused = isinstance(found[0], drypoint.InputError) and trial is not example
            if not refused and not isinstance(expected[0], Exception):
                _compare_outcomes(dense(found), dense(expected), not is_among(info, UNINITIALISED))
    except drypoint.CaptureError as error:
        return "eager", [str(error).partition("\n")[0]]
    except Exception as error:
        return "wrong" if isinstance(error, AssertionError) else "failed", [f"{_brief(inputs)}: {error!r:.300}"]
    fixed = any(x.dim() for x in example[0]) and not program.range_constraints
    return ("whole", ["all sizes are fixed"]) if fixed else ("native", [])


def _judge_sample(info, inputs, mode, rng):
    order, vary, operator = mode.order, mode.vary, mode.operator(info)
    operator = _without_phases(operator) if is_among(info, ["*_lowrank"]) else operator

    def call(*args, **kwargs):
        return operator(*args, **kwargs)

    function = _differentiated(call, order) if order else call
    if isinstance(_outcome(function, inputs)[0], Exception):
        return None
    if mode.exports:
        return _judge_export(info, operator, inputs, rng)
    fast, trials = drypoint.compile(function, dynamic=vary is _resized), [inputs] * _CALLS
    if vary and not is_among(info, FIXED_SIZES if vary is _resized else FINITE_ONLY):
        trials += [vary(inputs, rng) for _ in range(4)]
    for number, trial in enumerate(trials):
        expected, found = _outcome(function, trial), _outcome(fast, trial)
        try:
            _compare_outcomes(found, expected, not is_among(info, UNINITIALISED))
        except AssertionError as error:
            verdict = "ill-conditioned" if _is_ill_conditioned(function, trial, found, expected) else "wrong"
            return verdict, [f"call {number} on {_brief(trial)}: {' '.join(str(error).split()):.300}"]
        except Exception as error:
            places = [f"{Path(at.filename).name}:{at.lineno}" for at in traceback.extract_tb(error.__traceback__)]
            return "failed", [f"call {number} on {_brief(trial)}: {error!r:.300} at {' '.join(places[-3:])}"]
        if number == _CALLS - 1:
            report = drypoint.explain(fast)
    if report.graph_breaks or not report.compiled_calls:
        return "eager", [str(cause) for cause in report.graph_breaks]
    return "whole" if report.torch_ops else "native", list(report.torch_ops)


def judge(info, dtype, mode="samples", limit=None, seed=0):
    """The worst verdict on `limit` of an operator's samples, and what lies behind it. None if none of them runs."""
    mode, rng = MODES[mode], random.Random(f"{name_of(info)} {seed}")
    differentiable = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    if not info.supports_dtype(dtype, "cpu") or not mode.operator(info) or (mode.order and not differentiable):
        return None
    # Random operators come wrapped in a function that seeds the generator. That is done around the whole call here.
    unseeded = mock.patch.object(samples_module, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with warnings.catch_warnings(action="ignore"), unseeded:
        samples = list(mode.samples(info, "cpu", dtype, requires_grad=bool(mode.order)))
        samples = rng.sample(samples, limit) if limit and limit < len(samples) else samples
        verdicts = [_judge_sample(info, ((x.input, *x.args), x.kwargs), mode, rng) for x in samples]
    verdicts = [verdict for verdict in verdicts if verdict]
    worst = max((verdict for verdict, _ in verdicts), key=VERDICTS.index, default=None)
    return worst and (worst, sorted({item for verdict, items in verdicts if verdict == worst for item in items}))


def _work(cases, options, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # LAPACK prints its complaints
    for info, dtype in cases:
        pipe.send(judge(info, dtype, options.mode, options.limit, options.seed))


def sweep(cases, options):
    """The verdict on each case, from a child process. One that dies is replaced."""
    pending = list(cases)
    while pending:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_work, args=(pending, options, writer))
        child.start()
        writer.close()
        try:
            while pending and reader.poll(SECONDS):
                verdict = reader.recv()
                yield pending.pop(0), verdict
        except EOFError:
            pass
        child.kill()
        child.join()
        if pending:
            yield pending.pop(0), ("crashed", [f"exit code {child.exitcode}"])


def summarise(verdicts):
    for dtype in sorted({name.split(":")[1] for name in verdicts}):
        counts = Counter(verdict for name, (verdict, _) in verdicts.items() if name.endswith(f":{dtype}"))
        shares = [f"{counts[verdict]} {verdict} ({counts[verdict] / counts.total():.1%})" for verdict in VERDICTS]
        print(f"{dtype}, {counts.total()} operators: {', '.join(shares)}")
    left = Counter(op for verdict, ops in verdicts.values() if verdict == "whole" for op in ops)
    print("Most often left to torch:", ", ".join(f"{op} ({count})" for op, count in left.most_common(25)))


def check_results(parser, options):
    for name in options.dtypes:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            parser.error(f"torch has no dtype {name!r}")
    cases = [(info, getattr(torch, name)) for info in operators(options.only) for name in options.dtypes]
    if not cases:
        parser.error("no operator has such a name")
    verdicts = {}
    for (info, dtype), verdict in sweep(cases, options):
        if verdict:
            verdicts[name := f"{name_of(info)}:{str(dtype).removeprefix('torch.')}"] = verdict
            if verdict[0] in VERDICTS[3:]:  # faults, and what is excused
                print(f"{verdict[0]} {name} ({len(verdict[1])}): {verdict[1][0]}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(verdicts, indent=1))
    summarise(verdicts)
    sys.exit(any(verdict in FAULTS for verdict, _ in verdicts.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--mode", choices=[*MODES, "speed"], default="samples", help="`edges` plants NaN, infinities and zeros"
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64"])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="names of operators, or speed cases")
    parser.add_argument("--limit", type=int, help="take so many samples of each operator, at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write the verdicts here as they come")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DRYPOINT_CACHE_DIR"] = cache
        if options.mode == "speed":
            speed = runpy.run_path(str(Path(__file__).with_name("operator_speed.py")))
            sys.exit(bool(speed["sweep"](options.only, options.json)))
        check_results(parser, options)


if __name__ == "__main__":
    main()
