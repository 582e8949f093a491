import copy
import os
import subprocess
import sys
from pathlib import Path
from random import Random
from types import SimpleNamespace

import inprocess
import planted
import pytest
import torch
import torch.nn.functional as F

import torchmedic
from torchmedic import TorchmedicError
from torchmedic.catalog.operators import get_operator
from torchmedic.commands.check import failed, prepare
from torchmedic.engine.processes import process
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.verify.repro import Reducer
from torchmedic.engine.verify.shrink import shrink
from torchmedic.engine.verify.sweep import Sweeper
from torchmedic.records.case import describe
from torchmedic.records.channel import Channel
from torchmedic.records.run import Variant
from torchmedic.records.runfile import load_run
from torchmedic.report.assemble import view_of
from torchmedic.report.terminal import show
from torchmedic.workloads.workload import Workload

LAST = ["layout=channels_last"]
PLANTED = Path(planted.__file__)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("torchmedic.engine.session.Launcher", inprocess.Launcher)


@pytest.fixture
def report(capsys):
    def text(run):
        show(view_of(run))
        return " ".join(capsys.readouterr().out.split())

    return text


def test_a_sound_model_is_checked_under_each_layout_and_backend(in_process, report):
    run = torchmedic.check("planted:sound", grad=True)
    assert not failed(run) and "No wrong result" in report(run)
    tried = [result.knobs for result in run.results if result.status == "ok"]
    for knobs in ({}, {"onednn": "off"}, {"layout": "channels_last"}, {"graph": "on"}):
        assert knobs in tried


def test_a_wrong_layer_is_one_finding_however_many_variants_show_it(in_process, report):
    run = torchmedic.check("planted:wrong_element", json="run.json")
    [finding] = run.findings
    assert (finding.rule, finding.module) == ("wrong-result", "1")
    assert {"layout": "channels_last", "onednn": "off"} in finding.evidence["also"]
    assert "1 of 392; the worst, [0, 1, 2, 3]" in report(load_run(Path("run.json")))


def test_a_run_with_a_nan_can_be_saved_and_shown_again(in_process, report):
    torchmedic.check("planted:nan", vary=LAST, json="run.json")
    assert "is nan and should be" in report(load_run(Path("run.json")))


def test_an_exception_is_shown_with_its_line_and_cure_and_is_no_finding(in_process, report):
    run = torchmedic.check("planted:viewer", vary=LAST)
    text = report(run)
    assert not failed(run)
    assert "body.view(len(x), -1)" in text and "cure: use .reshape" in text


def test_noise_on_purpose_is_recognised(in_process, report):
    run = torchmedic.check("planted:noise_in_own_code", vary=LAST)
    assert not failed(run) and "draws random numbers" in report(run)


def test_a_wrong_fast_path_is_named(in_process, monkeypatch):
    real = torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: real(*args) + 1)
    [finding] = torchmedic.check("planted:transformer").findings
    assert (finding.module, finding.knobs) == ("0", {})
    assert "fast path, and fastpath=off cures it" in finding.message


def test_a_recipe_is_checked_with_its_own_exceptions_and_inputs(in_process, monkeypatch):
    inprocess.spoil_kernels(monkeypatch, lambda node: node.place.module == "3")
    head = 'format = 3\n[verified]\ninputs = ["1x3x8..40x8"]\n'
    Path("bad.toml").write_text(head)
    Path("good.toml").write_text(head + '[layers."3"]\nrewrite = false\n')
    Path("other.toml").write_text(head + 'structure = "0123"\n')
    assert failed(torchmedic.check("planted:sound", recipe="bad.toml"))
    assert not failed(torchmedic.check("planted:sound", recipe="good.toml"))
    with pytest.raises(TorchmedicError, match="other modules"):
        torchmedic.check("planted:sound", recipe="other.toml")


