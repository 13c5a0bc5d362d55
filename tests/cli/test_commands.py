import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import drypoint
from drypoint import runtime
from drypoint.cli import main
from drypoint.ir.graph import Location
from tests.runtime.programs import EXPECTED, X, program_of, small_program

FACTORIES = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = torch.nn.Embedding(9, 4), torch.nn.Parameter(torch.randn(40, 4))

    def forward(self, ids, mask, double=False):
        hidden = (self.embed(ids) + self.positions[: ids.shape[1]]) * mask[..., None]
        return {"hidden": hidden * (1 + double), "pooled": hidden.sum(1)}

def net():
    torch.manual_seed(1)
    return Net().eval()

def with_example():
    return torch.nn.Linear(3, 2), (torch.ones(4, 3),)

def lenient():
    return lambda x, **others: x + others.get("shift", 0)

def two_faced():
    return lambda x: x + torch.compiler.is_exporting()
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with model.dry, x.npy and factories.py. Gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    drypoint.save(small_program(), "model.dry")
    np.save("x.npy", X)
    (tmp_path / "factories.py").write_text(FACTORIES)

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as exit:
            found = exit.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        errors = [line for line in printed.err.splitlines() if not line.startswith("[")]
        assert not status or (len(errors) == 1 and errors[0].startswith("drypoint: error: ")), printed.err
        return errors[0] if status else printed.out

    yield run
    sys.modules.pop("factories", None)


def test_export_and_run(command):
    printed = command("export factories:net ids=i64[batch,seq] mask=bool[batch,seq] double=True -o net.dry")
    assert "checked against eager at 3 size(s)" in printed
    facts = json.loads(command("inspect net.dry --json"))
    assert facts["ranges"]["seq"]["max"] == 40 and facts["parameters"] == 196
    ids, mask = torch.randint(9, (3, 17)), torch.rand(3, 17) > 0.3
    np.savez("inputs.npz", mask=mask, ids=ids)
    command("run net.dry inputs.npz -o results.npz")
    for name, expected in sys.modules["factories"].net()(ids, mask, True).items():
        np.testing.assert_allclose(np.load("results.npz")[name], expected.detach(), atol=1e-5)


def test_export_with_the_factorys_example(command):
    command("export factories.py:with_example -o linear.dry")
    assert runtime.load("linear.dry")(np.ones((4, 3), np.float32)).shape == (4, 2)


