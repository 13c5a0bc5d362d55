"""Several programs in one archive, what a model tells of itself, and its copies."""

import copy
import io
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from drypoint import runtime
from drypoint.cli import main
from drypoint.runtime import ArchiveError, Port
from tests.helpers import run_python
from tests.runtime.programs import members_of, saved, small_program, with_manifest

torch.manual_seed(0)
X, Y = torch.randn(16, 128), torch.randn(16, 128)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.head, self.spare = nn.Linear(128, 128), nn.Linear(128, 4), nn.Linear(128, 256)
        self.register_buffer("memory", torch.zeros(128, 128))
        self.register_buffer("steps", torch.zeros(()))

    def encode(self, x):
        hidden = self.shared(x)
        self.memory.copy_(hidden.T @ hidden / 16)
        self.steps.zero_()
        return hidden

    def decode(self, y):
        self.steps += 1
        return {"scores": self.head(self.shared(y) @ self.memory) + self.steps}


def exported(model, **options):
    with torch.no_grad():
        return {name: drypoint.export(getattr(model, name), (X,), **options) for name in ("encode", "decode")}


@pytest.fixture(scope="module")
def model():
    return Pair().requires_grad_(False)


@pytest.fixture(scope="module")
def archive(model):
    return saved(exported(model), targets="portable", extra_files={"tokenizer.json": "é", "b.bin": b"\0"})


def scores(encode, decode, convert=lambda x: x):
    found = []
    for source in (X, Y):
        encode(convert(source))
        found += [np.asarray(decode(convert(Y))["scores"]) for _ in range(2)]
    return np.stack(found)


def stored_tensors(archive):
    weights = members_of(archive)["weights.safetensors"]
    return json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"pack": True, "rebuild": True}])
def test_entry_points_share_their_state(model, archive, options):
    loaded, eager = runtime.load(io.BytesIO(archive), **options), copy.deepcopy(model)
    expected = scores(eager.encode, eager.decode)
    np.testing.assert_allclose(scores(loaded["encode"], loaded["decode"], np.asarray), expected, atol=1e-4)
    assert list(loaded) == ["encode", "decode"] and loaded.state_dict()["steps"] == 2
    loaded["encode"].reset()
    assert not loaded["decode"].state_dict()["memory"].any()
    with pytest.raises(TypeError, match=r"choose one, as in model\['encode'\]"):
        loaded(X.numpy())
    with pytest.raises(KeyError, match="choose from 'encode', 'decode'"):
        loaded["forward"]


def test_load_gives_the_dict_back_and_it_saves_alike(model, archive):
    programs, eager = drypoint.load(io.BytesIO(archive)), copy.deepcopy(model)
    assert saved(programs, targets="portable", extra_files=runtime.load(io.BytesIO(archive)).extra_files) == archive
    found = scores(programs["encode"].module(), programs["decode"].module(), torch.clone)
    np.testing.assert_allclose(found, scores(eager.encode, eager.decode), atol=1e-4)


def test_a_tensor_is_stored_once_and_packed_once(model, archive):
    assert stored_tensors(archive).keys() == model.state_dict().keys()
    loaded = runtime.load(io.BytesIO(archive), pack=True)
    packs = [len(loaded[name]._entry.executable.plan.setup) for name in loaded]
    assert packs == [1, 1]  # `shared`, and then only `head`


def test_quantised_weights_are_stored_once():
    layer = nn.Linear(512, 512)
    both = {f"rows{n}": drypoint.export(layer, (torch.ones(n, 512),), precision="int8") for n in (1, 16)}
    names = stored_tensors(saved(both, targets=[])).keys()
    assert "weight" not in names and names == stored_tensors(saved(both["rows1"], targets=[])).keys()


def test_equal_names_of_different_tensors_stay_apart():
    layers = {name: nn.Linear(128, 2).requires_grad_(False) for name in ("a", "b")}
    archive = saved({name: drypoint.export(layer, (X,)) for name, layer in layers.items()}, targets="portable")
    loaded = runtime.load(io.BytesIO(archive), pack=True)
    for name, layer in layers.items():
        np.testing.assert_allclose(loaded[name](X.numpy()), layer(X), atol=1e-5)
    assert loaded.state_dict().keys() == {"weight", "bias", "b/weight", "b/bias"}


