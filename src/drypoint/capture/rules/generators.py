"""Rules for torch's generators. While a call is recorded, a generator's state is a value of the graph."""

from typing import Any

import torch

from drypoint._errors import Category
from drypoint.capture.tensors.dispatch import literal
from drypoint.capture.tensors.memory import GENERATOR_STATE
from drypoint.capture.tracer import TorchTracer
from drypoint.host.tensors import generator_state
from drypoint.ir import ops
from drypoint.ir.dtypes import DType
from drypoint.ir.graph import Value
from drypoint.pytrace.rules import builtins
from drypoint.pytrace.tracer import rule
from drypoint.pytrace.undo import Effect

rule(torch.Generator)(builtins.reads)


def _replace_state(t: TorchTracer, generator: torch.Generator, state: Value) -> None:
    t.recorder.write(t.inputs.generator(t.lifted(generator)), state)


@rule(torch.Generator.manual_seed)
def _seed(t: TorchTracer, _: Any, generator: torch.Generator, seed: Any) -> torch.Generator:
    def run(seed: int) -> None:
        _replace_state(t, generator, t.really(lambda: literal(generator_state(torch.Generator().manual_seed(seed)))))

    t.operate(run, t.inspected(seed))
    return generator


@rule(torch.manual_seed)
def _seed_all(t: TorchTracer, function: Any, seed: Any) -> torch.Generator:
    seed = t.inspected(t.call(int, seed))
    t.effects.append(Effect(_seed_devices, (seed,), {}))
    return _seed(t, function, torch.default_generator, seed)


def _seed_devices(seed: int) -> None:
    """The CPU's generator is left to the graph."""
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    torch.set_rng_state(state)


@rule(torch.Generator.get_state)
def _get_state(t: TorchTracer, _: Any, generator: torch.Generator) -> Any:
    def run() -> Any:
        state = t.inputs.generator(t.lifted(generator)).state.read()
        shifted = ops.reshape(state, shape=(*state.shape, 1)) >> ops.iota(size=8) * 8
        data = ops.reshape(ops.cast(shifted, dtype=DType.u8), shape=(8 * GENERATOR_STATE.shape[0],))
        t.inputs.saved_states[data] = state
        return t.proxy(data)

    return t.operate(run)


@rule(torch.Generator.set_state)
def _set_state(t: TorchTracer, _: Any, generator: torch.Generator, data: Any) -> torch.Generator:
    def run(data: Any) -> None:
        if (state := t.inputs.saved_states.get(data.state.read())) is None:
            t.refuse("giving a generator a state from before the call", Category.RANDOM)
        _replace_state(t, generator, state)

    t.operate(run, data)
    return generator
