import re
from pathlib import Path
from random import Random

import pytest
import torch
from fakes import FakeLauncher
from inline import bench, benched
from torch import nn

import torchmedic
from torchmedic.catalog.knobs import all_knobs, get_knob
from torchmedic.catalog.operators import all_operators, show_value
from torchmedic.cli.measuring import has_mismatch
from torchmedic.commands.bench import BUILT_IN_TARGETS, plan
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.machine import cpu_flags
from torchmedic.engine.processes.process import Failure
from torchmedic.records.protocol.measure import TimeBlock
from torchmedic.report.assemble import view_of
from torchmedic.report.catalogue import catalogue
from torchmedic.worker.load.models import BUILT_IN
from torchmedic.worker.load.training import TrainingStep


def cases_of(what, inputs=(), vary=(), params=(), train=False, **options):
    return plan(what, inputs, vary, params, train, False, options)[1]


def fake(**options):
    return FakeLauncher(lambda k: 0.005 if k.get("layout") == "channels_last" else 0.01, **options)


@pytest.mark.parametrize("operator", all_operators().values(), ids=all_operators())
def test_each_operator_is_timed_checked_and_given_its_rate(operator, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    params = operator.sample(Random(1))
    texts = [f"{name}={show_value(value)}" for name, value in params.items()]
    [result] = benched(bench(operator.name, vary="layout=contiguous", params=texts))
    assert result.status == "ok"
    assert result.value("error") < 1e-4
    work, seconds = operator.work(params), result.value("latency_mean")
    rate = result.value("flop_rate" if work.flops else "byte_rate")
    assert rate * seconds * 1e9 == pytest.approx(work.flops or 4 * work.elements)


def test_the_heap_peak_of_a_call_is_its_output():
    [result] = benched(bench("softmax", "500x500", heap=True))
    assert 1_000_000 <= result.value("heap_peak") < 1_020_000


def test_the_first_values_are_the_baseline_and_axes_multiply():
    vary = ["layout=channels-last,contiguous", "onednn=on,off"]
    cases = cases_of("conv2d", ["1x4x8x8", "2x4x8x8"], vary, ["stride=1,2x1"])
    assert [case.label for case in cases[:2]] == ["1x4x8x8 stride=1", "1x4x8x8 stride=2x1"]
    assert [case.workload.params["stride"] for case in cases] == [1, [2, 1], 1, [2, 1]]
    assert cases[0].variants[0] == {"layout": "channels_last", "onednn": "on"}
    assert len(cases[0].variants) == 4


def test_a_target_is_timed_in_fresh_launches_with_memory_from_a_replay():
    launcher = fake(growth=lambda knobs: 2**20)
    run = bench("demo", vary="layout=contiguous,channels_last", quick=False, launcher=launcher)
    comparison = run.comparison(benched(run)[1].id)
    assert (comparison.speedup, comparison.launches) == (pytest.approx(2), 5)
    assert all(worker.fresh for worker, _ in launcher.sent(TimeBlock))
    assert benched(run)[1].value("rss_growth") == 2**20
    view = view_of(run)
    assert view.conclusion.startswith("layout=channels_last is faster than layout=contiguous: 2.00")
    assert "over 5 fresh launches" in str(view.blocks)
    assert not has_mismatch(run)


@pytest.mark.parametrize(
    ("quick", "label"), [(False, "5 launches forked"), (True, "single launch")]
)
def test_intervals_say_what_they_are_over(quick, label):
    assert label in str(view_of(bench("conv2d", quick=quick, launcher=fake())).blocks)


def test_a_wrong_variant_is_a_mismatch_and_is_never_called_faster():
    launcher = fake(faults=lambda knobs, layers: ["0"] * (knobs["layout"] == "channels_last"))
    run = bench("demo", vary="layout=contiguous,channels_last", launcher=launcher)
    assert has_mismatch(run)
    assert view_of(run).conclusion.startswith("Mismatch: layout=channels_last")
    assert "faster" not in str(view_of(run).blocks) + view_of(run).conclusion


def test_a_crash_while_timing_is_a_mismatch():
    def block(worker, count, **args):
        if worker.knobs["layout"] == "channels_last":
            raise Failure("crashed", "died of SIGSEGV")
        return worker.time_block(count)

    run = bench("conv2d", launcher=fake(answers={TimeBlock: block}))
    assert "died of SIGSEGV" in benched(run)[1].details["mismatch"]


def test_a_budget_shortens_the_run_and_what_it_leaves_out_is_named():
    launcher = fake()
    run = bench("batchnorm", quick=False, launcher=launcher, budget=15)
    assert launcher.now < 15 * 1.3
    assert benched(run)[0].status == "ok"
    assert benched(run)[-1].reason == "the budget ran out"


def test_a_configuration_that_torch_refuses_is_reported_and_the_others_run():
    options = {"inputs": "1x4x5x5", "vary": "layout=contiguous"}
    good, bad = benched(bench("conv2d", params="groups=2,3", **options))
    assert (good.status, bad.status) == ("ok", "failed")
    with pytest.raises(TorchmedicError, match="conv2d cannot run on 1x4x5x5 groups=3: in_channels"):
        bench("conv2d", params="groups=3", **options)


def test_a_setting_that_can_have_no_effect_is_skipped():
    options = {"inputs": "4x8", "params": "out_features=4"}
    results = benched(bench("linear", vary="layout=contiguous,channels_last", **options))
    assert "has no effect" in results[1].reason
    results = benched(bench("linear", vary="prepack=off,on", train=True, **options))
    assert results[0].value("gradient_error") < 1e-4
    assert results[1].reason == "prepack=on is for inference, and cannot train"


@pytest.mark.parametrize("layout", ["contiguous", "blocked"])
def test_a_training_step_computes_the_gradient_of_its_input_and_keeps_none(layout):
    model, x, seen = nn.BatchNorm2d(3), torch.randn(2, 3, 4, 4), []
    model.register_forward_pre_hook(lambda m, args: args[0].register_hook(seen.append) and None)
    step, x = TrainingStep(model), x.to_mkldnn() if layout == "blocked" else x
    step(x), step(x)
    assert [gradient.shape for gradient in seen] == [x.shape] * 2
    assert model.weight.grad is None
    assert not x.requires_grad


def test_an_experiment_file_finds_its_target_and_passes_its_params(tmp_path):
    folder = tmp_path / "lab"
    folder.mkdir()
    (folder / "net.py").write_text(
        "from torch import nn\ndef build(width):\n    return nn.Linear(4, width)\n"
    )
    (folder / "wide.toml").write_text(
        'target = "net.py:build"\ninputs = [["1x4"], ["2x4"]]\n'
        "[params]\nwidth = [3, 5]\n[vary]\nonednn = [true, false]\n"
    )
    cases = cases_of("lab/wide.toml")
    assert [c.label for c in cases] == ["1x4 width=3", "1x4 width=5", "2x4 width=3", "2x4 width=5"]
    assert cases[0].variants == [{"onednn": "on"}, {"onednn": "off"}]
    [result] = benched(bench(Path("lab/wide.toml"), "1x4", "onednn=on", "width=7", requests=2))
    assert (result.status, result.params) == ("ok", {"width": 7})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no target"),
        ("target = conv2d", "not valid TOML"),
        ('target = "conv2d"\n[vray]', "did you mean 'vary'"),
        ('target = "conv2d"\ninputs = [1, 3]', "must be a list of shapes"),
        ('target = "conv2d"\n[vary]\nlayout = []', "'layout' lacks a value"),
        ('target = "gone.py:build"', "does not exist"),
    ],
)
def test_a_bad_experiment_file_gets_a_clear_error(text, message):
    Path("e.toml").write_text(text)
    with pytest.raises(TorchmedicError, match=message):
        torchmedic.bench("e.toml")


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ("shape", {}, "did you mean 'shapes'"),
        ("sparse", {"density": "0.1,1.5"}, "--density '1.5' is not a density"),
        ("sparse", {"density": "nan"}, "from 0 to 1"),
        ("sparse", {"lhs_row_dim": 0}, "--lhs-row-dim 0 is not a size"),
        ("sparse", {"lhs_stype": "csc"}, "choose from csr, coo, default, row_sparse"),
        ("sparse", {"backend": "mxnet"}, "make mxnet"),
        ("sparse", {"num_omp_threads": 2, "threads": 1}, "--num-omp-threads"),
        ("shapes", {"min_height": 900, "max_height": 300}, "900 is above --max-height 300"),
        ("shapes", {"train": True}, "takes no --train"),
        ("shapes", {"vary": "layout=blocked"}, "cannot --vary layout"),
        ("batchnorm", {"batch_size": -1}, "--batch-size -1 is not a size"),
        ("batchnorm", {"width": 3}, "--width belongs to the study shapes"),
        ("demo", {"vary": "layuot=blocked"}, "did you mean 'layout'"),
        ("demo", {"vary": "layout=nhwc"}, "choose from contiguous, channels_last, blocked"),
        ("demo", {"vary": "layout"}, "lacks a value"),
        ("demo", {"vary": "python=current,/no/python"}, "'/no/python' is not a program"),
        ("demo", {"vary": "threads=1,2", "threads": 1}, "give one of them"),
        ("demo", {"vary": {"threads": range(1, 99)}}, "98 variants; the limit is 32"),
        ("conv2d", {"inputs": "1x3x8"}, "has 3 dimensions, and conv2d takes 4"),
        ("conv2d", {"params": "stride=0"}, "stride=0 is not valid"),
        ("conv2d", {"params": "bias=2"}, "true or false"),
    ],
)
def test_bad_arguments_get_a_clear_error_before_any_worker(what, options, message):
    with pytest.raises(TorchmedicError, match=re.escape(message)):
        torchmedic.bench(what, **options)


