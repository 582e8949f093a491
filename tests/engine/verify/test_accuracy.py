import copy
from dataclasses import replace

import inprocess
import planted
import pytest
import torch
from inprocess import accuracy_check_for, spoil_kernels

import torchmedic
from torchmedic.calls.difference import agrees, allowed_error, difference, flatten
from torchmedic.engine.processes.process import Failure
from torchmedic.kernels.onednn import operators as onednn
from torchmedic.records.protocol.verify import CheckOutputs
from torchmedic.records.run import Variant
from torchmedic.report.coverage import summarise_coverage
from torchmedic.runtime.serving.version import Version
from torchmedic.worker.verify.blame import LayerCheck

GRAPH = {"graph": "on"}
LAST = {"layout": "channels_last"}
FAST = LAST | {"prepack": "on", "fuse": "on"}
needs_onednn = pytest.mark.skipif(not onednn.supports(torch.float32), reason="needs oneDNN")


@pytest.fixture
def session():
    with inprocess.session() as opened:
        yield opened


def judge(session, name, knobs=LAST, **options):
    accuracy = accuracy_check_for(session, name, **{"raw": True} | options)
    checked = accuracy.judge(Variant(knobs))
    accuracy.report(checked)
    return checked


def found(session):
    return [(finding.rule, finding.module) for finding in session.run.findings]


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("wrong_element", ["1"]),
        ("two_faults", ["1", "3"]),
        ("nan", ["1"]),
        ("tiny", ["1"]),
        ("hidden", ["1"]),
        ("flat_only", ["1"]),
        ("in_place", ["1"]),
        ("called_twice", ["1.shared"]),
        ("functional", ["1"]),
    ],
)
def test_only_the_module_at_fault_is_blamed(session, name, modules):
    assert not judge(session, name).passed
    assert found(session) == [("wrong-result", module) for module in modules]


def test_a_fault_gives_the_count_the_worst_element_and_the_kernel(session):
    [fault] = judge(session, "wrong_element", thorough=True).faults
    found = fault.difference
    assert (found.count, found.total, found.index) == (1, 2 * 4 * 7 * 7, [0, 1, 2, 3])
    assert found.error == pytest.approx(1, rel=1e-3) and fault.allowed == 1e-4
    assert fault.kernel.startswith("aten::")
    assert "on your data, at output[0, 1, 2, 3]" in fault.describe()


def test_a_fault_at_the_large_end_of_a_range_is_found(session):
    [fault] = judge(session, "large_only", inputs=["1x3x8..40x8"]).faults
    assert (fault.module, fault.probe) == ("1", "random input of large size")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "sound",
        "stateful",
        "hooked",
        "noise_layer",
        "reflect",
        "padded_encoder",
        "half",
        "scripted",
        "one_key",
    ],
)
def test_an_honest_model_raises_no_alarm(session, name):
    accuracy = accuracy_check_for(session, name, raw=True, grad=True)
    for knobs in ({}, {"onednn": "off"} if name == "padded_encoder" else LAST):
        checked = accuracy.judge(Variant(knobs))
        assert checked.passed, checked.reason
    assert found(session) == []


def test_amplified_rounding_is_not_a_wrong_result(session):
    checked = judge(session, "amplifying")
    first = checked.result.details["probes"][0]
    assert first["error"] > first["allowed"]
    assert checked.passed


def test_noise_in_a_modules_own_code_is_neither_passed_nor_called_wrong(session):
    checked = judge(session, "noise_in_own_code")
    assert (checked.result.status, found(session)) == ("skipped", [])
    assert "random numbers" in checked.reason
    assert judge(session, "noise_in_own_code", {}).passed


def test_garbage_is_both_wrong_and_nondeterministic(session):
    judge(session, "varying")
    assert found(session) == [("wrong-result", "1"), ("nondeterministic", "1")]


def test_a_kernel_that_is_right_every_other_call_does_not_pass(session):
    assert not judge(session, "every_other_call").passed
    assert ("nondeterministic", "1") in found(session)


@pytest.mark.parametrize(
    ("name", "gradient"),
    [("wrong_weight_gradient", "gain"), ("wrong_functional_gradient", "output of first")],
)
def test_a_wrong_gradient_is_found_only_when_asked_for(session, name, gradient):
    assert judge(session, name).passed
    checked = judge(session, name, grad=True)
    assert [(f.module, f.gradient) for f in checked.faults] == [("1", gradient)]
    assert checked.result.value("gradient_error") == pytest.approx(0.01, rel=1e-2)


