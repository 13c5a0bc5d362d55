import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

from benchmarks import convert, report, samples, suite, worker
from tests.helpers import run_python


def test_a_short_run_checks_and_times_each_engine(tmp_path):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.svg"
    arguments = "--workloads policy_mlp --engines eager,drypoint --rounds 1 --seconds 0.01".split()
    printed = run_python("from benchmarks.run import main; main()", *arguments, "--json", figures, "--svg", chart)
    row = json.loads(figures.read_text())["workloads"]["policy_mlp"]
    assert row["eager"]["error"] == 0 and row["drypoint"]["error"] < 1e-4 and row["drypoint"]["recordings"] == 1
    assert "Live weights, against eager (1 of 8 workloads)" in printed
    assert "policy_mlp" in [element.text for element in ElementTree.parse(chart).iter()]


def test_a_ratio_is_taken_against_the_faster_peer_and_failures_show():
    def row(**calls):
        return {engine: {"call": call, "setup": 1, "peak": 1, "error": 0} for engine, call in calls.items()}

    workloads = {
        "vit": row(onnxruntime=8, openvino=9, drypoint=1),
        "resnet50": row(onnxruntime=3, openvino=1, drypoint=2),
    }
    text = report.markdown(
        {"machine": "", "workloads": workloads, "export": {}, "start-up": {}, "failures": ["x on y"]}
    )
    assert "| 2.00 | 0.50 (resnet50) | 8.00 (vit) |" in text
    assert text.endswith("Failed: x on y.")


def test_integer_engines_are_held_to_the_faster_peer_and_to_the_more_accurate_one():
    def cell(call, error, setup=1):
        return {"call": call, "error": error, "setup": setup, "peak": 1}

    peers = {"onnxruntime-int8": cell(6, 0.4), "openvino-int8": cell(9, 0.2)}
    workloads = {
        "vit": {**peers, "drypoint-int8": cell(3, 0.05, setup=3), "drypoint-frozen": cell(10, 0, setup=2)},
        suite.PROMPT: {"llama.cpp-q4_0": cell(4000, 0.2), "drypoint-int4": cell(1000, 0.1)},
    }
    text = report.markdown({"machine": "", "workloads": workloads, "export": {}, "start-up": {}, "failures": []})
    assert "(1 of 5 workloads) | 2.00 | 2.00 | 2.00 | 0.05 | 0.25 | 1.50 |" in text
    assert "| vit | 10.0 | 6.00 (0.4) | 9.00 (0.2) | 3.00 (0.05) |" in text
    assert "| int4 prompt, against Q4_0 | 4.00 |" in text and "(KL) | 128 (0.2) | 512 (0.1) |" in text


def test_errors_are_relative_l2_and_kl_from_eager():
    expected, found = torch.randn(2, 5, 7, dtype=torch.float64)
    divergence = F.kl_div(found.log_softmax(1), expected.softmax(1), reduction="batchmean")
    assert worker.mean_kl(found.numpy() + 1000, expected.numpy()) == pytest.approx(float(divergence))
    assert worker.relative_l2(1.25 * expected.numpy(), expected.numpy()) == pytest.approx(0.25)


def test_calibration_shares_nothing_with_what_is_measured():
    measured, calibration = (set(samples.paragraphs(calibration)) for calibration in (False, True))
    assert len(measured) > 100 and len(calibration) > 100 and not measured & calibration
    assert not {*samples.MEASURED_PHOTOGRAPHS["skimage"]} & {*samples.CALIBRATION_PHOTOGRAPHS["skimage"]}


def test_a_converted_file_is_kept_only_once_it_is_whole(tmp_path, monkeypatch):
    def write(target, workload, text, inputs):
        Path(target).write_text(text)
        if text == "half":
            raise OSError("the disk is full")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(convert.WRITERS, "model.onnx", write)
    with pytest.raises(OSError):
        convert.make("vit", "model.onnx", "half", ())
    assert [Path(convert.make("vit", "model.onnx", text, ())).read_text() for text in ("one", "two")] == ["one", "one"]
