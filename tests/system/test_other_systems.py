"""Files for another system than the one that makes them. Each test passes on Linux and on Windows."""

import io
import sys

import numpy as np
import pytest
import torch

import drypoint
from drypoint import runtime
from drypoint.backend.cross_compile import platforms
from drypoint.cli import main
from drypoint.host.interpreter import run_graph
from drypoint.runtime import rebuild
from drypoint.system import cpus, libraries
from tests.graphs import NativeGraph, parse
from tests.runtime.programs import EXPECTED, X, small_program

pytestmark = pytest.mark.skipif(cpus.machine() != "x86_64", reason="Windows' code is for x86-64")
HERE, OTHER = ("windows", "linux") if sys.platform == "win32" else ("linux", "windows")
WINDOWS = "windows_x86_64"


def saved(targets):
    drypoint.save(small_program(), file := io.BytesIO(), targets=targets)
    return file


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("windows", [(WINDOWS, "avx512"), (WINDOWS, "avx2")]),
        (["windows-avx2", "linux-avx2", "avx2-windows"], [("x86_64", "avx2"), (WINDOWS, "avx2")]),
        ("x86_64-pc-windows-msvc", [(WINDOWS, "portable")]),
        (["x86-64-linux-gnu", "arm64"], [("x86_64", "portable"), ("aarch64", "neon")]),
    ],
)
def test_a_target_can_name_a_system(names, expected):
    assert [(where.label, where.target.name) for where in platforms(names, small_program().graph)] == expected


@pytest.mark.parametrize(
    ("system", "name", "expected"),
    [
        ("linux", "default", ["neon"]),
        ("linux", "linux", ["avx512", "avx2", "neon"]),
        ("darwin", "default", ["avx512", "avx2", "neon"]),
        ("darwin", "windows", ["avx512", "avx2"]),
    ],
)
def test_an_arm_machine_that_saves_for_others_includes_x86(system, name, expected, monkeypatch):
    graph = small_program().graph
    with monkeypatch.context() as arm:
        arm.setattr(sys, "platform", system)
        arm.setattr("platform.machine", lambda: "arm64")
        chosen = platforms(name, graph)
    assert [where.target.name for where in chosen] == expected


@pytest.mark.parametrize("name", ["windows-aarch64", "macos", "darwin-avx2", ""])
def test_a_system_that_has_no_code_is_refused(name):
    with pytest.raises(ValueError, match=r"not a known target.*windows-avx2"):
        saved(name)


def test_a_runtime_runs_its_own_systems_code_and_never_anothers(monkeypatch):
    foreign, both = saved(f"{OTHER}-x86_64"), saved([f"{OTHER}-x86_64", f"{HERE}-x86_64"])
    np.testing.assert_allclose(runtime.load(foreign)(X), EXPECTED, rtol=1e-5)
    monkeypatch.setattr(rebuild, "_has_llvmlite", lambda: False)
    with pytest.raises(drypoint.ArchiveError, match=f'no code for this CPU.*"{HERE}-x86_64"'):
        runtime.load(foreign)
    np.testing.assert_allclose(runtime.load(both)(X), EXPECTED, rtol=1e-5)


def test_another_systems_code_needs_no_newer_format():
    assert runtime.format.archive.Archive(saved("windows-x86_64")).version == 1


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 256).eval()


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Runs `drypoint export` on `layer`, named by the whole path of a file. Gives what it printed."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "elsewhere.py").write_text(f"from {__name__} import layer")

    def run(*options):
        status = main(
            ["export", f"{tmp_path / 'elsewhere.py'}:layer", "x=f32[3,256]", "-o", str(tmp_path / "a.dry"), *options]
        )
        printed = capsys.readouterr()
        assert status == 0 and "warning" not in printed.err, printed.err
        return printed.out

    yield run
    sys.modules.pop("elsewhere", None)


def test_the_command_says_when_it_has_not_run_the_files_code(export):
    assert "was not run" in export("--target", f"{OTHER}-x86_64")
    assert "was not run" not in export("--target", f"{OTHER}-x86_64,x86_64")


@pytest.mark.interpreted
@pytest.mark.parametrize(("precision", "tolerance"), [("float", 1e-5), ("int8", 0.05), ("int4", 0.3)])
def test_a_system_that_runs_no_native_code_still_makes_files(precision, tolerance, export, tmp_path, monkeypatch):
    with monkeypatch.context() as macos:
        macos.setattr(libraries, "_PLATFORMS", ())
        printed = export("--target", "linux-x86_64,windows-x86_64", "--precision", precision)
    assert "torch's kernels: the machine code was not run" in printed
    assert precision == "float" or precision in printed
    monkeypatch.setattr(rebuild, "_has_llvmlite", lambda: False)
    x = torch.randn(3, 256)
    expected = layer()(x).detach().numpy()
    error = runtime.load(tmp_path / "a.dry")(x.numpy()) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("panel", [1, 16])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_torch_quantises_weights_as_generated_code_does(bits, panel):
    graph = parse(f"""
        graph f(w: f32[2, 21, 3, 100]):
          words, scales = quantise_weights w, bits={bits}, run=64, panel={panel}
          return words, scales
    """)
    weight = torch.randn(2, 21, 3, 100)
    weight[0, 0] = 0
    (words, scales), (native_words, native_scales) = run_graph(graph, [weight], {}), NativeGraph(graph)(weight)
    torch.testing.assert_close(scales, native_scales, rtol=1e-5, atol=0)
    assert words.shape == native_words.shape
    assert (words != native_words).float().mean() < 0.02  # a few weights round the other way
