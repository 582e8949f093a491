"""The check compares with the user's own model, says what it covered, and is not fooled."""

from dataclasses import replace
from pathlib import Path

import inprocess
import pytest
import torch
from fakes import FakeLauncher

import torchmedic
from torchmedic import TorchmedicError
from torchmedic.calls.difference import flatten
from torchmedic.commands.check import failed
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.probes import make_probes
from torchmedic.records.protocol.load import Rewrite
from torchmedic.records.protocol.verify import ConfirmReference
from torchmedic.records.run import Variant
from torchmedic.report.assemble import view_of
from torchmedic.report.coverage import describe_coverage
from torchmedic.worker.handlers import HANDLERS
from torchmedic.worker.verify.comparison import compare
from torchmedic.workloads.workload import Workload

EXACT, LOSSY = Variant({"prepack": "on"}), Variant({"dtype": "bfloat16"})


@pytest.fixture
def session():
    with inprocess.session() as opened:
        yield opened


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("torchmedic.engine.session.Launcher", inprocess.Launcher)


def prepare(session, name, *inputs, seconds=1000, latency=None):
    workload = Workload(f"awkward:{name}", inputs)
    info = session.describe(workload)
    info = replace(info, latency=latency or info.latency)
    session.run.summary["inputs"] = info.inputs
    return AccuracyCheck(session, workload, info, make_probes(session, workload, info, seconds))


@pytest.fixture
def plant(monkeypatch):
    """Make every variant `change(output, *inputs)` of the user's model, with hidden layers."""

    def planted(change):
        class Changed(torch.nn.Module):
            def __init__(self, model):
                super().__init__()
                self.model = model

            def forward(self, *inputs):
                return change(self.model(*inputs), *inputs)

        def rewrite(state, variant):
            state.model, state.origins = Changed(state.original), {}

        monkeypatch.setitem(HANDLERS, Rewrite, rewrite)

    return planted


def said(session):
    return " ".join(describe_coverage(session.run))


def findings(session):
    return [(finding.rule, finding.module) for finding in session.run.findings]


@pytest.mark.parametrize("name", ["hook_features", "features_through_a_global"])
def test_the_users_own_model_judges_meaning(session, plant, name):
    accuracy = prepare(session, name)
    plant(lambda output, x: output)
    assert accuracy.judge(Variant()).passed
    plant(lambda output, x: torch.zeros_like(output))
    assert not accuracy.judge(EXACT).passed


def test_a_copy_that_behaves_otherwise_is_no_reference_and_no_finding(session):
    prepare(session, "features_through_a_global")
    assert findings(session) == [] and session.run.summary["coverage"]["float64"] == 0
    assert any("A copy of the model" in note for note in session.run.notes)


def test_every_real_request_is_checked(session, plant):
    accuracy = prepare(session, "linear")
    last = [probe for probe in accuracy.probes if probe.input.kind == "data"][-1]
    with session.worker_with(accuracy.workload, Variant()) as worker:
        [marked] = worker.state.requests.get(last.input.request).args
    plant(lambda output, x: output + torch.equal(x, marked))
    assert f"on request {last.input.request} of your data" in accuracy.judge(EXACT).reason
    assert "all your 20 real calls and 3 generated probes" in said(session)


def test_a_sample_is_stated_and_holds_the_extremes(session):
    accuracy = prepare(session, "linear", seconds=100, latency=10)
    with session.worker_with(accuracy.workload, Variant()) as worker:
        peaks = [float(call.args[0].abs().max()) for call in worker.state.requests.calls]
    checked = [probe.input.request for probe in accuracy.probes if probe.input.kind == "data"]
    assert peaks.index(max(peaks)) in checked and len(checked) < 20
    assert f"{len(checked)} of your 20 real calls" in said(session)
    assert sum(probe.cost for probe in accuracy.probes) <= 100


def test_the_references_keep_to_the_runs_room_on_the_disk(session):
    size = Path(prepare(session, "linear").probes[0].path).stat().st_size
    used = session.disk_limit - session.disk_room()
    session.disk_limit = used + 6.5 * size
    assert 2 <= len(prepare(session, "linear").probes) <= 6
    assert session.disk_room() >= 0
    assert "for lack of room" in session.run.notes[-1]


