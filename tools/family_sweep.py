"""Compare `compile` and archives with eager on model families of timm, torchvision and transformers, as sizes vary.

    python -m tools.family_sweep --json families.json
    python -m tools.family_sweep --json families.json --retry     # only what failed
    python -m tools.family_sweep swin mamba --stage ship

Install those three libraries first. Nothing is downloaded. Each stage of each family runs in a fork of its own, on one
thread and with an empty cache, and its time is processor time.
"""

import argparse
import copy
import functools
import gc
import importlib
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import drypoint
from drypoint import runtime
from tools.families import FAMILIES, GROUPS, Axis, Family, images

CALLS, RECORDINGS, SECONDS, TOLERANCE = 10, 4, 30, 1e-3
SHARES = {"settle": 0.97, "ship": 0.95}  # of each group, that must pass


class Outcome(NamedTuple):
    """The `verdict` is "passed", "failed", "ill-conditioned", "wrong" or "slow"."""

    verdict: str
    detail: str = ""
    seconds: float = 0.0


class Wrong(Exception):
    """A result differs from eager's."""


class IllConditioned(Exception):
    """A result differs from eager's, but by less than eager's does from that in float64."""


class Failed(Exception):
    """A stage ran to its end, and fell short."""


def _tensors(result):
    """Those in a result's dicts, lists and tuples."""
    if isinstance(result, torch.Tensor):
        return [result]
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


class Subject(nn.Module):
    """A family's model, which takes its operands in their order and gives a list of tensors."""

    def __init__(self, family):
        super().__init__()
        self.model, self.names = family.build().eval(), list(family.operands)

    def forward(self, *operands):
        return _tensors(self.model(*operands) if self.names == ["x"] else self.model(**dict(zip(self.names, operands))))

    def enliven(self, operands):
        """Weights that start at zero or near it, and statistics that fit no data, would hide errors."""
        for weight in self.parameters():
            if weight.ndim > 1 and weight.numel() > 1 and weight.std() < (usual := weight[0].numel() ** -0.5) / 2:
                weight.normal_(0, usual)
            elif weight.numel() and weight.min() == weight.max():
                weight += 0.1 * torch.randn_like(weight)
        norms = [part for part in self.modules() if isinstance(part, nn.BatchNorm2d | nn.BatchNorm3d)]
        hooks = [norm.register_forward_pre_hook(_fit_statistics) for norm in norms]
        self(*operands)
        for hook in hooks:
            hook.remove()


def _fit_statistics(norm, operands):
    """All channels share a variance, since that of a few pixels could be near zero."""
    channels = operands[0].transpose(0, 1).flatten(1)
    norm.running_mean.copy_(0.8 * channels.mean(1))
    norm.running_var.fill_((channels - norm.running_mean[:, None]).square().mean())


def draw_calls(family):
    """The operands of each call. The first call has middling sizes, and two later ones the least and the greatest."""
    axes = {size: None for operand in family.operands.values() for size in operand.shape if isinstance(size, Axis)}
    draw = random.Random(0).randint
    choices = [{axis: draw(axis.low, axis.high) for axis in axes} for _ in range(CALLS)]
    choices[0] = {axis: (axis.low + axis.high) // 2 for axis in axes}
    choices[4:6] = {axis: axis.low for axis in axes}, {axis: axis.high for axis in axes}
    return [
        tuple(
            make([choice[size] * size.step if isinstance(size, Axis) else size for size in shape])
            for shape, make in family.operands.values()
        )
        for choice in choices
    ]


def dynamic_shapes(family):
    def dim(axis):
        return drypoint.Dim(axis.name, min=axis.low, max=axis.high) * axis.step

    shapes = [operand.shape for operand in family.operands.values()]
    return tuple({at: dim(size) for at, size in enumerate(shape) if isinstance(size, Axis)} for shape in shapes)


def _gap(a, b):
    a, b = a.double(), b.double()
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf)).max()


def _rounding_error(subject, operands, number, result):
    """How far eager's `result`, which has that `number`, is from the one in float64."""
    exact = copy.deepcopy(subject).double()(*(x.double() if x.is_floating_point() else x for x in operands))[number]
    return _gap(result, exact) if exact.shape == result.shape else 0


def compare(found, expected, subject, operands):
    """Each tensor may differ by `TOLERANCE` of its largest finite element. Gives those that rounding moves further."""
    where = f"at sizes {[tuple(x.shape) for x in operands]}"
    found = [torch.as_tensor(x) for x in found]
    if (ours := [(x.dtype, *x.shape) for x in found]) != (theirs := [(x.dtype, *x.shape) for x in expected]):
        raise Wrong(f"{where}, the results are {ours} and not {theirs}")
    doubts = []
    for number, (a, b) in enumerate(zip(found, expected)):
        if b.numel() and (gap := _gap(a, b)) > TOLERANCE * (largest := b.double().abs().nan_to_num(0, 0).max()):
            difference = f"{where}, result {number} is off by {gap:.1e} of {largest:.1e}"
            if not gap <= (own := _rounding_error(subject, operands, number, b)) < math.inf:
                raise Wrong(difference)
            doubts.append(f"{difference}, and eager is off by {own:.1e} from float64")
    return doubts


def settle(family, subject, calls, expected):
    """Few recordings must serve all the calls, each as one graph."""
    fast, doubts = drypoint.compile(subject), []
    for operands, results in zip(calls, expected):
        doubts += compare(fast(*operands), results, subject, operands)
    report = drypoint.explain(fast)
    if report.graph_breaks or report.recordings > RECORDINGS or report.compiled_calls < CALLS - RECORDINGS:
        raise Failed(str(report).split("\n\nKernels")[0])
    if doubts:
        raise IllConditioned("\n".join(doubts))
    return ", ".join([f"{report.recordings} recordings", *report.torch_ops])


