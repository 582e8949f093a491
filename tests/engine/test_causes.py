"""From a real model to the report's words, with workers in this process."""

from dataclasses import asdict, replace
from pathlib import Path

import inprocess
import pytest
import torch
from profiled import profile
from torch import nn

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.diagnosis import Diagnosis
from torchmedic.kernels.onednn.operators import supports
from torchmedic.records.observation import LayerProfile, Observation, OperatorProfile
from torchmedic.records.run import Comparison, Result, Run, Variant
from torchmedic.report.causes import causes
from torchmedic.report.prospects import prospects
from torchmedic.workloads.workload import Workload

needs_onednn = pytest.mark.skipif(not supports(torch.float32), reason="no oneDNN")


def workload(body, inputs):
    Path("net.py").write_text(f"import torch\nfrom torch import nn\n{body}\n")
    return Workload("net.py:net", inputs)


def test_a_refused_size_ends_the_first_look():
    halves = workload("net = nn.PixelUnshuffle(2)", ["1x1x8..64x8"])
    with inprocess.session() as session, pytest.raises(TorchmedicError) as caught:
        session.describe(halves)
    assert "at 1x1x9x8" in caught.value.message and "give it a step" in caught.value.hint


def test_a_parametrized_conv_counts_as_a_conv():
    normed = workload("net = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1))", ["1x2x8"])
    with inprocess.session() as session:
        info = session.describe(normed)
    assert info.has("Conv1d")


class Printing(nn.Conv2d):
    def forward(self, x):
        print(end="")
        return super().forward(x)


def test_a_module_that_has_no_graph_has_its_reason():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), Printing(4, 4, 1)).eval()
    found = profile(model, torch.randn(1, 4, 6, 6), knobs={"graph": "on"}).unreached
    assert found.keys() == {""} and "print" in found[""]


CONV = OperatorProfile("conv2d", "net.py:9", "a", "product", calls=2, seconds=0.08, flops=2e9)
SEEN = Observation(
    [LayerProfile(name, "Conv2d", 0.04, 0.4) for name in "ab"]
    + [LayerProfile("", "Net", 0.02, 0.2)],
    seconds=0.1,
    peak_gflops=100.0,
    bandwidth=1e10,
    operators=[CONV, OperatorProfile("cat", "net.py:12", kind="copy", seconds=0.02)],
)
PERMISSIONS = [
    {"knob": "runtime", "value": "onnxruntime", "allow": "runtime"},
    {"knob": "dtype", "value": "bfloat16", "allow": "lossy"},
]


def profiled(before, after=None, results=(), allow=(), **fields):
    sides = {"before": asdict(before)} | ({"after": asdict(after)} if after else {})
    layers = {side: seen.pop("layers") for side, seen in sides.items()}
    summary = {"observed": sides, "layers": layers, "needs_permission": PERMISSIONS, "allow": allow}
    return Run("doctor", results=list(results), summary=summary, **fields)


def report(*args, **options):
    return causes(profiled(*args, **options))


def test_the_report_has_operators_with_their_lines_and_totals_by_kind():
    _, operators, text = report(SEEN)
    assert operators.rows == [
        ["conv2d", "80.0 ms (80%)", "2", "net.py:9"],
        ["cat", "20.0 ms (20%)", "1", "net.py:12"],
    ]
    assert text.lines[0] == "By kind of layer, the time goes to Conv2d (80%) and Net (20%)."


def test_the_times_after_cannot_contradict_the_confirmed_gain():
    confirmed = [Comparison("r0", "r1", 2.0, 1.9, 2.1, "faster")]
    layers = report(SEEN, SEEN, recipe={"candidate": "r1"}, comparisons=confirmed)[0]
    assert (layers.rows[0][2], layers.rows[1][2]) == ("40.0 ms (40%)", "20.0 ms (40%)")


def test_a_layer_on_a_native_kernel_is_named_and_has_its_arithmetic():
    net = workload("net = nn.Sequential(nn.Linear(64, 32))", ["8x64"])
    with inprocess.session() as session:
        diagnosis = Diagnosis(session, net, session.describe(net))
        diagnosis.observe("before", Variant())
        diagnosis.observe("after", Variant({"kernels": "native"}))
    (row,) = [row for row in diagnosis.summary["layers"]["after"] if row["module"] == "0"]
    assert row["kernel"].startswith("native ") and "materialise" not in row["kernel"]
    assert row["gflops"] * row["seconds"] * 1e9 == pytest.approx(2 * 8 * 64 * 32)


def test_hot_layers_that_the_recipe_missed_share_a_line():
    after = replace(SEEN, unreached=dict.fromkeys("ab", "it has a forward of its own"))
    assert (
        "The recipe does not speed up module a and 1 more (80.0 ms): it has a forward of its own."
        in report(SEEN, after)[-1].lines
    )


def test_a_runtime_is_suggested_only_where_it_has_room_and_was_not_tried():
    def suggested(*args, **options):
        return "--allow runtime (onnxruntime)" in " ".join(prospects(profiled(*args, **options)))

    assert suggested(SEEN)
    confirmed = [Comparison("r0", "r1", 3.0, 2.9, 3.1, "faster")]
    assert not suggested(SEEN, recipe={"candidate": "r1"}, comparisons=confirmed)
    assert not suggested(replace(SEEN, operators=[replace(CONV, seconds=0.001, flops=1e3)]))
    assert not suggested(SEEN, allow=["runtime"])
    assert not suggested(SEEN, results=[Result("r0", "w", knobs={"runtime": "onnxruntime"})])


@pytest.mark.parametrize(("speedup", "suggested"), [(2.0, True), (0.4, False)])
def test_bfloat16_is_suggested_only_where_this_cpu_is_faster_in_it(speedup, suggested):
    lines = prospects(profiled(replace(SEEN, narrow_speedups={"bfloat16": speedup})))
    assert ("--allow lossy" in " ".join(lines)) == suggested
