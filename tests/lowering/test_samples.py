"""A slice of PyTorch's own operator samples. `tools/operator_sweep.py` runs them all."""

import pytest
import torch

from tools import operator_sweep as sweep
from tools import operator_table


@pytest.mark.parametrize(
    ("mode", "dtype", "every"),
    [
        ("samples", torch.float32, 5),
        ("samples", torch.int64, 9),
        ("more-samples", torch.uint8, 31),
        ("in-place", torch.float32, 13),
        ("edges", torch.float64, 23),
        ("sizes", torch.float32, 29),
        ("gradients", torch.float32, 19),
        ("second-gradients", torch.float64, 41),
    ],
)
def test_samples_agree_with_eager(mode, dtype, every):
    verdicts = {sweep.name_of(info): sweep.judge(info, dtype, mode, limit=1) for info in sweep.operators()[1::every]}
    verdicts = {name: verdict for name, verdict in verdicts.items() if verdict}
    assert not {name: verdict for name, verdict in verdicts.items() if verdict[0] in ("wrong", "failed")}
    assert sum(verdict == "native" for verdict, _ in verdicts.values()) >= 0.7 * len(verdicts) > 0


def test_the_sweep_notices_a_wrong_lowering(monkeypatch):
    from drypoint.lowering import OPERATORS

    monkeypatch.setitem(OPERATORS, "logaddexp2", OPERATORS["logaddexp"])
    (info,) = sweep.operators(["logaddexp2"])
    assert sweep.judge(info, torch.float32)[0] == "wrong"


def test_core_aten_is_native():
    assert operator_table.core_left_to_torch() == []


def test_the_table_in_the_docs_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run tools/operator_table.py"
