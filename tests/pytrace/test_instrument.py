"""The instrumenter on each supported Python that is on the PATH, under pyenv, or named in DRYPOINT_TEST_PYTHONS."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_python


def find_python(minor):
    if sys.version_info[:2] == (3, minor):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    named = os.environ.get("DRYPOINT_TEST_PYTHONS", "").split(os.pathsep)
    candidates = [*named, shutil.which(f"python3.{minor}"), *pyenv.glob(f"versions/3.{minor}.*/bin/python")]
    for python in filter(None, candidates):
        if subprocess.run([python, "--version"], capture_output=True, text=True).stdout.startswith(
            f"Python 3.{minor}."
        ):
            return python
    pytest.skip(f"Python 3.{minor} is not installed")


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_the_instrumenter(minor):
    code = "from tests.pytrace.instrumented_programs import main; main()"
    assert run_python(code, python=find_python(minor)) == f"9 checks on 3 {minor}\n"
