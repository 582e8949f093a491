"""The doctor's decisions, on made-up machines."""

import logging
import re
import tomllib
from pathlib import Path

import pytest
from fakes import FakeLauncher
from made_up import doctor, machine, rejections

import torchmedic.engine
from torchmedic.catalog.knobs import all_knobs
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB
from torchmedic.engine.processes.process import Failure
from torchmedic.records.goal import Goal
from torchmedic.records.protocol.load import Rewrite
from torchmedic.records.protocol.measure import TimeBlock
from torchmedic.records.protocol.verify import CheckOutputs
from torchmedic.report.assemble import view_of
from torchmedic.report.terminal import show


def test_gains_are_combined_and_idle_knobs_stay_out():
    gains = {"graph": ("on", 1.5), "prepack": ("on", 1.2), "denormals": ("flush", 1.3)}
    run, recipe, verified = doctor(FakeLauncher(machine(**gains), noise=0.02))
    assert recipe.knobs == {name: value for name, (value, _) in gains.items()}
    assert verified["speedup"] == pytest.approx(1.5 * 1.2 * 1.3, rel=0.01)
    given = {entry["knob"]: entry["speedup"] for entry in run.summary["contributions"]}
    assert given == pytest.approx({name: gain for name, (_, gain) in gains.items()}, rel=0.03)
    assert run.result(run.recipe["candidate"]).stage == "confirm"


def test_where_nothing_wins_the_recipe_switches_the_graph_off():
    run, _, verified = doctor(FakeLauncher(machine(), noise=0.05), budget=None)
    assert (run.summary["outcome"], run.recipe["knobs"]) == ("nothing", {})
    assert "speedup" not in verified
    assert tomllib.loads(Path("recipe.toml").read_text())["knobs"] == {"graph": "off"}


def test_where_the_defaults_are_best_the_report_asks_for_no_recipe(capsys):
    run, recipe, _ = doctor(FakeLauncher(machine(graph=("on", 2)), noise=0.02), budget=None)
    assert recipe.knobs == {"graph": "on"}
    assert tomllib.loads(Path("recipe.toml").read_text())["knobs"] == {"threads": 1}
    show(view_of(run))
    said = capsys.readouterr().out
    assert "Plain torchmedic run is 2.0" in said and "torchmedic run -- python" in said
    assert "torchmedic.apply" not in said


def test_a_graph_that_is_slower_is_no_base_for_the_rest():
    run, recipe, _ = doctor(FakeLauncher(machine(graph=("on", 0.5), denormals=("flush", 1.5))))
    assert (recipe.knobs, rejections(run)["graph=on"]) == ({"denormals": "flush"}, "slower")


def test_a_model_that_gets_no_graph_is_not_timed_with_one():
    def refuse(worker, variant):
        if "graph" in variant.knobs:
            raise Failure("skipped", "the model has no graph", {"knob": "graph"})

    launcher = FakeLauncher(machine(), answers={Rewrite: refuse})
    run, recipe, _ = doctor(launcher)
    assert (recipe.knobs, rejections(run)["graph=on"]) == ({}, "no-effect")
    assert not any("graph" in worker.knobs for worker, _ in launcher.sent(TimeBlock))


def test_an_unlikely_knob_waits_for_a_budget():
    latency = machine(graph=("on", 2), denormals=("flush", 1.5))
    assert "denormals" not in doctor(FakeLauncher(latency), budget=None)[1].knobs
    assert "denormals" in doctor(FakeLauncher(latency), budget=100)[1].knobs


def test_luck_seldom_puts_an_idle_knob_into_the_recipe():
    recipes = []
    for seed in range(10):
        launcher = FakeLauncher(machine(0.05, graph=("on", 2)), noise=0.15, varying=True)
        launcher.random.seed(seed)
        recipes.append(doctor(launcher, budget=None)[1].knobs)
    assert recipes.count({"graph": "on"}) >= 8


def test_a_gain_that_fresh_processes_do_not_show_is_not_reported():
    launcher = FakeLauncher(machine())
    launcher.latency = lambda k: (
        0.005 if k.get("graph") and not launcher.workers[-1].fresh else 0.01
    )
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {}
    assert "did not hold" in run.summary["rejected"][0]["reason"]


def test_a_wrong_knob_is_rejected_however_fast():
    latency = machine(denormals=("flush", 9), graph=("on", 1.5))
    launcher = FakeLauncher(latency, faults=lambda knobs, _: ["a"] * ("denormals" in knobs))
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {"graph": "on"}
    assert ("wrong-result", "a") in [(finding.rule, finding.module) for finding in run.findings]


