"""How long the doctor confirms, and what it says of an answer that stays open."""

import random

import pytest
from fakes import FakeLauncher
from made_up import doctor, machine, rejections

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.search.budget import BUDGET_CAP, USUAL_BUDGET
from torchmedic.engine.session import Progress, listener
from torchmedic.records import noise, stats
from torchmedic.records.goal import Goal
from torchmedic.records.protocol.load import InspectModel
from torchmedic.records.protocol.measure import TimeBlock
from torchmedic.report.assemble import view_of


def confirmed(run):
    return next(c for c in run.comparisons if run.result(c.candidate).stage == "confirm")


def unsteady(gain, spread, **options):
    """Forks are steady. Fresh workers with a graph differ by up to `spread`, in a fixed pattern."""
    launcher = FakeLauncher(machine(graph=("on", gain)), **options)
    start = launcher.start

    def start_unsteady(knobs, fresh, timeout):
        worker = start(knobs, fresh, timeout)
        if fresh and knobs.keys() - {"threads"}:
            tuned = [w for w in launcher.workers if w.fresh and w.knobs == knobs]
            worker.pace = 1 + spread * (-1) ** len(tuned)
        return worker

    launcher.start = start_unsteady
    return launcher


def test_a_clear_gain_is_confirmed_at_the_first_look_and_the_run_ends_early():
    launcher = FakeLauncher(machine(graph=("on", 1.5)), noise=0.05, launch_noise=0.01)
    run, _, _ = doctor(launcher, budget=600)
    assert (confirmed(run).launches, run.summary["outcome"]) == (noise.FIRST_LOOK, "improved")
    assert launcher.now < 300


def test_launches_go_on_while_the_answer_is_open():
    run, recipe, _ = doctor(unsteady(gain=1.1, spread=0.07))
    assert recipe.knobs == {"graph": "on"}
    assert confirmed(run).launches > noise.FIRST_LOOK


def test_what_stays_open_is_inconclusive_and_the_budget_that_it_names_settles_it():
    launcher = unsteady(gain=1.1, spread=0.25)
    run, recipe, _ = doctor(launcher)
    assert (run.summary["outcome"], recipe.knobs) == ("inconclusive", {"graph": "on"})
    assert 0.9 * 180 < launcher.now <= 1.05 * 180
    said, budget = view_of(run).conclusion, run.summary["inconclusive"]["budget"]
    assert "effect on speed is inconclusive: it measured 1." in said
    assert f"--budget {budget // 60}m" in said and "Nothing" not in said and "as fast" not in said
    settled, _, _ = doctor(unsteady(gain=1.1, spread=0.25), budget=budget)
    assert settled.summary["outcome"] == "improved"


@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.parametrize("seed", range(10))
def test_noise_never_throws_away_a_twofold_gain(seed, budget):
    launcher = FakeLauncher(machine(0.05, graph=("on", 2)), noise=0.5, launch_noise=0.2)
    launcher.random.seed(seed)
    assert doctor(launcher, budget=budget)[1].knobs["graph"] == "on"


def test_where_torch_is_slow_to_import_the_timed_workers_are_forks():
    def inspect(worker, **fields):
        launcher.now += 15
        return launcher.info

    def start_slowly(knobs, fresh, timeout):
        launcher.now += 6 * fresh
        return start(knobs, fresh, timeout)

    launcher = FakeLauncher(machine(0.2, graph=("on", 2)), answers={InspectModel: inspect})
    start, launcher.start = launcher.start, start_slowly
    run, recipe, _ = doctor(launcher, budget=None)
    assert recipe.knobs == {"graph": "on"} and launcher.now < 120
    assert confirmed(run).launches == noise.FIRST_LOOK
    assert run.result(confirmed(run).candidate).details["forked"]
    assert sum(worker.fresh for worker in launcher.workers) == 2