def test_state_that_is_read_through_another_view_is_refused():
    writer, reader = nn.Module(), nn.Module()
    writer.register_buffer("whole", torch.zeros(2, 128))
    reader.register_buffer("row", writer.whole[1])
    write, read = (lambda x: writer.whole.add_(x[0]).sum()), (lambda x: x + reader.row)
    with pytest.raises(ArchiveError, match="write changes whole, but read reads row, which is another view"):
        saved({"write": drypoint.export(write, (X,)), "read": drypoint.export(read, (X,))})


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rebound", torch.zeros(128))
        self.plain, self.assigned, self.count = torch.zeros(128), torch.zeros(128), 0

    def write(self, x, name):
        if name == "plain":
            self.plain.copy_(x[0])
        else:
            setattr(self, name, x[0] * 2 if name == "assigned" else 5)
        return x + 1

    def read(self, x):
        return x + self.rebound + self.plain + self.assigned + self.count


@pytest.mark.parametrize("name", ["assigned", "plain", "count"])
def test_state_that_would_not_reach_another_entry_point_is_refused(name):
    model = Forgetful()
    programs = {"write": drypoint.export(model.write, (X, name)), "read": drypoint.export(model.read, (X,))}
    with pytest.raises(ArchiveError, match=f"write sets {name} and read reads it"):
        saved(programs, targets=[])


class Switch(nn.Module):
    """It has no tensor, and keeps one Python value."""

    def __init__(self, start):
        super().__init__()
        self.kept = start


def _set(value):
    return lambda model: setattr(model, "kept", value)


def _count(model):
    found, model.kept = model.kept, True
    return found


@pytest.mark.parametrize(
    ("start", "write", "read"),
    [
        (False, _set(True), lambda model: model.kept),
        ("a", _set("bc"), lambda model: len(model.kept)),
        ((), _set((1, 2)), lambda model: len(model.kept)),
        ([], lambda model: model.kept.append(1), lambda model: len(model.kept)),
        (set(), lambda model: model.kept.add(1), lambda model: 1 in model.kept),
        ({}, lambda model: model.kept.update(on=True), lambda model: "on" in model.kept),
        (False, _set(False), _count),  # it puts back what the reader has changed
        ({}, lambda model: model.kept.clear(), lambda model: len(model.kept) + model.kept.setdefault("on", 1)),
    ],
)
def test_python_state_that_would_not_reach_another_entry_point_is_refused(start, write, read):
    model = Switch(start)
    programs = {
        "write": drypoint.export(lambda x: (write(model), x + 1)[1], (X,)),
        "read": drypoint.export(lambda x: x + read(model), (X,)),
    }
    with pytest.raises(ArchiveError, match=r"write sets \S*kept\S* and read reads it"):
        saved(programs, targets=[])


def test_entry_points_may_each_set_a_flag_that_changes_no_result():
    model = Switch(False)

    def scaled(x, by):
        if not model.kept:
            model.kept = True
        return x * by

    loaded = runtime.load(io.BytesIO(saved({f"by{n}": drypoint.export(scaled, (X, n)) for n in (2, 3)})))
    np.testing.assert_array_equal(loaded["by3"](X.numpy(), 3), X * 3)


def test_a_buffer_that_one_entry_point_assigns_to_is_shared():
    model = Forgetful()

    def step(x):
        model.rebound = model.rebound + x[0]
        return x + 1

    programs = {"step": drypoint.export(step, (X,)), "read": drypoint.export(model.read, (X,))}
    loaded = runtime.load(io.BytesIO(saved(programs, targets="portable")))
    for _ in range(2):
        step(X), loaded["step"](X.numpy())
        np.testing.assert_array_equal(loaded["read"](Y.numpy()), model.read(Y))


