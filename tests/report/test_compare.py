import math
import random
from pathlib import Path

import pytest
from runs import MACHINE, run_of, timed
from scipy import stats

from torchmedic import TorchmedicError
from torchmedic.records.run import Metric, Result
from torchmedic.records.runfile import save_run
from torchmedic.records.unpaired import latency_ratio
from torchmedic.report import markdown
from torchmedic.report.compare import Limits, compare, parse_limit
from torchmedic.report.compare_view import view

GATE = Limits(slower=0.05, memory=0.10)


def result(mean=0.01, spread=0.002, id="r0", **more):
    return timed(id, [[mean * (1 + spread * step)] * 4 for step in range(-2, 3)], **more)


def said(old, new, limits=GATE):
    return markdown.render(view("old", "new", compare(old, new, limits)))


@pytest.mark.parametrize(
    ("new", "failing"),
    [
        ({}, []),
        ({"mean": 0.005, "peak": 300}, []),
        ({"mean": 0.0104}, []),
        ({"mean": 0.0106}, ["mean latency"]),
        ({"peak": 550}, []),
        ({"peak": 551}, ["peak memory"]),
        ({"growth": 25}, []),
        ({"growth": 40}, ["memory growth"]),
    ],
)
def test_the_gate_fails_only_past_a_limit_and_beyond_noise(new, failing):
    runs = run_of(result()), run_of(result(**new))
    outcome = compare(*runs, GATE)
    assert [change.figure for change in outcome.changes if change.fails] == failing
    assert outcome.fails == bool(failing)
    assert not compare(*runs, Limits()).fails


def test_each_limit_judges_only_its_own_figures():
    old = run_of(result())
    assert not compare(old, run_of(result(peak=900)), Limits(slower=0.05)).fails
    assert not compare(old, run_of(result(mean=1)), Limits(memory=0.1)).fails


def test_a_rise_within_the_noise_passes_and_is_called_undecided():
    text = said(run_of(result(spread=0.1)), run_of(result(mean=0.011, spread=0.1)))
    assert "The gate passes, but noise leaves 1 figure over the limit undecided" in text


def test_the_interval_is_welchs_on_the_launches_even_if_they_differ_in_length():
    old, new = [0.010, 0.012, 0.011, 0.0105], [0.014, 0.019, 0.015]
    sides = [timed("r0", [[t] * (3 + 2 * i) for i, t in enumerate(side)]) for side in (old, new)]
    ratio = latency_ratio(*sides, "latency_mean")
    logs = ([math.log(time) for time in side] for side in (new, old))
    low, high = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    assert math.log(ratio.high / ratio.low) == pytest.approx(high - low)
    assert ratio.launched


def test_unchanged_code_seldom_fails_and_a_real_slowdown_nearly_always_does():
    draw = random.Random(0)

    def noisy(mean):
        return run_of(timed("r0", [[mean * draw.lognormvariate(0, 0.08)] * 3 for _ in range(5)]))

    assert sum(compare(noisy(1), noisy(1), GATE).fails for _ in range(200)) <= 10
    assert sum(compare(noisy(1), noisy(1.3), GATE).fails for _ in range(200)) >= 190


def replay(sizes, per_element=1e-5):
    return run_of(timed("r0", [[size * per_element for size in sizes]], elements=sizes))


def test_varying_requests_are_compared_on_those_that_both_runs_served():
    sizes = [100, 300, 200, 150, 120, 250] * 3
    assert not compare(replay(sizes), replay([*sizes, 90_000]), GATE).fails
    change = compare(replay([*sizes, 90_000]), replay(sizes, 2e-5), GATE).changes[0]
    assert change.fails and change.ratio.new / change.ratio.old == pytest.approx(2)
    assert "requests of other sizes" in said(replay(sizes), replay(sizes[::-1]))