def ship(family, subject, calls, expected):
    """One archive must serve all the calls. The runtime opens none that needs torch."""
    program = drypoint.export(subject, calls[0], dynamic_shapes=dynamic_shapes(family))
    drypoint.save(program, "model.dry", targets="avx2" if os.uname().machine == "x86_64" else "default")
    model, doubts = runtime.load("model.dry", threads=1), []
    for operands, results in zip(calls, expected):
        doubts += compare(model(*(x.numpy() for x in operands)), results, subject, operands)
    if doubts:
        raise IllConditioned("\n".join(doubts))
    return ""


STAGES = {"settle": settle, "ship": ship}


def _in_fork(function, otherwise):
    """What `function(send)` sends or gives from a forked process, or `otherwise` if that dies first."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: writer.send(function(writer.send)))
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        return otherwise
    finally:
        child.kill()
        child.join()


def _judge(stage, send):
    def expire(_, frame):
        send(Outcome("slow", "stopped in\n" + "".join(traceback.format_stack(frame, 12)), time.process_time()))

    signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.environ["DRYPOINT_CACHE_DIR"] = os.path.abspath(scratch)
        try:
            verdict, detail = "passed", stage()
        except Wrong as error:
            verdict, detail = "wrong", str(error)
        except IllConditioned as error:
            verdict, detail = "ill-conditioned", str(error)
        except (Failed, drypoint.CaptureError, runtime.ArchiveError, runtime.InputError) as error:
            verdict, detail = "failed", str(error)
        except Exception:
            verdict, detail = "failed", traceback.format_exc(-6)
    return Outcome(verdict, detail, time.process_time())


def prepare(family):
    """The arguments of a stage."""
    torch.manual_seed(0)
    subject, calls = Subject(family), draw_calls(family)
    subject.enliven(calls[5])
    return family, subject, calls, [subject(*operands) for operands in calls]


def run_family(family, stages):
    """The outcome of each stage, by its name."""
    died = Outcome("failed", "the process died")

    def run(_):
        try:
            arguments = prepare(family)
        except Exception:
            return dict.fromkeys(stages, Outcome("failed", f"eager cannot run it: {traceback.format_exc(-2)}"))
        gc.freeze()
        works = {name: functools.partial(STAGES[name], *arguments) for name in stages}
        return {name: _in_fork(functools.partial(_judge, work), died) for name, work in works.items()}

    return _in_fork(run, dict.fromkeys(stages, died))


def _warm_up():
    """Import what all families need, so that no fork pays for it."""
    for name in ("modeling_utils", "generation.utils", "masking_utils", "models.auto.modeling_auto"):
        importlib.import_module(f"transformers.{name}")
    arguments = prepare(Family(lambda: nn.Conv2d(3, 4, 3), images()))
    for stage in STAGES.values():
        stage(*arguments)
    gc.freeze()


def summarise(outcomes):
    """Print each failure and the totals. Gives whether the totals are good enough."""
    for name, stages in outcomes.items():
        for stage, outcome in stages.items():
            if outcome.verdict != "passed":
                print(f"\n{name}, {stage}: {outcome.verdict}\n{outcome.detail}")
    print()
    good = True
    for group, families in GROUPS.items():
        for stage, share in SHARES.items():
            if found := {name: outcomes[name][stage] for name in families if stage in outcomes.get(name, ())}:
                verdicts = [outcome.verdict for outcome in found.values()]
                passed, wrong, slow = map(verdicts.count, ("passed", "wrong", "slow"))
                slowest = max(found, key=lambda name: found[name].seconds)
                print(
                    f"{group}: {passed} of {len(found)} {stage} ({passed / len(found):.1%}), {wrong} wrong, "
                    f"{slow} over {SECONDS} s; {slowest} is the slowest, at {found[slowest].seconds:.1f} s"
                )
                good &= passed >= share * len(found) and not wrong and not slow
    return good


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the families to run; by default all")
    parser.add_argument("--stage", choices=STAGES, help="run only this stage")
    parser.add_argument("--json", type=Path, help="add the outcomes to this file as they come")
    parser.add_argument("--retry", action="store_true", help="leave out what has passed in --json")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]}; there are {', '.join(FAMILIES)}")
    if options.retry and not options.json:
        parser.error("--retry needs --json")
    file = options.json and options.json.resolve()
    saved = json.loads(file.read_text()) if file and file.exists() else {}
    outcomes = {name: {stage: Outcome(*each) for stage, each in stages.items()} for name, stages in saved.items()}
    names = options.names or list(FAMILIES)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.chdir(scratch)
        os.environ["DRYPOINT_CACHE_DIR"] = scratch
        _warm_up()
        for name in names:
            known = outcomes.setdefault(name, {})
            passed = [stage for stage, outcome in known.items() if options.retry and outcome.verdict == "passed"]
            if stages := [stage for stage in STAGES if stage not in passed and options.stage in (None, stage)]:
                known |= run_family(FAMILIES[name], stages)
                shown = (f"{stage} {known[stage].verdict:6} {known[stage].seconds:4.1f} s" for stage in stages)
                print(f"{name:18}", *shown, sep="   ", flush=True)
            if file:
                file.write_text(json.dumps(outcomes, indent=1))
    sys.exit(0 if summarise({name: outcomes[name] for name in names}) else 1)


if __name__ == "__main__":
    main()
