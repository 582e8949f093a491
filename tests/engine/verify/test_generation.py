"""The accuracy check and the timing of `generate`."""

import inprocess
import pytest
import torch

from torchmedic.engine.measure.tokens import seconds_for_equal_work, token_metrics
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.probes import make_probes
from torchmedic.records.run import Run, Variant
from torchmedic.report.generation import refused_for_its_text, same_tokens
from torchmedic.worker.call import Call
from torchmedic.worker.generation import time_generation
from torchmedic.worker.load import variant
from torchmedic.worker.verify.generation import recording, teacher_forced
from torchmedic.workloads.workload import Workload

generators = pytest.importorskip("generators")


def judge(name, keeps_text=False, knobs=None, **params):
    workload = Workload(f"generators:{name}", params=params, call="generate")
    with inprocess.session() as session:
        info = session.describe(workload)
        probes = make_probes(session, workload, info, 1000)
        return AccuracyCheck(session, workload, info, probes, keeps_text=keeps_text).judge(
            Variant(knobs or {})
        )


@pytest.fixture
def plant(monkeypatch):
    """Have each variant spoilt by a function of the tuned model."""

    def install(spoil):
        def spoilt(*args, **kwargs):
            model = tune(*args, **kwargs)
            spoil(model)
            return model

        monkeypatch.setattr(variant, "tune", spoilt)

    tune = variant.tune
    return install


def change_output(module, change):
    run = module.forward
    module.forward = lambda *args, **kwargs: change(run(*args, **kwargs))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("llama", {}),
        ("llama", {"do_sample": True}),
        ("llama", {"dtype": "bfloat16"}),
        ("gpt2", {"num_beams": 2}),
        ("t5", {"return_dict_in_generate": True, "output_scores": True}),
        ("own_loop", {}),
    ],
)
def test_a_right_variant_writes_the_same_text_and_has_its_logits_compared(name, params):
    checked = judge(name, **params)
    assert checked.passed, checked.reason
    tokens = checked.result.details["tokens"]
    assert tokens["same_text"] == tokens["calls"] >= 2
    assert tokens["positions"] >= 8
    assert "output.logits" in checked.result.details["strides"]


def test_the_graphs_of_a_generation_are_checked_at_each_step():
    checked = judge("llama", knobs={"graph": "on"})
    assert checked.passed, checked.reason
    assert checked.result.details["tokens"]["positions"] >= 8 and checked.result.value("error") > 0


def test_a_fault_that_changes_no_token_is_found_in_its_layer(plant):
    plant(lambda model: change_output(model.lm_head, lambda logits: logits * 1.01))
    assert [fault.module for fault in judge("llama").faults] == ["lm_head"]


def test_a_fault_that_shows_only_in_decoding_is_found(plant):
    def spoil(model):
        layer = model.model.layers[0].mlp.down_proj
        change_output(layer, lambda y: y * 1.01 if y.shape[1] == 1 else y)

    plant(spoil)
    assert [fault.module for fault in judge("llama").faults] == ["model.layers.0.mlp.down_proj"]


def test_a_fault_outside_forward_is_not_taken_for_rounding(plant):
    plant(lambda model: setattr(model, "gain", 1.05))
    assert [fault.module for fault in judge("own_loop").faults] == [""]


def tied_loop():
    """Tokens 0 and 1 always lead, with equal logits."""
    model, requests = generators.own_loop()
    with torch.no_grad():
        model.head.weight[1], model.head.bias[:2] = model.head.weight[0], 9
    return model, requests


def test_another_token_at_a_near_tie_passes_and_is_reported(plant, monkeypatch):
    monkeypatch.setattr(generators, "tied_loop", tied_loop, raising=False)
    nudge = torch.zeros(generators.VOCABULARY).index_fill(0, torch.tensor(1), 1e-5)
    plant(lambda model: change_output(model.head, lambda logits: logits + nudge))
    checked = judge("tied_loop")
    assert checked.passed, checked.reason
    tokens = checked.result.details["tokens"]
    assert tokens["same_text"] == 0
    assert tokens["flipped"] == tokens["positions"]
    assert tokens["widest_lead"] < 1e-5
    assert "another text than the original in 3 of 3" in same_tokens(checked.result)

    refused = judge("tied_loop", keeps_text=True)
    assert not refused.passed
    assert not refused.faults
    assert "--allow lossy" in refused_for_its_text(Run("doctor", results=[refused.result]))


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_another_model_is_forced_along_the_originals_tokens(settings):
    (original, requests), (other, _) = generators.llama(**settings), generators.llama()
    call, steps = Call((), requests[1], "generate"), []
    torch.manual_seed(0)
    theirs = recording(call, steps).to(original)
    torch.manual_seed(0)
    ours = teacher_forced(call, steps).to(other)
    assert torch.equal(ours.tokens, theirs.tokens)
    assert not torch.equal(ours.logits.argmax(1), theirs.logits.argmax(1))
    assert not torch.equal(call.to(other), theirs.tokens)


def test_timing_counts_the_tokens_and_samples_by_the_seed():
    model, requests = generators.llama(do_sample=True, eos_token_id=list(range(30)))
    call = Call((), requests[0], "generate")
    counts = [[time_generation(model, call, seed).tokens for seed in range(8)] for _ in range(2)]
    assert counts[0] == counts[1]
    assert len(set(counts[0])) > 1
    torch.manual_seed(0)
    assert counts[0][0] == call.to(model).shape[1] - 3


def test_a_shorter_text_is_no_gain():
    baseline = {"latency": [1.2, 0.5], "first_token": [0.2, 0.1], "tokens": [11, 5]}
    shorter = {"latency": [0.4, 0.5], "first_token": [0.2, 0.1], "tokens": [3, 5]}
    assert seconds_for_equal_work(shorter, baseline) == pytest.approx(1.7)
    for samples in baseline, shorter:
        assert token_metrics(samples)["tokens_per_second"].value == pytest.approx(10)