def test_an_instruction_set_that_the_cpu_lacks_is_unavailable(monkeypatch):
    monkeypatch.setattr("torchmedic.catalog.knobs.platform.cpu_flags", lambda: ["avx2"])
    variables = get_knob("isa").environment("avx2", {})
    assert (variables["ONEDNN_MAX_CPU_ISA"], variables["ATEN_CPU_CAPABILITY"]) == ("AVX2", "avx2")
    with pytest.raises(Unavailable, match="no avx512"):
        get_knob("isa").environment("avx512", {})


@pytest.mark.skipif("sse4_1" not in cpu_flags(), reason="the isa knob is for x86")
def test_another_interpreter_and_instruction_set_really_run_the_model(cli, tmp_path):
    other = tmp_path / "Other python"
    python = get_knob("python").parse("current")
    other.write_text(f'#!/bin/sh\ntouch {tmp_path}/used\nexec {python} "$@"\n')
    other.chmod(0o700)
    vary = ["--vary", f"python={other}", "--vary", "isa=sse41"]
    done = cli("bench", "softmax", "--input", "4x8", "--quick", "--threads", 1, *vary)
    assert done.returncode == 0, done.stderr
    assert "A call takes" in done.stdout
    assert (tmp_path / "used").exists()


def test_list_shows_the_whole_catalogue():
    names = {row[0] for block in catalogue(None).blocks for row in block.rows}
    assert {*all_knobs(), *all_operators(), *BUILT_IN, "conv-layouts", "wrong-result"} <= names
    assert set(BUILT_IN_TARGETS) == set(BUILT_IN)
    assert len(catalogue("study").blocks) == 1
    with pytest.raises(TorchmedicError, match="choose from studies"):
        catalogue("things")
