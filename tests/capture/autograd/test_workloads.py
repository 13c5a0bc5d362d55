"""The training workloads of the benchmark, and the examples."""

import pytest
import torch
import transformers

import drypoint
from benchmarks import suite, workloads
from examples import finetune_minilm, gradient_penalty
from tests.helpers import assert_native


@pytest.mark.parametrize("name", suite.SMALL_TRAINING)
def test_a_workload_is_one_graph_under_a_schedule(name):
    def losses(compile, count):
        torch.manual_seed(0)
        step, inputs = getattr(workloads, name)()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(step.optimizer, step.optimizer.defaults["lr"], total_steps=200)
        step, found, inputs = compile(step), [], [x[:2] for x in inputs]
        for _ in range(count):
            found.append(step(*inputs).item())
            scheduler.step()
        return step, found[:20]

    step, actual = losses(drypoint.compile, 200)
    assert actual == pytest.approx(losses(lambda step: step, 20)[1], abs=1e-3)
    assert_native(step)
    assert (drypoint.explain(step).recordings, drypoint.explain(step).compiled_calls) == (2, 198)


def figures_of(example, monkeypatch, capsys, *arguments):
    """The words of its lines for eager, for compiled code, and for the speed."""
    monkeypatch.setattr("sys.argv", ["example", *map(str, arguments)])
    example.main()
    return [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]


def test_the_gradient_penalty_example(monkeypatch, capsys):
    eager, compiled, speed = figures_of(gradient_penalty, monkeypatch, capsys, "--steps", 5)
    assert float(compiled[5]) == pytest.approx(float(eager[5]), abs=1e-3)
    assert speed[1:] == ["times", "eager's", "speed"]


def test_the_fine_tuning_example(monkeypatch, capsys, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "was", "dull", "awful", "lovely", "superb"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    eager, compiled, speed = figures_of(finetune_minilm, monkeypatch, capsys, "--model", tmp_path, "--steps", 10)
    assert float(compiled[4]) == pytest.approx(float(eager[4]), abs=1e-3)
    assert int(speed[4]) == 2 and int(speed[7]) > 4
