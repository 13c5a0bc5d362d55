import re

import pytest
import torch

import drypoint
from drypoint import passes
from drypoint.codegen.targets import TARGETS
from drypoint.passes.printer import print_plan
from tests.graphs import parse

SOFTMAX = """
graph g(x: f32[8, 64], w: f32[64, 64]):
  h = matmul x, w
  e = exp h
  total = reduce e, axes=(1,), combine='add'
  y = div e, total
  return y
"""


def plan_of(text):
    return passes.make_plan(parse(text), TARGETS["avx2"])


def test_a_plan_prints_its_kernels_and_steps():
    plan = plan_of(SOFTMAX)
    text = print_plan(plan)
    assert text == print_plan(plan_of(SOFTMAX))
    assert "Contraction(shape=(8, 64)" in text and "memory0[64*i0 + i1] = div(memory0[64*i0 + i1], " in text
    assert len(re.findall(r"^  \d+: kernel\d\(@", text, re.MULTILINE)) == len(plan.steps)


def test_the_switch_prints_each_stage_even_of_cached_code(monkeypatch, capsys):
    def step(cache, x):
        new = drypoint.cond(x.sum() > 0, lambda: cache + x, lambda: cache * 2)
        cache.copy_(new)
        return drypoint.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (x,))[0]

    def printed():
        program = drypoint.export(step, (torch.ones(2048), torch.ones(1)))
        assert program.module()(torch.ones(2048), torch.ones(1)).item() == 128
        return capsys.readouterr().err

    assert printed() == ""
    monkeypatch.setenv("DRYPOINT_PRINT_PASSES", "1")
    text = printed()
    names = [*passes.pipeline(parse(SOFTMAX), TARGETS["avx2"])]
    assert re.findall(r"^== step after (\w+)", text, re.MULTILINE) == names
    assert [part for part in ("as given", "\notherwise:", "Branch(", "While(", "Jump(") if part not in text] == []


def without_first_node(graph):
    del graph.nodes[0]
    return graph


@pytest.mark.parametrize(
    ("name", "broken", "problem"),
    [
        ("hoist_checks", without_first_node, "used before it is defined"),
        ("fuse_rows", lambda steps: steps[1:], "nothing has written"),
        ("fuse_pointwise", lambda steps: [], "never written"),
    ],
)
def test_a_pass_that_breaks_a_rule_is_named(monkeypatch, name, broken, problem):
    monkeypatch.setattr(passes, name, broken)
    with pytest.raises(pytest.fail.Exception, match=f"the pass {name} broke a rule: .*{problem}"):
        plan_of(SOFTMAX)


def test_an_exception_names_the_pass_that_raised_it(monkeypatch):
    monkeypatch.setattr(passes, "elide_copies", lambda steps: steps[len(steps)])
    with pytest.raises(IndexError, match="in the pass elide_copies, on the graph g"):
        plan_of(SOFTMAX)


def test_a_host_call_is_printed_by_its_operator(monkeypatch, capsys):
    monkeypatch.setenv("DRYPOINT_PRINT_PASSES", "1")
    passes.make_plan(drypoint.export(lambda x: torch.special.airy_ai(x + 1), (torch.ones(8),)).graph, TARGETS["avx2"])
    text = capsys.readouterr().err
    assert "(host[i0]) = aten.special_airy_ai.default(temp[i0])" in text
    assert re.search(r"1: \(@\d+\) = aten.special_airy_ai.default\(\(f32\[8\], @\d+\)\)", text)
