import json
from xml.etree import ElementTree

from benchmarks import report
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