def test_results_are_matched_by_what_they_are_and_not_by_their_place():
    knobs = {"fuse": "on", "prepack": "on"}
    old = run_of(result(), result(0.005, id="r1", knobs=knobs), result(id="r2", knobs={"x": 1}))
    new = run_of(result(0.005, knobs=dict(reversed(knobs.items()))), result(id="r1"))
    outcome = compare(old, new, GATE)
    assert not outcome.fails and len(outcome.changes) == 6
    assert outcome.unmatched == {"net, x=1": "only in the old run"}


def doctored(knobs, mean, trial):
    results = [result(trial, knobs=knobs), result(id="r1"), result(mean, id="r2", knobs=knobs)]
    results[2].params["workers"] = len(str(knobs))
    recipe = {"knobs": knobs, "baseline": "r1", "candidate": "r2"}
    return run_of(*results, command="doctor", recipe=recipe)


def test_doctor_runs_are_compared_on_their_confirmed_sides_whatever_their_recipes():
    old = doctored({"fuse": "on"}, 0.005, trial=0.001)
    assert not compare(old, doctored({"fuse": "on"}, 0.005, trial=9), GATE).fails
    outcome = compare(old, doctored({"prepack": "on"}, 0.008, trial=0.001), GATE)
    assert [change.name for change in outcome.changes if change.fails] == ["net, after"]
    assert outcome.differences == {"recipe": ("fuse=on", "prepack=on")}


def test_a_service_is_judged_by_its_throughput_and_not_by_one_requests_latency():
    def service(rate, latency):
        served = result(latency)
        served.metrics["throughput"] = Metric(rate, "requests/s")
        served.samples["windows"] = [[1 + step / 100, rate] for step in range(-2, 3)]
        return run_of(served)

    assert not compare(service(100, 0.01), service(100, 0.02), GATE).fails
    change = compare(service(100, 0.01), service(80, 0.01), GATE).changes[0]
    assert change.fails and 1.2 < change.ratio.low < 1.25 < change.ratio.high < 1.3


def test_a_result_that_now_crashes_fails_the_gate():
    crashed = run_of(Result("r0", "net", status="crashed", reason="died of SIGSEGV"))
    assert compare(run_of(result()), crashed, GATE).fails
    assert "died of SIGSEGV" in said(run_of(result()), crashed)


def test_what_differs_is_listed_and_runs_taken_apart_are_called_weaker():
    machine = MACHINE | {"cpu": "Other", "torch": "2.14.1", "environment": {"OMP_PLACES": "cores"}}
    text = said(run_of(result()), run_of(result(workload="renamed"), machine=machine))
    for row in ["cpu | Some CPU | Other", "torch | 2.13.0 | 2.14.1", "OMP_PLACES | unset | cores"]:
        assert row in text
    assert "workload | net | renamed" in text and "| host" not in text
    assert "weaker evidence than interleaved" in text


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (run_of(result(), complete=False), "the new run ended early"),
        (run_of(result(knobs={"fuse": "on"})), "share no timed or measured result"),
        (run_of(Result("r0", "net", metrics={"rss_peak": result().metrics["rss_peak"]})), "slower"),
    ],
)
def test_a_gate_with_nothing_to_judge_is_an_error_and_not_a_pass(new, cause):
    with pytest.raises(TorchmedicError, match=cause):
        compare(run_of(result()), new, GATE)


def test_limits_are_percentages():
    limits = [parse_limit(text, "--x") for text in ["5%", "5", " 2.5 %", "+0%"]]
    assert limits == [0.05, 0.05, 0.025, 0]
    for text in ["0.05", "-5%", "nan", "", "5x"]:
        with pytest.raises(TorchmedicError, match=f"--x '{text}'"):
            parse_limit(text, "--x")


def test_the_command_exits_with_the_gates_status(cli):
    save_run(run_of(result()), Path("old.json"))
    save_run(run_of(result(mean=0.012)), Path("new.json"))
    failed = cli("compare", "old.json", "new.json", "--fail-slower", "5%", "--fail-memory", "10%")
    assert failed.returncode == 1 and "The gate fails: mean latency +20.0%" in failed.stdout
    assert cli("compare", "old.json", "new.json", "--fail-slower", "25%").returncode == 0
