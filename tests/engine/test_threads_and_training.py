"""The doctor's decisions for a threaded server and for a training step, on made-up machines."""

from pathlib import Path
from unittest.mock import patch

import pytest
from fakes import FakeLauncher, FakeWorker
from made_up import installed, machine

import torchmedic
from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.faults import Difference, Fault
from torchmedic.core.units import MIB
from torchmedic.records.goal import Goal
from torchmedic.records.protocol.load import Load
from torchmedic.records.protocol.measure import ReadMemory, TimeBlock
from torchmedic.records.protocol.verify import CheckGradients, GradientReport
from torchmedic.report.assemble import view_of
from torchmedic.report.markdown import render
from torchmedic.workloads.workload import Workload

REQUEST = 25 * MIB


def doctor(launcher, **load):
    options = DoctorOptions(Goal(), ["lossy"], 2e-2, Path("recipe.toml"))
    with (
        installed(),
        patch("torchmedic.core.malloc.is_glibc", lambda: True),
        launcher.session(budget=300, threads=1) as session,
    ):
        tune(session, Workload("net", **load), options)
    recipe = load_recipe(Path("recipe.toml"))
    return session.run, recipe.variant.without("threads").knobs, recipe.verified


def server(latency, callers, at_once, leaks_by_thread=True):
    """Each thread keeps a request's memory, unless they share an arena."""

    def load(worker, workload, variant):
        worker.workload = workload
        return 0.0

    def read_memory(worker):
        shared = worker.knobs.get("arenas") == 1 or worker.knobs.get("allocator") == "glibc-tuned"
        holders = worker.workload.callers if leaks_by_thread and not shared else 0
        growth = REQUEST * max(holders, worker.workload.at_once)
        return {"rss_initial": 300 * MIB, "rss_growth": growth, "rss_peak": 300 * MIB + growth}

    answers = {Load: load, ReadMemory: read_memory}
    launcher = FakeLauncher(latency, answers=answers, callers=callers, at_once=at_once)
    run, knobs, verified = doctor(launcher, callers=callers, at_once=at_once)
    finding = next((found for found in run.findings if found.rule == "thread-growth"), None)
    return run, knobs, verified, finding


def test_growth_with_each_thread_is_found_and_its_cure_is_kept_though_it_gains_no_time():
    run, knobs, verified, finding = server(machine(), 16, 1)
    assert finding.knobs == {"arenas": 1} and knobs == {"graph": "on", "arenas": 1}
    assert verified["callers"] == 16
    assert run.summary["environment"]["MALLOC_ARENA_MAX"] == "1"
    assert finding.evidence["cost"]["bytes"] == 15 * REQUEST
    assert "by 400 MiB from 16 threads, and by 25.0 MiB from one" in finding.message
    assert "called from 16 threads, one call at a time" in render(view_of(run))


def test_a_faster_allocator_does_not_bring_the_growth_back():
    latency = machine(allocator=("jemalloc", 1.2), graph=("on", 1.5))
    assert server(latency, 16, 1)[1] == {"arenas": 1, "graph": "on"}


def test_a_cure_that_costs_much_time_is_named_but_left_out():
    _, knobs, _, finding = server(machine(arenas=(1, 0.5), allocator=("glibc-tuned", 0.5)), 16, 1)
    assert knobs == {}
    assert "with arenas=1 the threads grow it by 25.0 MiB" in finding.message
    assert "Fix:" not in finding.message.partition("\n")[0]


def test_calls_that_all_run_at_once_are_told_to_wait():
    finding = server(machine(), 16, 16)[3]
    assert "threading.Semaphore(2)" in finding.message
    assert "memory grows by 50.0 MiB" in finding.message


def test_threads_that_add_nothing_give_no_finding_and_no_knob():
    _, knobs, _, finding = server(machine(), 16, 2, leaks_by_thread=False)
    assert (knobs, finding) == ({}, None)


def test_calls_that_overlap_are_compared_by_the_time_that_they_take_together():
    def time_block(worker, count, **fields):
        samples = FakeWorker.time_block(worker, count)
        overlap = 2 if worker.knobs.get("graph") else 1
        return samples | {"elapsed": [sum(samples["latency"]) / overlap]}

    launcher = FakeLauncher(machine(), answers={TimeBlock: time_block}, callers=4, at_once=4)
    _, knobs, verified = doctor(launcher, callers=4, at_once=4)
    assert (knobs, verified["speedup"]) == ({"graph": "on"}, pytest.approx(2))
    assert min(request.count for _, request in launcher.sent(TimeBlock)) == 4


EVERYTHING_GAINS = machine(
    layout=("channels_last", 1.3), denormals=("flush", 1.2), graph=("on", 2), dtype=("bfloat16", 2)
)


def test_a_training_step_gets_only_what_it_can_train_under():
    launcher = FakeLauncher(EVERYTHING_GAINS, train=True, narrow_dtypes=["bfloat16"])
    run, knobs, verified = doctor(launcher, train=True)
    assert knobs == {"layout": "channels_last", "denormals": "flush"}
    assert verified["train"] is True
    assert not any(
        worker.knobs.keys() & {"graph", "dtype", "onednn"} for worker in launcher.workers
    )
    report = render(view_of(run))
    assert "time per step" in report
    assert "gradients were compared with float64" in report


def test_a_knob_with_right_outputs_and_wrong_gradients_is_refused():
    def check_gradients(worker, **fields):
        fault = Fault("", "Net", Difference(error=0.5), 1e-4, gradient="weight")
        return GradientReport(0.5, [fault]) if "layout" in worker.knobs else GradientReport(1e-7)

    launcher = FakeLauncher(EVERYTHING_GAINS, answers={CheckGradients: check_gradients}, train=True)
    run, knobs, _ = doctor(launcher, train=True)
    assert knobs == {"denormals": "flush"}
    assert "the gradient of the weight" in run.findings[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callers": 0}, "--callers 0 is out of range"),
        ({"callers": 2.5}, "--callers 2.5 is out of range"),
        ({"callers": 4, "train": True}, "not a server"),
        ({"goal": "throughput", "train": True}, "not a server"),
    ],
)
def test_flags_that_make_no_sense_are_refused(options, message):
    with pytest.raises(TorchmedicError, match=message):
        torchmedic.doctor("demo", **options)