def test_a_recipe_that_no_longer_runs_fails_its_check(in_process):
    Path("recipe.toml").write_text('format = 1\n[knobs]\nfuse = "on"\n')
    run = torchmedic.check("planted:printing", recipe="recipe.toml")
    assert failed(run) and not run.findings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": ["layuot=blocked"]}, "did you mean 'layout'"),
        ({"vary": ["layout"]}, "lacks a value"),
        ({"vary": ["dtype=int4"]}, "unknown value for dtype"),
        ({"vary": {"threads": [1, 2]}, "threads": 1}, "--threads fixes"),
        ({"sweep": True}, "unknown operator 'demo'"),
        ({"sweep": True, "inputs": ["1x3"]}, "draws its own shapes"),
        ({"repro": PLANTED / "scripts"}, "is a file"),
        ({"recipe": "absent.toml"}, "does not exist"),
        ({"tolerance": 2}, "out of range"),
    ],
)
def test_bad_usage_is_refused_before_any_worker_starts(monkeypatch, arguments, message):
    monkeypatch.setattr("torchmedic.engine.session.Launcher", None)
    with pytest.raises(TorchmedicError, match=message):
        torchmedic.check("demo", **arguments)


def test_a_real_segfault_is_a_finding_and_the_run_goes_on(cli):
    words = "--vary", "layout=channels_last,blocked", "--threads", 1, "--json", "run.json"
    done = cli("check", f"{PLANTED}:segfault", *words)
    run = load_run(Path("run.json"))
    assert done.returncode == 1 and "died of SIGSEGV in module 1" in done.stdout
    assert [(f.rule, f.module, f.evidence["signal"]) for f in run.findings] == [
        ("kernel-crash", "1", "SIGSEGV")
    ]
    assert run.complete and run.results[-1].status == "ok"


@pytest.fixture
def timeouts_only_for_hangs(monkeypatch):
    """A worker's time stands still until it hangs, and then runs out."""
    clock, receive = SimpleNamespace(now=0), Channel.receive

    def listen(channel, timeout):
        hangs = Path("hanging").exists()
        message = receive(channel, timeout)
        if hangs and message is None:
            Path("hanging").unlink()
            clock.now += 1e6
        return message

    monkeypatch.setattr(Channel, "receive", listen)
    monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: clock.now))


def test_a_real_hang_names_its_module(timeouts_only_for_hangs):
    with Session("check", parse_settings(threads=1, timeout="10m")) as session:
        accuracy = prepare(session, Workload(f"{PLANTED}:hang", raw=True), None)
        accuracy.report(accuracy.judge(Variant({"threads": 1, "layout": "channels_last"})))
    [finding] = session.run.findings
    assert (finding.rule, finding.module, finding.evidence["hang"]) == ("kernel-crash", "1", True)


# Every process, a repro script too, gets this faulty kernel on importing torch.
FAULTY_KERNEL = """
import torch

def hardshrink(x, lambd=0.5):
    y = torch.where(x.abs() > lambd, x, 0)
    return y + 1 if not x.is_contiguous() and x.shape[2] > 2 and ({condition}) else y

library = torch.library.Library("aten", "IMPL")
library.impl("hardshrink", hardshrink, "CPU")
"""