def test_one_wrong_layer_is_left_alone_and_the_rest_keeps_the_gain():
    def faults(knobs, layers):
        return ["stem"] if "graph" in knobs and layers.get("stem", {}).get("rewrite", True) else []

    _, recipe, _ = doctor(FakeLauncher(machine(graph=("on", 2)), faults=faults))
    assert recipe.knobs == {"graph": "on"}
    assert recipe.layers == {"stem": {"rewrite": False}}


def test_a_lossy_knob_is_only_mentioned_unless_allowed():
    def launcher():
        return FakeLauncher(machine(dtype=("bfloat16", 3)), narrow_dtypes=["bfloat16"])

    run, recipe, _ = doctor(launcher())
    assert recipe.knobs == {}
    assert [(e["knobs"], e["allow"]) for e in run.summary["also"]] == [
        ({"dtype": "bfloat16"}, ["lossy"])
    ]
    assert doctor(launcher(), allow=["lossy"])[1].knobs == {"graph": "on", "dtype": "bfloat16"}


def test_a_runtime_replaces_the_graph_where_it_is_faster():
    latency = machine(runtime=("openvino", 3), graph=("on", 2))
    assert doctor(FakeLauncher(latency), allow=["runtime"])[1].knobs == {"runtime": "openvino"}
    assert doctor(FakeLauncher(latency))[1].knobs == {"graph": "on"}


def test_the_goal_memory_takes_the_leanest_variant_that_is_fast_enough():
    def growth(knobs):
        return {16: 20, 128: 60}.get(knobs.get("cache"), 400) * MIB

    launcher = FakeLauncher(machine(cache=(16, 0.5)), growth, varying=True)
    assert doctor(launcher, Goal("memory"))[1].knobs == {"graph": "on", "cache": 128}


def test_a_faster_variant_over_the_memory_cap_is_refused():
    latency = machine(prepack=("on", 3), denormals=("flush", 1.5))
    launcher = FakeLauncher(latency, lambda knobs: 500 * MIB * ("prepack" in knobs))
    assert doctor(launcher, Goal("latency", 400 * MIB))[1].knobs == {
        "graph": "on",
        "denormals": "flush",
    }


@pytest.mark.parametrize("budget", [20, 60, 180])
@pytest.mark.parametrize("latency", [0.002, 0.1, 0.6, 5])
def test_a_run_keeps_to_its_budget_or_says_at_once_what_would_do(budget, latency):
    def launcher():
        return FakeLauncher(machine(latency, graph=("on", 1.5)), noise=0.1)

    first = launcher()
    try:
        doctor(first, budget=budget)
        assert first.now <= 1.2 * budget
    except TorchmedicError as error:
        assert first.now < 5
        enough = int(error.hint.removeprefix("give at least --budget ").removesuffix("s"))
        doctor(second := launcher(), budget=enough)
        assert second.now <= 1.2 * enough


def test_a_slow_model_tries_the_likely_knobs_and_keeps_those_that_pay():
    latency = machine(1.3, graph=("on", 1.5), hugepages=("on", 1.3))
    launcher = FakeLauncher(latency, varying=True, largest_input=4 * MIB)
    assert doctor(launcher)[1].knobs == {"graph": "on", "hugepages": "on"}
    timed = {name for worker, _ in launcher.sent(TimeBlock) for name in worker.knobs}
    assert {"graph", "hugepages", "cache", "allocator"} <= timed


def test_a_slow_model_keeps_one_of_two_knobs_that_cure_the_same_ill():
    def latency(knobs):
        cured = knobs.get("hugepages") == "on" or "allocator" in knobs
        return 1.3 / (1.5 if "graph" in knobs else 1) / (1.3 if cured else 1)

    knobs = doctor(FakeLauncher(latency, varying=True, largest_input=4 * MIB))[1].knobs
    assert knobs == {"graph": "on", "hugepages": "on"}


def test_a_slow_model_tries_the_narrow_type_that_was_allowed():
    latency = machine(1.5, dtype=("bfloat16", 2), graph=("on", 1.2))
    launcher = FakeLauncher(latency, narrow_dtypes=["bfloat16"])
    assert doctor(launcher, allow=["lossy"])[1].knobs["dtype"] == "bfloat16"


