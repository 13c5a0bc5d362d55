"""Build the `drypoint-runtime` wheel: the part of the package that needs no torch, depending on NumPy alone.

The compiler's stages come too. They are imported only to rebuild an archive's code, if llvmlite is installed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("system", "ir", "runtime", "passes", "codegen", "backend", "cli")


def _pyproject() -> str:
    """Made from the full package's, so that the two cannot drift apart."""
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = full["project"]
    tables = {
        "build-system": full["build-system"],
        "project": {
            "name": "drypoint-runtime",
            "description": "Run Drypoint's .dry archives with only NumPy",
            "dependencies": [item for item in project["dependencies"] if item.startswith("numpy")],
            **{key: project[key] for key in ("version", "license", "license-files", "requires-python", "classifiers")},
        },
        "project.optional-dependencies": {"generate": project["optional-dependencies"]["generate"]},
        "project.scripts": project["scripts"],
        "tool.setuptools.package-data": full["tool"]["setuptools"]["package-data"],
    }
    lines = []
    for title, table in tables.items():
        lines += [f"[{title}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return "\n".join(lines)


def build(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        source, staged = ROOT / "src" / "drypoint", Path(scratch) / "src" / "drypoint"
        for name in PACKAGES:
            shutil.copytree(source / name, staged / name, ignore=shutil.ignore_patterns("__pycache__"))
        for path in filter(Path.is_file, source.iterdir()):
            shutil.copy(path, staged)
        shutil.copy(ROOT / "LICENSE", scratch)
        Path(scratch, "pyproject.toml").write_text(_pyproject())
        done = subprocess.run(
            [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=scratch, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        [wheel] = Path(scratch, "dist").glob("*.whl")
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("dist"), help="default: %(default)s")
    built = build(parser.parse_args().folder)
    print(f"{built}, {built.stat().st_size // 1024} KiB")