def saved_bert(class_name, **edits):
    """A small model, saved in the folder `bert` with `edits` to its configuration."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = getattr(transformers, class_name)(transformers.BertConfig(vocab_size=30, **sizes)).eval()
    transformers.logging.disable_progress_bar()
    model.save_pretrained("bert")
    config = Path("bert/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    return model


@pytest.mark.parametrize(
    ("class_name", "edits", "arguments", "message"),
    [
        ("BertModel", {}, "--hf-class AutoModelForSequenceClassification", "random: classifier.bias, classifier.w"),
        ("BertForMaskedLM", {}, "--hf-class AutoModel", "random: pooler"),
        ("BertModel", {"vocab_size": 31}, "", "random: embeddings.word_embeddings.weight"),
        ("BertForTokenClassification", {"architectures": ["MyTagger"]}, "", "no class MyTagger"),
        ("BertForSequenceClassification", {"architectures": None}, "", "names no class.*classifier.bias"),
        ("BertModel", {}, "attn_mask=i64[1,4]", "no input named attn_mask; did you mean attention_mask"),
        ("BertModel", {}, "output_hiden_states=True", "no input named output_hiden_states"),
    ],
)
@pytest.mark.linux
def test_a_hugging_face_model_that_is_not_the_one_meant_is_refused(command, class_name, edits, arguments, message):
    saved_bert(class_name, **edits)
    assert re.search(message, command(f"export hf:bert input_ids=i64[1,4] {arguments} -o bert.dry", 1))
    assert not Path("bert.dry").exists()


@pytest.mark.linux
def test_inputs_that_a_model_reads_from_its_keywords_are_taken(command):
    saved_bert("BertForSequenceClassification")
    command("export hf:bert input_ids=i64[1,4] output_hidden_states=True use_cache=False --target portable")
    assert "hidden_states_1" in command("inspect model.dry")
    command("export factories:lenient x=f32[3] shift=f32[3] --target portable")


@pytest.mark.linux
def test_export_a_hugging_face_folder(command):
    model = saved_bert("BertModel")
    command("export hf:bert input_ids=i64[batch,seq] attention_mask=i64[batch,seq] --dim seq=:64 -o bert.dry")
    ids = torch.randint(30, (3, 11))
    result = runtime.load("bert.dry")(ids, torch.ones_like(ids))
    np.testing.assert_allclose(result.last_hidden_state, model(ids).last_hidden_state.detach(), atol=1e-4)


def test_an_export_that_differs_from_eager_is_not_written(command, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert re.search("nothing was written.*differs from eager", command("export factories:two_faced x=f32[3]", 1))
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "__pycache__"} == before


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "named.npz", "unnamed.npz", "x.safetensors", "other.npy"])
def test_run_reads_each_format(command, given):
    np.savez_compressed("named.npz", x=X)
    np.savez("unnamed.npz", X)
    np.save("other.npy", np.asfortranarray(X).astype(">f4"))
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    command(f"run model.dry {given} -o y.npy")
    command(f"run model.dry -o y.safetensors {given} --pack --threads 1")
    for result in (np.load("y.npy"), safetensors.numpy.load_file("y.safetensors")["output"]):
        np.testing.assert_allclose(result, EXPECTED, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        ("f32", np.array([0.1, 2]), None),
        ("f32", np.array([1, 2], np.int32), None),
        ("i64", np.array([1, 2], np.int32), None),
        ("u8", np.array([1, 255]), None),
        ("u8", np.array([1, -1], np.int64), "expected dtype uint8, but got int64"),
        ("i64", np.array([1.0, 2.0]), "expected dtype int64, but got float64"),
    ],
)
def test_run_converts_an_array_whose_numbers_fit(command, dtype, given, message):
    drypoint.save(program_of(f"graph f(x: {dtype}[2]):\n  y = maximum x, x\n  return y", {}), "same.dry")
    np.save("x.npy", given)
    if message:
        assert message in command("run same.dry x.npy", 1)
    else:
        command("run same.dry x.npy --mmap -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), given, rtol=1e-7)


def test_bench_uses_the_example_and_shows_kernels(command, monkeypatch):
    monkeypatch.setattr("drypoint.cli.run._BENCH_SECONDS", 0)
    assert re.search(r"(?s)float32\[3, 5\].*call: median.*GFLOP/s.*matmul", command("run model.dry --bench"))


def test_inspect_runs_no_code(command, monkeypatch):
    monkeypatch.setattr("drypoint.system.memory.MappedCode.__init__", None)
    printed = command("inspect model.dry --graph --verify")
    assert all(part in printed for part in ("f32[batch, 8]", "1 <= batch <= 64", "45", "y = tanh shifted"))


def test_names_stay_text(command):
    program, name = small_program(), "<script>\x1b[2J"
    program.graph.nodes[0].location = Location(name, 1, name)
    program.interface.positional = (name,)
    drypoint.save(program, "model.dry")
    page = command("inspect model.dry --html")
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert "\x1b" not in page + command("inspect model.dry --graph")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "choose a command"),
        ("run model.dry --threads 0", 2, "positive whole number"),
        ("inspect nothing.dry", 1, "nothing.dry: No such file"),
        ("inspect x.npy", 1, "x.npy: this is not a Drypoint archive"),
        ("run model.dry", 1, "no value for x"),
        ("run model.dry y=x.npy", 1, "no input named 'y'; the inputs are x"),
        ("run model.dry x=[[1,2]]", 1, r"x.shape\[1\]: expected 8, but got 2"),
        ("run model.dry factories.py", 1, "not an .npy, .npz or safetensors file: it is text"),
        ("run model.dry objects.npy", 1, "objects.npy cannot be read"),
        ("run model.dry x.npy -o y.csv", 1, "must end in .npy"),
        ("export factories x=f32[1]", 1, "does not name a model"),
        ("export factories:absent x=f32[1]", 1, "cannot be imported"),
        ("export factories:lenient x=f32[3] shfit=f32[3]", 1, "reads no input named shfit"),
        ("export factories:net", 1, "give the model's inputs"),
        ("export factories:net ids=int[2]", 1, "int is not a dtype"),
        ("export factories:net ids=i64[2,n] --dim m=1:2", 1, "no input has a size named m"),
        ("export factories:net ids=i64[2,n] mask=bool[2,n] --dim n=1:99", 1, "40"),
    ],
)
def test_an_error_is_one_line(command, line, status, message):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    assert re.search(message, command(line, status))


def test_the_demo_agrees_with_eager_and_ends_without_torch(command):
    printed = command("demo")
    errors = re.findall(r"largest error is (\S+)", printed)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-4 and "torch imported: False" in printed
