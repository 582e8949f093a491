from pathlib import Path

import inprocess
import pytest

from torchmedic.engine.brackets import settle_brackets
from torchmedic.workloads.workload import Workload

MODELS = """
import torch
dense = torch.nn.Linear(4, 2)
class Listed(torch.nn.Module):
    def forward(self, rows):
        assert type(rows) is list
        return rows[0] * 2
"""


@pytest.mark.parametrize(
    ("name", "given", "settled"),
    [
        ("dense", "[3x4]", "3x4"),
        ("Listed", "[3x4]", "[3x4]"),
        ("dense", "[3x5]", "[3x5]"),
    ],
)
def test_brackets_are_a_shape_as_released_for_a_model_that_takes_no_list(name, given, settled):
    Path("bracketed.py").write_text(MODELS)
    with inprocess.session() as session:
        workload = settle_brackets(session, Workload(f"bracketed.py:{name}", [given]))
    assert list(workload.inputs) == [settled]
    assert bool(session.run.notes) == (settled != given)