def plant_kernel(monkeypatch, condition):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(FAULTY_KERNEL.format(condition=condition))
    paths = [str(Path("site").resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


def test_a_script_holds_one_operator_at_the_smallest_shape_and_no_data(monkeypatch):
    monkeypatch.setattr("torchmedic.commands.check._SHRINKING", 1000)
    with monkeypatch.context() as patch:
        plant_kernel(patch, "True")
        run = torchmedic.check(f"{PLANTED}:hardshrink", vary=LAST, repro="out/bugs", threads=1)
    [finding], [script] = run.findings, Path("out/bugs").iterdir()
    assert finding.evidence["repro_outcome"] == "is wrong"
    assert finding.evidence["smallest"] == "hardshrink(<1x2x3x1 channels_last>, 0.01)"
    text = script.read_text()
    assert torch.__version__ in text and run.machine["cpu"] in text
    assert "import torchmedic" not in text
    # Without the faulty kernel, the same script passes.
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0


def test_a_fault_that_needs_the_users_values_says_that_they_are_included(monkeypatch, report):
    plant_kernel(monkeypatch, "bool((x == 1234.5).any())")
    run = torchmedic.check(f"{PLANTED}:marked", vary=LAST, repro="bugs", threads=1)
    assert sorted(path.suffix for path in Path("bugs").iterdir()) == [".pt", ".py"]
    assert "REAL WEIGHTS AND DATA" in " ".join(next(Path("bugs").glob("*.py")).read_text().split())
    assert "HOLDS YOUR DATA" in report(run)


def test_a_fault_in_python_code_gets_no_script_and_says_why(in_process, report):
    run = torchmedic.check("planted:wrong_element", vary=LAST, repro="bugs")
    assert "no single torch operator fails alone" in report(run)
    assert not Path("bugs").exists()


def test_shrinking_keeps_tied_sizes_valid_and_what_the_fault_needs():
    def tensor(*shape):
        return {"shape": list(shape), "dtype": "float32", "layout": "contiguous"}

    def fails(case):
        x, weight, bias, stride, groups = case["args"]
        if not (x and weight):
            return False
        tensors = [spec and torch.empty(spec["shape"]) for spec in (x, weight, bias)]
        try:
            F.conv2d(*tensors, stride, groups=groups)
        except RuntimeError:
            return False
        return groups > 1 and stride[1] > 1

    args = [tensor(3, 24, 17, 9), tensor(16, 3, 3, 5), tensor(16), [2, 3], 8]
    steps = shrink({"function": "conv2d", "args": args, "kwargs": {}}, fails, lambda: True)
    assert describe(steps[-1]) == "conv2d(<1x2x1x1>, <2x1x1x1>, None, (1, 2), 2)"


def swept(seeds, variants):
    sweeper = Sweeper(get_operator("softmax").workload({}), variants, 2e-2, grad=False, hang=10)
    with inprocess.session() as session:
        sweeper.try_seeds(session, seeds, 1000)
    return sweeper


@pytest.fixture
def faulty_softmax(monkeypatch):
    """Wrong in channels-last with three channels, and crashes with two."""
    real = torch.Tensor.softmax

    def softmax(x, dim, **options):
        last = x.dim() == 4 and not x.is_contiguous()
        if last and x.shape[1] == 2:
            raise inprocess.Crash
        return real(x, dim, **options) + (last and x.shape[1] == 3)

    monkeypatch.setattr(torch.Tensor, "softmax", softmax)


def test_a_sweep_carries_on_after_a_crash_and_finds_each_planted_seed(in_process, faulty_softmax):
    found = swept(range(120), [{}, {"layout": "channels_last"}])
    shapes = {seed: get_operator("softmax").sample(Random(seed))["input"] for seed in range(120)}
    rules = {2: "kernel-crash", 3: "wrong-result"}
    planted_at = {
        seed: rules[shape[1]]
        for seed, shape in shapes.items()
        if len(shape) == 4 and shape[1] in rules and shape[2:] != [1, 1]
    }
    assert set(planted_at.values()) == set(rules.values())
    assert {failure["seed"]: failure["rule"] for failure in found.failures} == planted_at
    maps = sum(len(shape) > 3 for shape in shapes.values())
    assert [tally.tried for tally in found.tallies.values()] == [120, maps]


def test_a_sweep_groups_and_shrinks_its_failures(in_process, faulty_softmax, monkeypatch, report):
    monkeypatch.setattr("torchmedic.engine.verify.sweep.SEEDS", 240)
    run = torchmedic.check("softmax", sweep=True, vary=LAST, budget=1000)
    smallest = {finding.rule: finding.evidence["smallest"] for finding in run.findings}
    assert "<1x2x" in smallest["kernel-crash"] and "<1x3x" in smallest["wrong-result"]
    assert all("1x2 channels_last" in t or "2x1 channels_last" in t for t in smallest.values())
    assert "configurations of softmax" in report(run)


def test_assert_equivalent_passes_a_right_model_and_leaves_both_as_they_were():
    model, x = planted.sound()
    other, generator = (
        copy.deepcopy(model).to(memory_format=torch.channels_last),
        torch.get_rng_state(),
    )
    torchmedic.assert_equivalent(model, other, [x, (x + 1,)])
    assert model.training and other[1].training
    assert torch.equal(generator, torch.get_rng_state())


def test_assert_equivalent_takes_what_apply_returns_on_either_side():
    model, x = planted.sound()
    Path("recipe.toml").write_text('format = 1\n[knobs]\nfuse = "on"\nprepack = "on"\n')
    fast = torchmedic.apply(model.eval(), "recipe.toml")
    torchmedic.assert_equivalent(model, fast, [x, x + 1])
    torchmedic.assert_equivalent(fast, model, x)
    assert torchmedic.stats(fast).fallback == 0
    other = planted.sound()[0]
    with pytest.raises(AssertionError, match="module 0"):
        torchmedic.assert_equivalent(other, fast, x)


def test_assert_equivalent_names_the_wrong_layer():
    model, x = planted.wrong_element()
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    with pytest.raises(AssertionError, match=r"module 1 \(Planted\).* 1 of 392 elements"):
        torchmedic.assert_equivalent(model, other, x)


def test_assert_equivalent_compares_models_of_another_structure_whole():
    model, x = planted.sound()
    other = torch.nn.Sequential(model, planted.Scale(1.001))
    with pytest.raises(AssertionError, match=r"the output is off by 0\.001"):
        torchmedic.assert_equivalent(model, other, x)
    torchmedic.assert_equivalent(model, other, x, tolerance=0.01)


@pytest.mark.parametrize(("silences", "hangs"), [(1, []), (2, [3])])
def test_a_sweep_believes_a_hang_only_if_it_recurs(in_process, monkeypatch, silences, hangs):
    left = [silences]

    def receive(worker, timeout):
        start, stop, _ = worker.request.seeds
        if start <= 3 and left[0]:
            left[0] -= 1
            tally = {"done": 3 - start, "failures": [], "raised": []}
            raise Failure("timeout", "gave no answer", {"seed": 3, "tally": tally})
        worker.notes = {"tally": {"done": stop - start, "failures": [], "raised": []}}

    monkeypatch.setattr(inprocess.Worker, "receive", receive)
    found = swept(range(6), [{}])
    assert [failure["seed"] for failure in found.failures if failure["hang"]] == hangs
    assert found.tallies["baseline"].tried == 6


def test_a_wrong_backward_kernel_is_cut_down_to_its_operator(in_process, monkeypatch):
    def softmax(x, dim, **options):
        return real(planted.BadBackward.apply(x), dim, **options)

    real = torch.Tensor.softmax
    monkeypatch.setattr(torch.Tensor, "softmax", softmax)
    monkeypatch.setattr(Reducer, "write", lambda reducer, folder: None)
    run = torchmedic.check("softmax", ["2x5x6x7"], vary=LAST, grad=True, repro="bugs")
    [finding] = run.findings
    assert "the gradient of the input" in finding.message
    assert finding.evidence["smallest"].startswith("softmax(<1x2x1x2 channels_last>")


def test_another_dtype_is_a_finding_only_beyond_the_tolerance(in_process):
    vary = {"dtype": ["bfloat16"], "onednn": ["off"]}
    assert not torchmedic.check("planted:sound", vary=vary, tolerance=0.1).findings
    findings = torchmedic.check("planted:sound", vary=vary, tolerance=1e-3).findings
    assert findings[0].module == "0" and "allowed by --tolerance" in findings[0].message
