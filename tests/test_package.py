import shutil
import subprocess
import sys
import zipfile

from tests.helpers import ROOT, run_python


def test_importing_it_imports_neither_torch_nor_llvm():
    assert run_python("import sys, drypoint; print({'torch', 'llvmlite'} & set(sys.modules))") == "set()\n"


def test_a_built_wheel_compiles_with_no_c_compiler(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    assert (installed / "drypoint" / "py.typed").exists()
    code = """
        import torch, drypoint
        fast = drypoint.compile(lambda x: (x @ x).relu() + 1, fullgraph=True)
        results = [fast(torch.ones(2, 2)).sum().item() for _ in range(2)]
        print(drypoint.__file__, results, drypoint.explain(fast).compiled_calls)
    """
    printed = run_python(code, PYTHONPATH=str(installed), PATH="", DRYPOINT_CACHE_DIR=str(tmp_path / "cache"))
    assert printed == f"{installed / 'drypoint' / '__init__.py'} [12.0, 12.0] 1\n"
