"""Decompositions, users' passes, conversion to fx, and module boundaries."""

import copy

import pytest
import torch
from torch import nn

import drypoint
from tests.exporting.support import assert_agrees, rows, targets
from tests.exporting.test_program import Result, Stateful
from tests.exporting.tracing.test_control import SIGNS, Gated, looping
from tests.helpers import assert_same

aten = torch.ops.aten
BATCH = ({0: drypoint.Dim("batch")},)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.LayerNorm(4))


@pytest.fixture
def program(model):
    return drypoint.export(model, *rows(3), dynamic_shapes=BATCH)


def test_the_default_table_leads_to_core_ops(model, program):
    core = program.run_decompositions()
    assert not any("aten" in target for target in targets(core)) and core.dialect == "CORE"
    assert targets(program.run_decompositions({})) == targets(program)
    assert core.range_constraints == program.range_constraints and "aten.silu.default" in targets(program)
    assert_agrees(core, model, *rows(1, 5))


def test_an_edited_table(model, program):
    table, one = drypoint.default_decompositions(), torch.ones(4)
    del table[aten.linear.default], table[aten.sigmoid.default]
    table[aten.silu.default] = lambda x: x * x.sigmoid() * one
    result = program.run_decompositions(table)
    assert [target for target in targets(result) if "aten" in target] == ["aten.linear.default", "aten.sigmoid.default"]
    assert_same([*result.tensor_constants.values()], [one])
    assert_agrees(result, model, *rows(1, 5))


def test_a_pass_gives_a_new_program(model, program):
    def use_relu(graph):
        graph.replace("silu", lambda x: x.relu() / x.shape[0])

    changed = program.transform(use_relu)
    assert_agrees(changed, lambda x: model[2](model[0](x).relu() / len(x)), *rows(1, 5))
    assert_agrees(program, model, *rows(2))


def drop_first(graph):
    del graph.nodes[0]


def change_type(graph):
    graph.replace("silu", lambda x: x.double())


def return_text(graph):
    return "graph"


@pytest.mark.parametrize("broken", [drop_first, change_type, return_text])
def test_a_pass_that_breaks_the_graph_is_named(program, broken):
    with pytest.raises(drypoint.VerificationError, match=broken.__name__):
        program.transform(lambda graph: graph, broken)
    program.validate()


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    "make",
    [Stateful, Gated, lambda: looping, lambda: lambda x: Result(x[x > 0], "kept", [nn.functional.dropout(x), len(x)])],
)
def test_to_fx(make, decomposed):
    eager = make()
    program = drypoint.export(eager, SIGNS[0], dynamic_shapes=BATCH)
    module = (program.run_decompositions() if decomposed else program).to_fx()
    assert isinstance(module, torch.fx.GraphModule) and module.state_dict().keys() == program.state_dict.keys()
    results = []
    for function in (module, torch.fx.Interpreter(copy.deepcopy(module)).run, eager):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append([(function(x), x) for (x,) in copy.deepcopy([*SIGNS, *rows(1, 6)])])
    assert_same(results[0], results[2])
    assert_same(results[1], results[2])


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, extra):
        self.calls += 1
        return {"sum": self.fc(x) + extra[0] * self.calls, "twice": x * 2}


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = Inner(), nn.Sequential(nn.Linear(4, 2), nn.Tanh())

    def forward(self, x):
        first = self.inner(x.sin(), extra=[x])
        return self.head(self.inner(first["sum"], extra=[first["twice"]])["sum"])


@pytest.mark.parametrize("decomposed", [False, True])
def test_preserved_modules_can_be_called_alone_and_swapped(decomposed):
    model, (x,) = Outer(), rows(5)[0]
    program = drypoint.export(model, *rows(3), dynamic_shapes=BATCH, preserve_module_call_signature=("inner", "head.0"))
    program = program.run_decompositions() if decomposed else program
    calls = {entry.fqn: entry.signature for entry in program.module_call_graph}
    assert [fqn for fqn, signature in calls.items() if signature] == ["", "inner", "inner@1", "head.0"]
    assert (len(calls["inner@1"].inputs), str(calls["inner"].out_spec)) == (2, "{'sum': *, 'twice': *}")
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert_agrees(program.transform(), copy.deepcopy(model), (x,))
    rebuilt = drypoint.unflatten(program)
    with torch.no_grad():
        assert_same(rebuilt(x), model(x))
        assert_same(rebuilt.inner(x, extra=[x]), model.inner(x, extra=[x]))
        rebuilt.head[0] = model.head[0] = nn.Linear(4, 2)
        assert_same(rebuilt(x), model(x))
    with pytest.raises(RuntimeError, match="preserve_module_call_signature"):
        rebuilt.inner.fc(x)


def test_boundaries_that_cannot_be_kept():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.same = nn.Identity()

        def forward(self, x):
            return self.same(x) + self.same([x])[0]

    with pytest.raises(ValueError, match="no submodule 'nothing'"):
        drypoint.export(Twice(), *rows(2), preserve_module_call_signature=("nothing",))
    with pytest.raises(drypoint.CaptureError, match="different structures"):
        drypoint.export(Twice(), *rows(2), preserve_module_call_signature=("same",))
