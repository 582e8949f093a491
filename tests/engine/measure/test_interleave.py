import itertools

import pytest
from fakes import FakeLauncher

from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.records.protocol.measure import TimeBlock, WarmUp
from torchmedic.records.run import Variant
from torchmedic.records.stats import estimate
from torchmedic.workloads.workload import Workload

SLOW, FAST = Variant(), Variant({"fuse": "on"})


def halved_by_fuse(knobs):
    return 0.001 if knobs.get("fuse") else 0.002


def run_benchmark(launcher, schedule, variants=(SLOW, FAST), **options):
    with launcher.session(**options) as session:
        benchmark(session, Workload("net"), launcher.info, variants, schedule)
    return session.run


def blocks(launcher):
    return launcher.sent(TimeBlock)


def test_a_confirmed_interval_comes_from_fresh_launch_pairs():
    launcher = FakeLauncher(halved_by_fuse, noise=0.1)
    [timing] = run_benchmark(launcher, Schedule("confirm", 1, launches=5, fresh=True)).comparisons
    assert (timing.verdict, timing.launches) == ("faster", 5)
    assert 1.9 < timing.low < timing.speedup < timing.high < 2.1
    assert [(worker.fresh, worker.alive) for worker in launcher.workers] == [(True, False)] * 10


def test_blocks_alternate_in_shuffled_order():
    launcher = FakeLauncher(halved_by_fuse)
    run_benchmark(launcher, Schedule("test", 1))
    order = ["fuse" in worker.knobs for worker, _ in blocks(launcher)]
    assert set(zip(order[::2], order[1::2], strict=True)) == {(True, False), (False, True)}


def test_drift_that_meets_both_sides_is_no_difference():
    launcher = FakeLauncher(lambda knobs: 0.002)
    launcher.latency = lambda knobs: 0.002 * (1 + launcher.now / 10)
    assert run_benchmark(launcher, Schedule("test", 10)).comparisons[0].verdict == "same"


def test_both_sides_get_the_same_requests_and_none_twice():
    launcher = FakeLauncher(halved_by_fuse, varying=True)
    run_benchmark(launcher, Schedule("test", 0.5, launches=2))
    served = {True: [], False: []}
    for worker, block in blocks(launcher):
        served["fuse" in worker.knobs] += range(block.start, block.start + block.count)
    assert served[True] == served[False] == list(range(len(served[True])))


def test_a_replay_serves_exactly_its_requests_with_no_untimed_call():
    launcher = FakeLauncher(halved_by_fuse)
    run = run_benchmark(launcher, Schedule("memory", 100, requests=37))
    assert [len(result.samples["latency"]) for result in run.results] == [37, 37]
    assert not launcher.sent(WarmUp)
    assert not any(block.lead for _, block in blocks(launcher))
    assert "latency_p50" in run.results[0].metrics
    assert "latency_p95" not in run.results[0].metrics


@pytest.mark.parametrize("status", ["crashed", "timeout", "failed", "skipped"])
def test_a_failing_variant_is_recorded_and_the_benchmark_goes_on(status):
    calls = itertools.count()

    def latency(knobs):
        if "tile" in knobs and next(calls) > 3:
            raise Failure(status, "its cause")
        return halved_by_fuse(knobs)

    variants = [SLOW, Variant({"tile": 8}), FAST]
    run = run_benchmark(FakeLauncher(latency), Schedule("test", 1, launches=2), variants)
    outcomes = [(result.status, result.reason) for result in run.results]
    assert outcomes == [("ok", None), (status, "its cause"), ("ok", None)]
    assert [(c.candidate, round(c.speedup, 6)) for c in run.comparisons] == [("r2", 2)]


def test_early_stopping_wastes_no_time_on_a_hopeless_variant():
    launcher = FakeLauncher(lambda knobs: 1.0 if "tile" in knobs else 0.002)
    run = run_benchmark(
        launcher, Schedule("search", 60, early_stopping=True), [SLOW, Variant({"tile": 8})]
    )
    assert run.results[1].value("requests") == 1
    assert launcher.now < 5


def test_a_launch_that_the_budget_cut_short_is_no_launch_pair():
    launcher = FakeLauncher(halved_by_fuse, noise=0.1)
    start = launcher.start

    def slower_after_the_first_pair(*args):
        launcher.now += 11 * (len(launcher.workers) == 2)
        return start(*args)

    launcher.start = slower_after_the_first_pair
    [timing] = run_benchmark(launcher, Schedule("confirm", 5, 5, fresh=True), budget=20).comparisons
    assert (len(launcher.workers), timing.launches, timing.verdict) == (4, 1, "faster")


@pytest.mark.parametrize(("largest", "verdict"), [(0.3, "slower"), (3.0, "inconclusive")])
def test_a_search_takes_one_dominant_request_as_one_sample(largest, verdict):
    blocks = [(seconds, 1.06 * seconds) for seconds in (0.2, 0.1, 0.2, largest)]
    assert estimate("old", "new", blocks, varying=True).verdict == verdict


def test_one_stalled_call_does_not_put_a_variant_out_of_a_search():
    def block(worker, start, count, **args):
        stall = 0.012 if worker.knobs and start == 0 else 0
        return {"latency": [t + stall for t in worker.time_block(count)["latency"]]}

    launcher = FakeLauncher(halved_by_fuse, answers={TimeBlock: block})
    run = run_benchmark(launcher, Schedule("search", 2, early_stopping=True))
    assert run.results[1].value("requests") == run.results[0].value("requests") > 8