def test_a_machine_that_slows_down_still_gets_three_launches():
    launcher = FakeLauncher(machine(graph=("on", 2)), noise=0.02)
    start = launcher.start

    def start_slowly(knobs, fresh, timeout):
        launcher.now += 4 * fresh
        return start(knobs, fresh, timeout)

    launcher.start = start_slowly
    run, recipe, _ = doctor(launcher, budget=60)
    assert confirmed(run).launches >= noise.LEAST_LAUNCHES and "graph" in recipe.knobs
    assert launcher.now <= 1.2 * 60


def test_a_recipe_that_saves_memory_claims_no_speed_that_is_open():
    def growth(knobs):
        return 20 * MIB if "graph" in knobs else 400 * MIB

    run, recipe, _ = doctor(unsteady(gain=1.3, spread=0.6, growth=growth))
    said = view_of(run).conclusion
    assert recipe.knobs == {"graph": "on"}
    assert "needs 380 MiB less memory" in said and "inconclusive" in said and "as fast" not in said


@pytest.mark.parametrize("most", [4, 6, 12, 40])
def test_repeated_looks_miss_the_truth_no_more_often_than_one_look_may(most):
    """The worst case: the launches end at any look whose interval misses."""
    draws, misses, runs = random.Random(most), 0, 1500
    for _ in range(runs):
        pairs = [(draws.lognormvariate(0, 0.02), 1.0) for _ in range(most)]
        looks = {n: noise.look_alpha(n) for n in range(2, most)}
        looks[most] = noise.last_look_alpha(most)
        seen = [stats.compare("a", "b", pairs[:n], n, a) for n, a in looks.items() if a]
        misses += any(not timing.low <= 1 <= timing.high for timing in seen)
    assert 0.02 < misses / runs < 0.062


@pytest.mark.parametrize("goal", ["latency", "memory"])
def test_a_winner_whose_memory_replay_dies_is_no_winner(goal):
    def block(worker, count, replay, **fields):
        confirming = any(result.stage == "memory" for result in sessions[0].run.results)
        if replay and confirming and "denormals" in worker.knobs:
            raise Failure("failed", "used 9 GiB, more than --kill-memory", code="out-of-memory")
        return worker.time_block(count)

    latency = machine(graph=("on", 1.5), denormals=("flush", 1.5))
    launcher, sessions = FakeLauncher(latency, answers={TimeBlock: block}), []
    open_session = launcher.session
    launcher.session = lambda **given: sessions.append(open_session(**given)) or sessions[0]
    run, recipe, verified = doctor(launcher, Goal(goal), budget=400)
    assert recipe.knobs == {"graph": "on"}
    assert verified["speedup"] == pytest.approx(1.5)
    assert rejections(run)["graph=on denormals=flush"] == "failed"
    assert "less memory" not in view_of(run).conclusion


@pytest.fixture
def announced():
    said = []

    class Listener(Progress):
        def announce(self, text):
            said.append(text)

    token = listener.set(Listener())
    yield said
    listener.reset(token)


def test_with_no_budget_a_quick_model_gets_the_usual_one(announced):
    run, _, _ = doctor(FakeLauncher(machine()), budget=None)
    assert (run.options["budget"], announced) == (USUAL_BUDGET, [])


@pytest.mark.parametrize("latency", [3, 10])
def test_with_no_budget_a_slow_model_gets_what_it_needs_and_the_user_is_told(announced, latency):
    launcher = FakeLauncher(machine(latency, graph=("on", 1.3)), noise=0.02)
    run, recipe, _ = doctor(launcher, budget=None)
    assert recipe.knobs == {"graph": "on"}
    assert USUAL_BUDGET < run.options["budget"] <= BUDGET_CAP
    assert launcher.now <= 1.1 * run.options["budget"]
    assert len(announced) == 1 and "may take up to" in announced[0]


def test_a_model_that_needs_more_than_the_cap_is_told_what_budget_to_give():
    with pytest.raises(TorchmedicError, match=r"own limit.*\nhint: give at least --budget"):
        doctor(FakeLauncher(machine(60)), budget=None)
