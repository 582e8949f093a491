"""The doctor's decisions, on made-up machines."""

import math
from pathlib import Path

import pytest
from fakes import FakeLauncher

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.doctor import Order, treat
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.protocol.measure import ReadMemory, TimeBlock
from torchmedic.core.records import Comparison, Variant
from torchmedic.core.units import MIB
from torchmedic.core.workload import Workload
from torchmedic.engine.search.goal import Goal
from torchmedic.engine.search.search import _ranked, _Winner


def machine(base=0.01, **gains):
    """Each gain is `knob=(value, factor)`."""
    return lambda knobs: base / math.prod(f for k, (v, f) in gains.items() if knobs.get(k) == v)


def doctor(launcher, goal=None, allow=(), budget=180):
    with launcher.session(budget=budget, threads=1) as session:
        treat(session, Workload("net"), Order(goal or Goal(), allow, 2e-2, Path("recipe.toml")))
    recipe = load_recipe(Path("recipe.toml"))
    assert recipe.variant.knobs == session.run.recipe["knobs"]
    return session.run, recipe.variant.without("threads"), recipe.verified


def test_gains_are_combined_and_idle_knobs_stay_out():
    gains = {"layout": ("channels_last", 1.5), "prepack": ("on", 1.2), "denormals": ("flush", 1.3)}
    run, recipe, verified = doctor(FakeLauncher(machine(**gains), noise=0.02))
    assert recipe.knobs == {name: value for name, (value, _) in gains.items()}
    assert verified["speedup"] == pytest.approx(1.5 * 1.2 * 1.3, rel=0.01)
    given = {entry["knob"]: entry["speedup"] for entry in run.summary["contributions"]}
    assert given == pytest.approx({name: gain for name, (_, gain) in gains.items()}, rel=0.03)
    assert run.result(run.recipe["candidate"]).stage == "confirm"


def test_where_nothing_wins_the_recipe_is_empty():
    run, _, verified = doctor(FakeLauncher(machine(), noise=0.05))
    assert (run.summary["outcome"], run.recipe["knobs"]) == ("nothing", {})
    assert "speedup" not in verified


def test_a_gain_that_fresh_processes_do_not_show_is_not_reported():
    launcher = FakeLauncher(machine())
    launcher.latency = lambda k: 0.005 if k.get("fuse") and not launcher.workers[-1].fresh else 0.01
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {}
    assert "did not hold" in run.summary["rejected"][0]["reason"]


def test_a_wrong_knob_is_rejected_however_fast():
    latency = machine(denormals=("flush", 9), layout=("channels_last", 1.5))
    launcher = FakeLauncher(latency, faults=lambda knobs, _: ["a"] * ("denormals" in knobs))
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {"layout": "channels_last"}
    assert ("wrong-result", "a") in [(finding.rule, finding.module) for finding in run.findings]


def test_one_wrong_layer_is_left_alone_and_the_rest_keeps_the_gain():
    def faults(knobs, layers):
        return ["stem"] if "layout" in knobs and layers.get("stem", {}).get("rewrite", True) else []

    _, recipe, _ = doctor(FakeLauncher(machine(layout=("channels_last", 2)), faults=faults))
    assert recipe.knobs == {"layout": "channels_last"}
    assert recipe.layers == {"stem": {"rewrite": False}}


def test_a_lossy_knob_is_only_mentioned_unless_allowed():
    def launcher():
        return FakeLauncher(machine(dtype=("bfloat16", 3)), narrow_dtypes=["bfloat16"])

    run, recipe, _ = doctor(launcher())
    assert recipe.knobs == {}
    assert [(e["knobs"], e["allow"]) for e in run.summary["also"]] == [
        ({"dtype": "bfloat16"}, ["lossy"])
    ]
    assert doctor(launcher(), allow=["lossy"])[1].knobs == {"dtype": "bfloat16"}


def test_a_runtime_replaces_our_own_rewrites_where_it_is_faster():
    latency = machine(runtime=("openvino", 3), prepack=("on", 2))
    assert doctor(FakeLauncher(latency), allow=["runtime"])[1].knobs == {"runtime": "openvino"}
    assert doctor(FakeLauncher(latency))[1].knobs == {"prepack": "on"}


def test_the_goal_memory_takes_the_leanest_variant_that_is_fast_enough():
    def growth(knobs):
        return {16: 20, 128: 60}.get(knobs.get("cache"), 400) * MIB

    launcher = FakeLauncher(machine(cache=(16, 0.5)), growth, varying=True)
    assert doctor(launcher, Goal("memory"))[1].knobs == {"cache": 128}


def test_a_faster_variant_over_the_memory_cap_is_refused():
    latency = machine(prepack=("on", 3), denormals=("flush", 1.5))
    launcher = FakeLauncher(latency, lambda knobs: 500 * MIB * ("prepack" in knobs))
    assert doctor(launcher, Goal("latency", 400 * MIB))[1].knobs == {"denormals": "flush"}