def test_a_slow_model_gets_two_calls_and_no_float64():
    launcher = FakeLauncher(lambda knobs: 5.0)
    with launcher.session() as session:
        probes = make_probes(session, Workload("demo"), launcher.info, seconds=12)
    assert [(each.input.kind, each.layers) for each in probes] == [
        ("random", False),
        ("flat", False),
    ]
    assert launcher.sent(ConfirmReference) == []
    assert "none of them with a float64 copy's. Each layer was checked by itself on none" in said(
        session
    )


def test_an_output_that_a_later_call_overwrites_is_refused(session, plant):
    shared = torch.zeros(2, 4)
    plant(lambda output, x: shared.copy_(output))
    assert "overwrote output of an earlier call" in prepare(session, "linear").judge(EXACT).reason


def test_a_model_may_reuse_its_own_output(session):
    assert prepare(session, "own_output_buffer").judge(Variant({"onednn": "off"})).passed


def test_a_variant_that_writes_to_its_input_is_refused(session, plant):
    plant(lambda output, x: (x.zero_(), output)[1])
    assert "writes to its input" in prepare(session, "linear").judge(EXACT).reason


@pytest.mark.parametrize(
    ("name", "inputs", "is_padded"),
    [
        ("tagger", (), lambda ids, mask: not mask.all()),
        ("tagger", ("2x8..16:int64", "2x8..16:int64"), lambda ids, mask: not mask.all()),
        ("padded_ids", (), lambda ids: (ids[:, -1] == 0).any()),
        ("undeclared_padding_id", (), lambda ids: (ids == 7).any()),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_variant_that_is_wrong_only_with_padding_is_refused(
    session, plant, name, inputs, is_padded
):
    def change(output, *given):
        if not is_padded(*given):
            return output
        return {"tags": output["tags"] + 1} if isinstance(output, dict) else output + 1

    accuracy = prepare(session, name, *inputs)
    assert accuracy.judge(Variant()).passed and findings(session) == []
    plant(change)
    assert "on padded input" in accuracy.judge(EXACT).reason
    assert "(1 with padding)" in said(session)


def test_masked_positions_count_for_an_exact_variant_and_not_for_a_lossy_one(session, plant):
    accuracy = prepare(session, "tagger")
    plant(lambda output, ids, mask: {"tags": output["tags"] + (1 - mask[..., None])})
    reason = accuracy.judge(EXACT).reason
    assert "at output.tags[" in reason and "a masked position" in reason
    checked = accuracy.judge(LOSSY)
    assert checked.passed and checked.result.value("error") < 1e-6
    session.run.summary["gate"] = checked.result.id
    assert "Masked positions do not count" in said(session)


@pytest.mark.parametrize(
    "change", [lambda tags, mask: tags + mask, lambda tags, mask: tags * mask / mask]
)
def test_a_lossy_variant_may_not_be_off_at_real_positions_or_nan_at_masked(session, plant, change):
    plant(lambda output, ids, mask: {"tags": change(output["tags"], mask[..., None])})
    assert not prepare(session, "tagger").judge(LOSSY).passed


@pytest.mark.parametrize("variant", [EXACT, LOSSY])
def test_one_wrong_label_is_counted_and_placed(session, plant, variant):
    def flip(labels, x):
        labels[0, 2, 3] += 1
        return labels

    accuracy = prepare(session, "label_map")
    baseline = accuracy.judge(Variant()).result
    assert baseline.value("error") == 0 and baseline.details["integers"]["mismatched"] == 0
    plant(flip)
    reason = accuracy.judge(variant).reason
    assert "1 of 49 integers" in reason and "output[0, 2, 3]" in reason


@pytest.mark.parametrize("sizes", ["8..16x8..16", "8..16x12..20"])
def test_ranges_are_tried_at_unequal_sizes(session, plant, sizes):
    plant(lambda output, x: output + (x.shape[2] > x.shape[3]))
    assert "random input of 1x3x16x" in prepare(session, "conv", f"1x3x{sizes}").judge(EXACT).reason
    assert session.run.summary["coverage"]["tied"] == []


@pytest.mark.parametrize(
    ("name", "inputs", "tied"),
    [
        ("squares_only", ["1x8..16x8..16"], [[[0, 1], [0, 2]]]),
        ("pair", ["3x1..16x1..16", "1x1..16x1..16"], [[[0, 1], [1, 1]], [[0, 2], [1, 2]]]),
    ],
)
def test_ranges_that_the_model_needs_equal_are_recorded_as_tied(session, name, inputs, tied):
    assert prepare(session, name, *inputs).judge(Variant()).passed
    assert session.run.summary["coverage"]["tied"] == tied
    assert "input 0.shape[1] = " in said(session) and "the model refuses" in said(session)
    assert session.run.notes == []


def test_outputs_that_hold_nothing_verify_nothing(session, in_process):
    accuracy = prepare(session, "no_detections", "4..8x16")
    assert accuracy.probes == [] and not accuracy.admit(LOSSY).passed
    assert said(session).startswith("Not verified") and "--data" in said(session)
    with pytest.raises(TorchmedicError, match=r"not verified: .*empty"):
        torchmedic.check("awkward:no_detections", ["4x16"], vary=["onednn=off"])


def test_a_constant_output_verifies_no_loss(session):
    checked = prepare(session, "all_background", "4..8x16").admit(LOSSY)
    assert not checked.passed and "hardly follow the input" in checked.reason
    assert "judged by its inner layers" in said(session)


def test_assert_equivalent_refuses_to_compare_empty_outputs():
    model = torch.nn.Identity()
    with pytest.raises(TorchmedicError, match="nothing was compared"):
        torchmedic.assert_equivalent(model, model, torch.zeros(0, 4))


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("distances", "precision-loss"),
        ("nearest_site", "precision-loss"),
        ("variance", "precision-loss"),
        ("variance_in_one_request", "precision-loss"),
        ("functional_dropout", "nondeterministic"),
        ("attention_dropout", "nondeterministic"),
        ("dropout_made_in_forward", "nondeterministic"),
        ("dropout_by_hand", "nondeterministic"),
        ("drop_path", "nondeterministic"),
    ],
)
def test_a_fault_in_the_models_own_code_is_found_at_its_module(in_process, name, rule):
    run = torchmedic.check(f"awkward:{name}", vary=["onednn=off"], repro="bugs")
    [finding] = run.findings
    assert failed(run) and (finding.rule, finding.module) == (rule, "1")
    assert {row[1].partition(",")[0] for row in view_of(run).blocks[0].rows} == {
        "same as the model"
    }
    assert rule != "nondeterministic" or "awkward.py:" in finding.message


