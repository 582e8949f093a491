"""The doctor's diagnosis and serving, on fake workers and once on real ones."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from fakes import FakeLauncher

from torchmedic.catalog.rules import diagnose
from torchmedic.commands.doctor import doctor
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core import machine
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB
from torchmedic.engine.measure.contenders import WorkerGroup
from torchmedic.engine.measure.interleave import interleave
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.search.serving import splits
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.evidence import Evidence
from torchmedic.records.goal import Goal
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.observation import LayerProfile, Observation
from torchmedic.records.protocol.measure import ReadMemory, ServeWindow, TimeBlock, Window
from torchmedic.records.protocol.profile import Observe, Profile
from torchmedic.records.run import Variant
from torchmedic.records.runfile import load_run
from torchmedic.report.assemble import view_of
from torchmedic.report.terminal import show
from torchmedic.workloads.workload import Workload

CORES = 4
GRAPH = {"graph": "on"}
LAYER = LayerProfile("fc", "Linear", 0.01, 1.0, "torch linear", 5.0)
SPARSE = {"module": "fc", "name": "weight", "format": "coo", "density": 0.5, "break_even": 0.2}
SPARSE |= {"seconds": {"asis": 9, "dense": 1, "csr": 2}, "bytes": {"asis": 5, "dense": 2}}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    real = machine.describe() | {"cores": CORES, "affinity": CORES, "cpu_quota": None}
    monkeypatch.setattr(machine, "describe", lambda: real)


def launcher_for(latency, growth=None, varying=False, **seen):
    """Workers on four cores. Threads scale by their square root, and too many collapse."""

    def threads(worker):
        return worker.knobs.get("threads", CORES)

    def watch(worker, seconds, baseline, **fields):
        launcher.now += seconds
        observation = Observation([LAYER], 0.01, threads=threads(worker), peak_gflops=50.0)
        spans = [("fc", 0.001, 0.009)]
        return Profile(replace(observation, **seen if baseline else {}), spans)

    def window(worker, queue, seconds, **args):
        crew = {w for w, request in launcher.sent(ServeWindow) if request.queue == queue}
        each = latency(worker.knobs) * (CORES / threads(worker)) ** 0.5
        each *= 20 if len(crew) * threads(worker) > CORES else 1
        count = max(1, int(seconds / each))
        launcher.now += count * each / len(crew)
        return Window([each] * count, count * each)

    def block(worker, count, replay, **args):
        curves = {"rss": [300 * MIB] * count} if replay else {}
        return worker.time_block(count) | curves

    answers = {
        Observe: watch,
        ServeWindow: window,
        TimeBlock: block,
    }
    launcher = FakeLauncher(
        latency, growth, answers=answers, threads=CORES, kinds={"Net": 1}, varying=varying
    )
    return launcher


def run_doctor(launcher, goal=None, workers=None, trace=None, **options):
    order = DoctorOptions(goal or Goal(), [], 0.02, Path("recipe.toml"), workers, trace)
    with launcher.session(**{"budget": 180, "kill_memory": "64GiB"} | options) as session:
        tune(session, Workload("net.py:build"), order)
    return session.run


def sparse_launcher():
    return launcher_for(lambda k: 0.002 if k.get("weights") == "dense" else 0.01, sparse=[SPARSE])


def confirmed(run):
    return run.result(run.recipe["candidate"])


def test_a_findings_knob_is_tried_and_its_cost_is_measured():
    run = run_doctor(sparse_launcher())
    (finding,) = run.findings
    assert finding.knobs == {"weights": "dense"} and run.recipe["knobs"] == GRAPH | finding.knobs
    assert finding.evidence["cost"]["share"] == pytest.approx(0.8)


def test_a_worker_that_observes_is_never_timed_or_weighed_and_takes_a_tenth_at_most():
    launcher = sparse_launcher()
    run_doctor(launcher)
    watching = {w: request.seconds for w, request in launcher.sent(Observe)}
    measured = {w for w, _ in launcher.sent(TimeBlock | ReadMemory)}
    assert len(watching) == 2 and measured and not measured & watching.keys()
    assert sum(watching.values()) <= 18


def test_a_saved_run_gives_the_same_findings_and_the_trace_has_both_sides():
    run = run_doctor(sparse_launcher(), trace=Path("trace.json"), json="run.json")
    assert [f.message for f in diagnose(Evidence.of(load_run(Path("run.json"))))] == [
        f.message for f in run.findings
    ]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == ["before", "after"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("fc", 1000, 9000)
    ] * 2


def test_a_findings_cure_is_tried_right_after_the_defaults():
    faulting = [replace(LAYER, faults=8000)]
    launcher = launcher_for(lambda knobs: 0.01, layers=faulting, seconds_per_fault=1e-6)
    launcher.info = replace(launcher.info, kinds={"Conv2d": 1})
    tried = [r.knobs for r in run_doctor(launcher).results if r.stage == "search" and r.knobs]
    assert next(knobs for knobs in tried if knobs != GRAPH) == GRAPH | {"hugepages": "on"}


def test_a_sound_model_gets_no_finding_and_no_after():
    run = run_doctor(launcher_for(lambda knobs: 0.01))
    assert (run.findings, run.recipe["knobs"], run.summary["layers"]["after"]) == ([], {}, [])


def test_the_doctor_goes_on_if_watching_crashes(capsys):
    def crash(worker, **args):
        raise Failure("crashed", "died of SIGSEGV")

    launcher = launcher_for(lambda knobs: 0.005 if "allocator" in knobs else 0.01)
    launcher.answers[Observe] = crash
    run = run_doctor(launcher)
    show(view_of(run))
    assert "allocator" in run.recipe["knobs"] and "died of SIGSEGV" in capsys.readouterr().out


def test_a_finding_never_overrides_the_threads_that_were_fixed():
    launcher = launcher_for(lambda knobs: 0.001 * knobs.get("threads", 4))
    run = run_doctor(launcher, threads=8)
    assert [finding.rule for finding in run.findings] == ["oversubscription"]
    assert {worker.knobs["threads"] for worker in launcher.workers} == {8}


def test_the_goal_memory_shows_the_trade(capsys):
    launcher = launcher_for(
        lambda knobs: 0.0105 if "cache" in knobs else 0.01,
        lambda knobs: (20 + knobs.get("cache", 380)) * MIB,
        varying=True,
        churn={"kernels": 10, "seconds": 1e-3, "share": 0.1},
    )
    launcher.info = replace(launcher.info, kinds={"Conv1d": 4})
    show(view_of(run := run_doctor(launcher, Goal("memory"))))
    assert next(r.knobs for r in run.results if r.stage == "search" and r.knobs) == {"graph": "on"}
    lines = capsys.readouterr().out.splitlines()
    assert "cache=16 400 MiB to 36.0 MiB 1.05x" in " ".join(" ".join(lines).split())


@pytest.mark.parametrize(
    ("cores", "expected"),
    [(1, [(1, 1)]), (2, [(2, 1), (1, 2)]), (7, [(7, 1), (3, 2), (1, 7)])],
)
def test_splits_fill_the_cores(cores, expected):
    assert splits(cores) == expected


def test_throughput_picks_the_best_split_and_totals_its_memory(capsys):
    run = run_doctor(launcher_for(lambda knobs: 0.01), Goal("throughput"), workers=1)
    after = confirmed(run)
    assert (after.params["workers"], after.knobs) == (4, GRAPH | {"threads": 1})
    assert after.value("throughput") == pytest.approx(200)
    assert after.value("pss_total") == 600 * MIB
    assert run.comparison(after.id).speedup == pytest.approx(2)
    assert tomllib.loads(Path("recipe.toml").read_text())["verified"]["workers"] == 4
    show(view_of(run))
    assert "With 4 workers of 1 thread" in capsys.readouterr().out


@pytest.mark.parametrize(
    "goal", [Goal("throughput", max_latency=0.015), Goal("throughput", max_memory=450 * MIB)]
)
def test_a_limit_rules_out_the_split_that_breaks_it(goal):
    after = confirmed(run_doctor(launcher_for(lambda knobs: 0.01), goal, workers=1))
    assert (after.params["workers"], after.knobs) == (2, GRAPH | {"threads": 2})


@pytest.mark.parametrize("workers", [None, 1])
def test_a_latency_that_nothing_meets_leaves_the_recipe_empty(workers):
    goal = Goal("throughput" if workers else "latency", max_latency=0.001)
    run = run_doctor(launcher_for(lambda k: 0.005 if "allocator" in k else 0.01), goal, workers)
    assert run.recipe["knobs"] == {}
    assert view_of(run).conclusion.startswith("Nothing fits in --max-latency 1.00 ms")


def test_given_workers_stay_and_their_oversubscription_is_priced_and_cured():
    run = run_doctor(launcher_for(lambda knobs: 0.01), workers=2)
    (finding,) = run.findings
    assert (finding.rule, finding.knobs) == ("oversubscription", {"threads": 2})
    assert finding.evidence["fair"]["speedup"] == pytest.approx(20 / 2**0.5)
    assert (confirmed(run).params["workers"], run.recipe["knobs"]) == (2, GRAPH | {"threads": 2})


def test_fixed_threads_are_priced_but_stay():
    run = run_doctor(launcher_for(lambda knobs: 0.01), workers=2, threads=4)
    assert run.findings[0].evidence["fair"]["verdict"] == "faster"
    assert confirmed(run).knobs == {"threads": 4}


def test_workers_that_cannot_fit_in_memory_are_refused_before_they_start():
    with pytest.raises(TorchmedicError, match="--workers 500 needs about"):
        run_doctor(launcher_for(lambda knobs: 0.01), workers=500)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "--workers 0"),
        ({"max_latency": "50"}, "has no unit"),
        ({"max_latency": "fast"}, "--max-latency 'fast'"),
        ({"trace": "torchmedic.toml"}, "--trace 'torchmedic.toml' would overwrite"),
    ],
)
def test_bad_flags_are_refused_at_once(options, words):
    with pytest.raises(TorchmedicError, match=words):
        doctor("demo", **options)


def test_real_workers_share_the_same_requests_side_by_side():
    Path("net.py").write_text("import torch\nnet = torch.nn.Linear(8, 8)\n")
    workload = Workload("net.py:net", ["1..50x8"])
    with Session("doctor", parse_settings(threads=1)) as session:
        info = ModelInfo(inputs=workload.inputs, varying=True)
        parts = session, workload, info, Variant({"threads": 1}), Schedule("serve", 0, fresh=True)
        one, two = interleave([WorkerGroup(*parts, workers) for workers in (1, 2)])
    assert (one.reason, two.reason) == (None, None)
    assert one.value("requests") == two.value("requests") > 8
    assert one.value("pss_total") < two.value("pss_total") < 2 * one.value("pss_total")
    assert session.run.comparison(two.id).low is not None