def test_strides_of_outputs_and_gradients_are_recorded(session):
    details = judge(session, "sound", grad=True).result.details
    assert details["strides"]["output"]["strides"] == [100, 1, 20, 4]
    assert details["gradient_strides"]["input"]["layout"] == "channels_last"
    assert details["gradient_strides"]["0.weight"]["shape"] == [4, 3, 3, 3]


def test_admit_spares_the_one_layer_whose_graph_is_wrong_and_keeps_the_knob(session, monkeypatch):
    spoil_kernels(monkeypatch, lambda node: node.place.module == "3")
    checked = accuracy_check_for(session, "sound").admit(Variant(GRAPH))
    assert checked.passed and checked.variant == Variant(GRAPH, {"3": {"rewrite": False}})
    assert found(session) == [("wrong-result", "3")]


def test_a_graph_that_is_wrong_only_as_a_whole_is_rejected(session, monkeypatch):
    spoil_kernels(monkeypatch, lambda node: node.args[2] is not None)  # A folded batch norm.
    checked = accuracy_check_for(session, "sound").admit(Variant(GRAPH))
    assert not checked.passed and "did not match" in checked.reason
    assert found(session) == [("wrong-result", "")]


def test_right_layers_do_not_excuse_a_graph_that_is_wrong_on_a_later_input(session, monkeypatch):
    run = Version.run

    def wrong_on_flat_input(version, leaves, seconds=None):
        results = run(version, leaves, seconds)
        is_flat = len(version.lowered.layers) > 1 and leaves[0].std(dim=(2, 3)).max() < 0.1
        return [result + 1 for result in results] if is_flat else results

    monkeypatch.setattr(Version, "run", wrong_on_flat_input)
    assert not accuracy_check_for(session, "sound").admit(Variant(GRAPH)).passed


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_model_that_hardly_follows_its_input_is_judged_by_its_layers(
    session, monkeypatch, is_spoilt
):
    spoil_kernels(monkeypatch, lambda node: is_spoilt and node.place.module == "0")
    accuracy = accuracy_check_for(session, "fading")
    assert accuracy.judge(Variant(GRAPH)).passed != is_spoilt
    assert "judged by its inner layers" in summarise_coverage(session.run)
    assert not accuracy.judge(Variant({"dtype": "bfloat16"})).passed


def test_assert_equivalent_judges_the_answers_of_a_model_that_has_dropped_its_graph(monkeypatch):
    spoil_kernels(monkeypatch, lambda node: True)
    model, x = planted.sound()
    with pytest.warns(UserWarning, match="its own Python runs"):
        torchmedic.assert_equivalent(model, torchmedic.optimize(copy.deepcopy(model)), x)


def test_a_model_that_gets_no_graph_is_skipped_with_the_reason(session):
    checked = accuracy_check_for(session, "printing").judge(Variant(GRAPH))
    assert (checked.result.status, checked.result.details["knob"]) == ("skipped", "graph")
    assert "the model has no graph" in checked.reason and "print" in checked.reason


def test_a_knob_that_changes_the_outputs_type_is_rejected(session, monkeypatch):
    def install(runtime):
        runtime.wrap(runtime.root, lambda run, args, kwargs: run(*args, **kwargs).double())

    monkeypatch.setattr("torchmedic.runtime.knobs.fastpath.install", install)
    checked = accuracy_check_for(session, "sound").admit(Variant({"fastpath": "off"}))
    assert not checked.passed and "float64" in checked.reason


@pytest.mark.parametrize("name", ["wrong_element", "viewer"])
def test_a_graph_shows_the_models_code_no_other_layout(session, name):
    checked = accuracy_check_for(session, name).admit(Variant(LAST))
    assert checked.passed and checked.variant == Variant(LAST)
    assert found(session) == []


@needs_onednn
@pytest.mark.parametrize(
    "knobs", [GRAPH, FAST, {"layout": "blocked"}, FAST | {"tile": 64}], ids=str
)
def test_our_graphs_pass_with_no_exception(session, knobs):
    accuracy = accuracy_check_for(session, "stack")
    variant = Variant(knobs, accuracy.info.layers)
    checked = accuracy.admit(variant)
    assert checked.passed and checked.variant == variant