@pytest.mark.parametrize("seed", range(10))
def test_of_two_that_tie_the_simpler_wins_every_time(seed):
    def latency(knobs):
        return 0.005 if "runtime" in knobs or "graph" in knobs else 0.01

    launcher = FakeLauncher(latency, noise=0.03, launch_noise=0.003)
    launcher.random.seed(seed)
    assert doctor(launcher, allow=["runtime"], budget=None)[1].knobs == {"graph": "on"}


@pytest.mark.parametrize("allow", [["lossy"], ["runtime"], ["lossy", "runtime"]])
@pytest.mark.parametrize("latency", [0.01, 1.0])
def test_allowing_more_never_gives_less(allow, latency):
    """The runtime beats our layers alone, but not with the allocator that it cannot have."""
    gains = {"graph": ("on", 1.2), "allocator": ("glibc-tuned", 1.3)}
    gains |= {"runtime": ("openvino", 1.4), "dtype": ("bfloat16", 0.9)}
    launcher = FakeLauncher(machine(latency, **gains), narrow_dtypes=["bfloat16"])
    recipe = doctor(launcher, allow=allow, budget=None)[1]
    assert recipe.knobs == {"graph": "on", "allocator": "glibc-tuned"}


def test_a_runtime_that_was_allowed_is_tried_under_a_short_budget():
    launcher = FakeLauncher(machine(runtime=("openvino", 3), graph=("on", 1.2)))
    assert doctor(launcher, allow=["runtime"], budget=70)[1].knobs == {"runtime": "openvino"}


def test_a_lossy_type_that_a_runtime_gets_wrong_is_kept_on_the_graph():
    launcher = FakeLauncher(
        machine(dtype=("bfloat16", 3), runtime=("openvino", 2)),
        faults=lambda knobs, _: [""] if {"dtype", "runtime"} <= knobs.keys() else [],
        narrow_dtypes=["bfloat16"],
    )
    assert doctor(launcher, allow=["lossy", "runtime"])[1].knobs == {
        "graph": "on",
        "dtype": "bfloat16",
    }


def test_a_lossy_type_that_pays_only_on_a_runtime_is_found_there():
    def latency(knobs):
        return 0.004 if knobs.get("runtime") == "openvino" and "dtype" in knobs else 0.01

    launcher = FakeLauncher(latency, narrow_dtypes=["bfloat16"])
    recipe = doctor(launcher, allow=["lossy", "runtime"], budget=None)[1]
    assert recipe.knobs == {"dtype": "bfloat16", "runtime": "openvino"}


def test_a_winner_that_the_last_check_refuses_gives_way_to_the_next_best():
    def latency(knobs):
        return {"openvino": 0.003, "onnxruntime": 0.004}.get(knobs.get("runtime"), 0.01)

    def faults(knobs, layers):
        checks = [w for w, _ in launcher.sent(CheckOutputs) if w.knobs.get("runtime") == "openvino"]
        return [""] if knobs.get("runtime") == "openvino" and len(checks) > 2 else []

    launcher = FakeLauncher(latency, faults=faults)
    run, recipe, _ = doctor(launcher, allow=["runtime"], budget=None)
    assert recipe.knobs == {"runtime": "onnxruntime"}
    assert rejections(run)["runtime=openvino"] == "inaccurate"


def test_a_forbidden_gain_is_quoted_on_top_of_what_the_recipe_holds():
    """The graph seems to win in the search and does not hold, so the recipe is empty."""

    def latency(knobs):
        if "dtype" in knobs:
            return 0.002
        return 0.005 if "graph" in knobs and not launcher.workers[-1].fresh else 0.01

    launcher = FakeLauncher(machine(), narrow_dtypes=["bfloat16"])
    launcher.latency = latency
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {}
    assert [entry["speedup"] for entry in run.summary["also"]] == [pytest.approx(5)]


def test_each_decision_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "torchmedic"):
        doctor(FakeLauncher(machine(graph=("on", 1.5), denormals=("flush", 0.5))))
    assert "accepted graph=on: 1.500x" in caplog.text
    assert "rejected denormals=flush: slower (0.50x)" in caplog.text


def test_the_search_names_no_knob_but_the_threads_that_a_flag_sets():
    folder = Path(torchmedic.engine.__file__).parent
    sources = [*folder.glob("search/*.py"), *folder.glob("measure/*.py")]
    quoted = {word for path in sources for word in re.findall(r'"(\w+)"', path.read_text())}
    # "runtime" is also the name of a group.
    assert quoted & all_knobs().keys() == {"threads", "runtime"}
