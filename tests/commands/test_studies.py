import statistics
from dataclasses import replace

import fake_verify
import pytest
from fakes import FakeLauncher
from inline import bench, benched
from numpy import percentile

import torchmedic
from torchmedic.cli.measuring import has_mismatch
from torchmedic.commands.bench import plan
from torchmedic.core.units import MIB
from torchmedic.records.protocol.measure import TimeBlock
from torchmedic.records.protocol.verify import CheckOutputs
from torchmedic.report.assemble import view_of
from torchmedic.worker.verify import gradients


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


def planned(study, **options):
    return plan(study, (), (), (), False, False, options)[:2]


def test_shapes_draws_the_known_heights_on_one_thread():
    settings, [case] = planned("shapes")
    heights = [shapes[0][2] for shapes in case.workload.log]
    assert heights[:4] == [664, 211, 872, 4215]
    assert (statistics.fmean(heights), percentile(heights, 50)) == (1031.131, 284)
    assert (percentile(heights, 95), len(set(heights))) == (pytest.approx(5561.4), 463)
    assert settings.threads == 1
    *others, native = case.variants
    assert others == [{}, {"layout": "blocked"}, {"bucket": "tiered:200"}, {"cache": 128}]
    assert native["kernels"] == "native"
    assert planned("shapes", mkldnn=True)[1][0].variants == [{}, {"layout": "blocked"}]


def test_shapes_replays_each_request_once_in_real_workers():
    run = torchmedic.bench("shapes", bin=True, n=4, width=16, min_height=64, max_height=700)
    plain, binned = benched(run)
    assert plain.samples["height"] == binned.samples["height"] == [664, 211, 700, 700]
    assert plain.samples["elements"] == [48 * height for height in plain.samples["height"]]
    assert len(binned.samples["rss"]) == 4
    assert "warmup_time" not in plain.metrics
    assert plain.value("rss_growth") > 0
    assert plain.value("error") < 1e-4 < binned.value("error")
    assert not has_mismatch(run)
    assert view_of(run).blocks[0].rows[1][:2] == ["padded to tiered:64", "584"]


def test_a_budget_shortens_the_replay_and_the_report_says_so():
    def block(worker, start, count, **args):
        sizes = [(300 + n) * MIB for n in range(start + 1, start + count + 1)]
        return worker.time_block(count) | {"rss": sizes}

    launcher = FakeLauncher(lambda knobs: 0.1, answers={TimeBlock: block})
    run = bench("shapes", quick=False, launcher=launcher, budget=120)
    [served] = {result.value("requests") for result in benched(run)}
    assert 200 < served < 300
    view = view_of(run)
    assert view.conclusion.count("still rising") == 1
    assert f"shortened --n from 1000 to {served}" in str(view.blocks)
    curve = next(block for block in view.blocks if block.title == "Resident growth")
    assert [row[:2] for row in curve.rows[:2]] == [["100", "100 MiB"], ["200", "200 MiB"]]


def test_denormals_are_kept_or_flushed_on_the_kernel_that_was_asked_for():
    results = benched(bench("denormals"))
    maxima = [result.value("output_max") for result in results]
    assert maxima == pytest.approx([2.7014e-41, 0] * 2 + [0.27] * 4, rel=1e-4, abs=0)
    for result in results:
        assert ("oneDNN" in result.details["kernel"]) == (result.knobs["onednn"] == "on")
        assert any("conv" in row["operator"] for row in result.details["profile"])
        assert "mismatch" not in result.details


@pytest.mark.parametrize(("cost", "said"), [(1, "shows no denormal penalty"), (50, "pays for")])
def test_the_denormal_conclusion_follows_the_times(cost, said):
    launcher = FakeLauncher(lambda knobs: 1e-3 * (cost if knobs.get("denormals") == "keep" else 1))
    assert said in view_of(bench("denormals", launcher=launcher)).conclusion


def test_batchnorm_has_the_sizes_of_resnet_50():
    shapes = [case.workload.params["input"] for case in planned("batchnorm", batch_size=8)[1]]
    assert (len(shapes), shapes[0], shapes[-1]) == (12, [8, 64, 112, 112], [8, 2048, 7, 7])


@pytest.mark.parametrize("train", [False, True])
def test_batchnorm_runs_in_each_layout(train):
    run = bench("batchnorm", train=train)
    outputs = [result.details["output"] for result in benched(run)[:3]]
    assert [(o["channels_last"], o["blocked"]) for o in outputs] == [(0, 0), (1, 0), (0, 1)]
    assert all(("gradient_error" in result.metrics) == train for result in benched(run))
    assert not has_mismatch(run)


@pytest.mark.parametrize(("kind", "key"), [("flat", "caution"), ("random", "mismatch")])
def test_batchnorm_tells_a_fault_on_flat_input_from_one_on_what_it_times(kind, key):
    def verify(worker, probe, **args):
        wrong = probe.kind == kind and worker.knobs["layout"] == "blocked"
        worker.launcher.faults = lambda knobs, layers: [""] * wrong
        return fake_verify.check_outputs(worker)

    run = bench(
        "batchnorm",
        launcher=FakeLauncher(lambda k: 0.01, answers={CheckOutputs: verify}),
    )
    assert f"on {kind} input" in benched(run)[2].details[key]
    assert f"on {kind} input" in str(view_of(run).blocks)
    assert has_mismatch(run) == (key == "mismatch")


def test_conv_layouts_reports_strides_and_checks_gradients_where_it_can_train():
    run = bench("conv-layouts")
    first = benched(run)[:5]
    dense, last = [9000, 900, 30, 1], [9000, 1, 300, 10]
    assert [r.details["output"]["strides"] for r in first] == [dense, None, last, dense, last]
    assert ["gradient_error" in r.metrics for r in first] == [True, True, True, False, False]
    assert set(first[2].details["gradient_strides"]) >= {"input", "weight", "bias"}
    assert max(result.value("error") for result in benched(run)) < 1e-4
    assert not has_mismatch(run)


def test_a_wrong_bias_gradient_in_one_layout_is_a_mismatch(monkeypatch):
    honest = gradients.differentiate

    def faulty(module, call, *args, **kwargs):
        found = honest(module, call, *args, **kwargs)
        weight = dict(module.named_parameters()).get("weight")
        if "bias" in found and not weight.is_contiguous():
            found["bias"] = found["bias"] * 1.01
        return found

    def first_size(*args):
        settings, cases, summary = plan(*args)
        return settings, [replace(cases[0], variants=cases[0].variants[:3])], summary

    monkeypatch.setattr(gradients, "differentiate", faulty)
    monkeypatch.setattr("inline.plan", first_size)
    run = bench("conv-layouts")
    assert ["mismatch" in result.details for result in benched(run)] == [False, False, True]
    assert "gradient of the bias" in benched(run)[2].details["mismatch"]
    assert has_mismatch(run)
