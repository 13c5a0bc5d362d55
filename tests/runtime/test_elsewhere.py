"""Archives where there is no torch: with only the runtime wheel, and on an emulated Arm CPU."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import drypoint
from tests.helpers import ROOT
from tools import runtime_wheel

RUN = """
import importlib.util, platform, sys
import numpy as np
from drypoint import runtime

case = np.load("case.npz")
results = [runtime.load("model.dry", threads=2, pack=pack)(case["image"]) for pack in (False, True)]
right = all(np.allclose(result, case["expected"], atol=1e-4) for result in results)
print(right, platform.machine(), [name for name in ("torch", "llvmlite") if importlib.util.find_spec(name)])
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 70), nn.GELU(), nn.Linear(70, 9), nn.Softmax(-1))

    def forward(self, image):
        patches = self.stem(image).flatten(2).transpose(1, 2)
        return self.block(nn.functional.scaled_dot_product_attention(patches, patches, patches))


def prepare(folder, targets):
    model, image = Net().eval(), torch.randn(3, 3, 20, 22)
    program = drypoint.export(model, (image[:2],), dynamic_shapes=({0: drypoint.Dim("batch")},))
    drypoint.save(program, folder / "model.dry", targets=targets)
    np.savez(folder / "case.npz", image=image, expected=model(image).detach())


def run(command, folder, *paths):
    environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PATH": "", "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_the_runtime_wheel_needs_only_numpy(tmp_path):
    wheel, site = runtime_wheel.build(tmp_path), tmp_path / "site"
    assert wheel.stat().st_size < 10**6
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    [metadata] = site.glob("drypoint_runtime-*/METADATA")
    assert [line for line in metadata.read_text().splitlines() if "Requires-Dist" in line] == [
        "Requires-Dist: numpy>=1.26",
        'Requires-Dist: tokenizers; extra == "generate"',
    ]
    for package in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / package.name).symlink_to(package)
    prepare(tmp_path, None)

    def python(*arguments):
        done = run([sys.executable, "-S", *arguments], tmp_path, site)
        return done.stdout + done.stderr

    assert python("-c", RUN) == f"True {os.uname().machine} []\n"
    assert "f32[batch, 3, 20, 22]" in python("-m", "drypoint", "inspect", "model.dry")
    assert "needs PyTorch and the full drypoint package" in python("-m", "drypoint", "demo")
    assert "needs the full drypoint package" in python("-c", "import drypoint; drypoint.compile")


def test_arm_code_under_qemu(tmp_path):
    """DRYPOINT_TEST_ARM_ROOT is a folder with an aarch64 Linux system in it, whose /usr/bin/python3 has NumPy."""
    qemu, system = shutil.which("qemu-aarch64"), os.environ.get("DRYPOINT_TEST_ARM_ROOT")
    if not qemu or not system:
        pytest.skip("needs qemu-aarch64 and DRYPOINT_TEST_ARM_ROOT")
    prepare(tmp_path, ["default", "aarch64"])
    done = run([qemu, "-L", system, f"{system}/usr/bin/python3", "-c", RUN], tmp_path, ROOT / "src")
    assert done.stdout == "True aarch64 []\n", done.stderr


@pytest.mark.parametrize(("cpu", "target"), [("max", "dotprod"), ("cortex-a53", "neon")])
def test_quantised_arm_code_under_qemu(cpu, target, tmp_path):
    qemu, system = shutil.which("qemu-aarch64"), os.environ.get("DRYPOINT_TEST_ARM_ROOT")
    if not qemu or not system:
        pytest.skip("needs qemu-aarch64 and DRYPOINT_TEST_ARM_ROOT")
    model, image = nn.Sequential(*(nn.Linear(200, 200) for _ in range(3))), torch.randn(3, 7, 200)
    program = drypoint.export(model, (image,), precision={"0": "int8", "1": "int4", "2": "int16"})
    drypoint.save(program, tmp_path / "model.dry", targets="aarch64")
    np.savez(tmp_path / "case.npz", image=image, expected=program.module()(image))
    script = RUN + "[entry] = runtime.format.archive.Archive('model.dry').entry_points().values()\n"
    script += "print(runtime.format.code.best_entry(entry).cpu)"
    done = run([qemu, "-cpu", cpu, "-L", system, f"{system}/usr/bin/python3", "-c", script], tmp_path, ROOT / "src")
    assert done.stdout == f"True aarch64 []\n{target}\n", done.stderr