@pytest.mark.parametrize(
    "name",
    [
        "ranked_boxes",
        "top_boxes",
        "quantised",
        "log_with_epsilon",
        "masked_attention",
        "unused_dropout",
        "variational",
        "sampling",
        "monte_carlo",
    ],
)
def test_ties_and_noise_on_purpose_raise_no_alarm(in_process, name):
    run = torchmedic.check(f"awkward:{name}", vary=["onednn=off"])
    assert not failed(run) and [result.status for result in run.results] == ["ok", "ok"]
    assert run.summary["coverage"]["real_calls_checked"] == 1


def test_a_wrong_variant_does_not_hide_behind_ties_or_lost_precision(session, plant):
    plant(lambda output, x: 1.01 * output)
    for name in ("top_boxes", "distances"):
        assert not prepare(session, name).judge(EXACT).passed


@pytest.mark.parametrize("batched", [False, True])
def test_only_rows_with_tied_scores_may_change_places(batched):
    scores, boxes = torch.tensor([0.9, 0.5, 0.5, 0.1]), torch.rand(4, 4)

    def found(order, box_order=None):
        outputs = {"scores": scores[order], "boxes": boxes[box_order or order]}
        return flatten({k: torch.stack([v, v]) if batched else v for k, v in outputs.items()})

    expected = found([0, 1, 2, 3])
    assert compare(found([0, 2, 1, 3]), expected, 1e-4).reordered
    assert compare(found([1, 0, 2, 3]), expected, 1e-4).exceeds(1e-4)
    assert compare(found([0, 1, 2, 3], [1, 0, 2, 3]), expected, 1e-4).exceeds(1e-4)


@pytest.mark.parametrize("seconds", [1000, 1])
def test_a_cure_says_that_it_changes_the_answers(session, monkeypatch, seconds):
    real = torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: real(*args) + 1)
    workload = Workload("planted:transformer")
    info = replace(session.describe(workload), latency=1)
    accuracy = AccuracyCheck(session, workload, info, make_probes(session, workload, info, seconds))
    checked = accuracy.judge(Variant({"fastpath": "off"}))
    assert checked.passed and checked.changes_answers