def test_a_narrowed_dtype_is_held_to_the_tolerance_and_is_no_finding_for_the_doctor(session):
    narrow = {"dtype": "bfloat16"}
    assert judge(session, "sound", narrow, raw=False, tolerance=0.1).passed
    assert not judge(session, "sound", narrow, raw=False, tolerance=1e-5).passed
    assert found(session) == []


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([1.0, torch.nan, torch.inf], [1.0, torch.nan, torch.inf], 0),
        ([1.0, 2.0], [1.0, torch.nan], torch.inf),
        ([1.0, torch.inf], [1.0, -torch.inf], torch.inf),
        ([1.0, 4.5, torch.inf], [1.0, 4.0, torch.inf], 0.125),
        ([0.0], [2.7e-41], 0),
        ([0.0], [2e-37], 1),
        ([1.0], [1.0, 1.0], torch.inf),
    ],
)
def test_error_is_the_worst_element_over_the_scale(got, expected, error):
    pair = flatten(torch.tensor(got)), flatten(torch.tensor(expected))
    assert difference(*pair).error == error
    assert agrees(*pair, torch.float32) == (error == 0)


def test_integers_are_counted_and_have_no_error():
    got = flatten({"score": torch.ones(2), "ids": torch.tensor([5, 2**60 + 1, 7])})
    expected = flatten({"score": torch.ones(2), "ids": torch.tensor([5, 2**60, 7])})
    found = difference(got, expected)
    assert (found.error, found.mismatched, found.integers) == (0, 1, 3)
    assert found.exceeds(0.5) and found.position == "output.ids[1]"
    assert not agrees(got, expected, torch.float32)


def test_a_flushed_subnormal_is_counted():
    assert difference(flatten(torch.zeros(1)), flatten(torch.tensor([2.7e-41]))).flushed == 1


def test_the_allowed_error_is_the_floor_or_sixteen_plain_errors():
    assert allowed_error(torch.float32, 1e-7) == 1e-4
    assert allowed_error(torch.float32, 1e-4) == 16e-4


def test_layers_are_checked_once_for_each_set_of_kernels(session, monkeypatch):
    monkeypatch.setattr("torchmedic.worker.load.variant.require_in_effect", lambda knobs: None)
    accuracy, passes, real = accuracy_check_for(session, "sound", raw=True), [], LayerCheck.run
    monkeypatch.setattr(LayerCheck, "run", lambda *args: passes.append(real(*args)))
    counts = []
    for knobs in (LAST, LAST | {"cache": 16}, LAST | {"onednn": "off"}):
        assert accuracy.judge(Variant(knobs), accuracy.probes[:1]).passed
        counts.append(len(passes))
    assert counts == [1, 1, 2]


def test_a_fault_that_only_a_memory_knob_brings_out_is_found_and_names_it(session, monkeypatch):
    """A kernel that reads stale memory is right or wrong by what the allocator left there."""
    knobs = {}
    monkeypatch.setattr("torchmedic.worker.load.variant.require_in_effect", knobs.update)
    monkeypatch.setattr(planted, "spoil", lambda y: y + 1 if "cache" in knobs else y)
    accuracy = accuracy_check_for(session, "wrong_element", raw=True)
    assert accuracy.admit(Variant(LAST)).variant == Variant(LAST)
    checked = accuracy.admit(Variant(LAST | {"cache": 16}))
    assert [fault.module for fault in checked.faults] == ["1"]
    assert [finding.knobs for finding in session.run.findings] == [LAST | {"cache": 16}]


def test_admit_runs_only_the_probes_that_are_new_to_a_variant(session, monkeypatch):
    accuracy, sent, send = accuracy_check_for(session, "sound"), [], inprocess.Worker.send
    monkeypatch.setattr(inprocess.Worker, "send", lambda w, r: sent.append(r) or send(w, r))
    quick = accuracy.admit(Variant(LAST), accuracy.probes[:2])
    full = accuracy.admit(Variant(LAST))
    paths = [request.path for request in sent if isinstance(request, CheckOutputs)]
    assert quick.passed and paths == [probe.path for probe in accuracy.probes]
    sent.clear()
    again = accuracy.admit(Variant(LAST))
    assert again.passed and sent == [] and again.result.metrics == full.result.metrics


def test_a_crash_in_an_unwatched_call_still_names_its_module(session):
    accuracy = accuracy_check_for(session, "pretend_crash", raw=True)
    accuracy.report(accuracy.judge(Variant(LAST), [replace(accuracy.probes[1], layers=False)]))
    assert found(session) == [("kernel-crash", "1")]


def test_admit_blames_no_layer_for_running_out_of_memory(session, monkeypatch):
    def too_large(*args, **kwargs):
        raise Failure("failed", "used too much", {"running": "1", "recent": ["0"]})

    accuracy = accuracy_check_for(session, "sound")
    monkeypatch.setattr(inprocess.Worker, "receive", too_large)
    assert accuracy.admit(Variant(LAST)).reason == "used too much"
    assert len(session.run.results) == 1