def test_only_a_dict_raises_the_version(archive):
    single = saved(small_program(), targets="portable", extra_files={"notes.txt": "a"})
    assert [json.loads(members_of(each)["manifest.json"])["version"] for each in (single, archive)] == [1, 2]
    assert runtime.load(io.BytesIO(single))["forward"].extra_files == {"notes.txt": b"a"}
    assert runtime.load(io.BytesIO(archive)).extra_files == {"tokenizer.json": "é".encode(), "b.bin": b"\0"}


@pytest.mark.parametrize(
    "change",
    [
        lambda entries: entries.clear(),
        lambda entries: entries.append(entries[0]),
        lambda entries: entries[1].update(name="encode"),
        lambda entries: entries[1]["tensors"].pop("memory"),
        lambda entries: entries[1]["tensors"].update(memory="steps"),
    ],
)
def test_a_malformed_list_of_entry_points_is_an_error(archive, change):
    for load in (runtime.load, drypoint.load):
        with pytest.raises(ArchiveError):
            load(io.BytesIO(with_manifest(archive, lambda manifest: change(manifest["entries"]))))


def test_a_copy_has_its_own_state_and_shares_the_weights(archive):
    loaded = runtime.load(io.BytesIO(archive))
    loaded["decode"](Y.numpy())
    for other in (loaded.copy(), copy.copy(loaded), copy.deepcopy(dict(loaded))):
        other["decode"](Y.numpy())
        ours, theirs = loaded.state_dict(), other["encode"].state_dict()
        assert (ours["steps"], theirs["steps"]) == (1, 2)
        assert np.shares_memory(ours["shared.weight"], theirs["shared.weight"])


def test_a_model_tells_its_inputs_and_outputs():
    def f(x, scale):
        return {"rows": x.mul_(scale).repeat(2, 1), "count": 3}

    program = drypoint.export(f, (X.clone(), 2.0), dynamic_shapes=({0: drypoint.Dim("batch", min=2, max=32)}, None))
    loaded = runtime.load(io.BytesIO(saved(program, targets="portable")))
    assert loaded.inputs == (Port("x", "float32", ("batch", 128), mutated=True), Port("scale", "constant", value=2.0))
    assert loaded.outputs == (Port("rows", "float32", ("2 * batch", 128)), Port("count", "constant", value=3))
    assert loaded.ranges == {"batch": (2, 32)}


@pytest.mark.linux
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_that_nothing_reads_stay_out_of_memory(tmp_path):
    layers = nn.ModuleList([nn.Linear(128, 2), nn.Linear(4096, 4096)])
    drypoint.save(drypoint.export(lambda x: layers[0](x), (X,)), tmp_path / "model.dry", targets="portable")
    code = f"""
        from drypoint import runtime
        def peak():
            return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) << 10
        before = peak()
        model = runtime.load({str(tmp_path / "model.dry")!r})
        print(peak() - before < 32 << 20, *model.state_dict())
    """
    assert run_python(code) == "True 0.weight 0.bias 1.bias\n"


def test_the_commands_take_entry_points(archive, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pair.dry").write_bytes(archive)
    np.save("y.npy", Y.numpy())
    assert main(["inspect", "pair.dry", "--json", "--html", "page.html"]) == 0
    assert json.loads(capsys.readouterr().out)["entries"]["decode"]["outputs"][0]["name"] == "scores"
    assert main(["run", "pair.dry", "y.npy"]) == 1 and "--entry: encode, decode" in capsys.readouterr().err
    assert main(["run", "pair.dry", "y.npy", "--entry", "decode"]) == 0 and "scores: " in capsys.readouterr().out


def test_the_command_leaves_out_weights_that_nothing_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import torch\nlayer = torch.nn.Linear(4, 2)\nlayer.spare = torch.nn.Linear(4, 2)\n"
    (tmp_path / "spare.py").write_text(source)
    assert main(["export", "spare.py:layer", "input=f32[3,4]", "--target", "portable"]) == 0
    assert stored_tensors((tmp_path / "model.dry").read_bytes()).keys() == {"weight", "bias"}