@pytest.mark.parametrize("budget", [20, 60, 180])
@pytest.mark.parametrize("latency", [0.002, 0.1, 0.6, 5])
def test_a_run_keeps_to_its_budget_or_says_at_once_what_would_do(budget, latency):
    def launcher():
        return FakeLauncher(machine(latency, layout=("channels_last", 1.5)), noise=0.1)

    first = launcher()
    try:
        doctor(first, budget=budget)
        assert first.now <= 1.2 * budget
    except TorchmedicError as error:
        assert first.now < 3
        enough = int(error.hint.removeprefix("give at least --budget ").removesuffix("s"))
        doctor(second := launcher(), budget=enough)
        assert second.now <= 1.2 * enough


def test_a_slow_model_gets_the_likely_knobs_at_once_and_keeps_those_that_pay():
    latency = machine(1.3, layout=("channels_last", 1.5), hugepages=("on", 1.3))
    launcher = FakeLauncher(latency, varying=True, largest_input=4 * MIB)
    assert doctor(launcher)[1].knobs == {"layout": "channels_last", "hugepages": "on"}
    raced = [worker.knobs for worker, _ in launcher.sent(TimeBlock)]
    assert {"layout", "hugepages", "cache", "allocator"} <= max(raced[:6], key=len).keys()


def test_a_slow_model_keeps_one_of_two_knobs_that_cure_the_same_ill():
    def latency(knobs):
        cured = knobs.get("hugepages") == "on" or "allocator" in knobs
        return 1.3 / (1.5 if "layout" in knobs else 1) / (1.3 if cured else 1)

    knobs = doctor(FakeLauncher(latency, varying=True, largest_input=4 * MIB))[1].knobs
    assert knobs == {"layout": "channels_last", "hugepages": "on"}


@pytest.mark.parametrize("seed", range(3))
def test_small_gains_that_noise_hides_are_not_all_pruned(seed):
    small = dict.fromkeys(("prepack", "fuse"), ("on", 1.06))
    launcher = FakeLauncher(machine(0.2, layout=("channels_last", 1.3), **small), noise=0.1)
    launcher.random.seed(seed)
    assert doctor(launcher)[1].knobs.keys() & small.keys()


@pytest.mark.parametrize(("price", "kept"), [(1.0, True), (1.2, False)])
def test_a_cache_that_stops_growing_is_kept_if_free_though_the_peak_does_not_show_it(price, kept):
    def memory(worker):
        live = MIB if worker.knobs.get("cache") == 16 else 6 * MIB
        return worker.read_memory() | {"live_growth": live}

    latency = machine(0.5, layout=("channels_last", 1.5), cache=(16, 1 / price))
    run, recipe, _ = doctor(FakeLauncher(latency, answers={ReadMemory: memory}, varying=True))
    assert recipe.knobs == {"layout": "channels_last"} | ({"cache": 16} if kept else {})
    assert sum(entry["uncached"] for entry in run.summary["contributions"]) == 5 * MIB * kept


def test_fusion_is_kept_where_packing_loses_under_varying_shapes():
    latency = machine(layout=("channels_last", 1.2), fuse=("on", 1.2), prepack=("on", 0.6))
    recipe = doctor(FakeLauncher(latency, varying=True))[1]
    assert recipe.knobs == {"layout": "channels_last", "fuse": "on"}


def test_a_slow_model_tries_the_narrow_type_that_was_allowed():
    latency = machine(1.5, dtype=("bfloat16", 2), layout=("channels_last", 1.2))
    launcher = FakeLauncher(latency, narrow_dtypes=["bfloat16"])
    assert doctor(launcher, allow=["lossy"])[1].knobs["dtype"] == "bfloat16"


@pytest.mark.parametrize(("high", "first"), [(1.34, "full"), (1.22, "bare")])
def test_the_fuller_combination_wins_a_tie_and_only_a_tie(high, first):
    def winner(name, knobs, speedup, high):
        timing = Comparison("old", name, speedup, 1.1, high, "faster", 1)
        return _Winner(speedup, timing, knobs, Variant(knobs))

    bare = {"layout": "channels_last"}
    winners = [winner("full", bare | {"fuse": "on"}, 1.19, high), winner("bare", bare, 1.25, 1.4)]
    assert _ranked(winners)[0].timing.candidate == first


def test_an_allowed_narrow_type_is_tried_before_the_allocators():
    launcher = FakeLauncher(machine(layout=("channels_last", 1.2)), narrow_dtypes=["bfloat16"])
    results = doctor(launcher, allow=["lossy"])[0].results
    tried = [name for result in results for name in result.knobs]
    assert tried.index("dtype") < tried.index("allocator")
