"""The doctor's decisions, on made-up machines."""

import logging
import re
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
from torchmedic.records.protocol.measure import ChooseKernels, ReadMemory, TimeBlock
from torchmedic.records.protocol.verify import CheckOutputs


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


def test_the_goal_memory_rewrites_the_layers_before_it_tries_allocators():
    run, _, _ = doctor(FakeLauncher(machine(), varying=True), Goal("memory"))
    tried = [name for result in run.results if result.stage == "search" for name in result.knobs]
    assert tried.index("fuse") < tried.index("allocator")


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


def test_a_slow_model_tries_the_likely_knobs_and_keeps_those_that_pay():
    latency = machine(1.3, layout=("channels_last", 1.5), hugepages=("on", 1.3))
    launcher = FakeLauncher(latency, varying=True, largest_input=4 * MIB)
    assert doctor(launcher)[1].knobs == {"layout": "channels_last", "hugepages": "on"}
    timed = {name for worker, _ in launcher.sent(TimeBlock) for name in worker.knobs}
    assert {"layout", "hugepages", "cache", "allocator"} <= timed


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


def test_the_kernel_that_was_chosen_for_each_layer_is_in_the_recipe():
    hints = {"fc": {"kernel": "torch"}}
    answers = {ChooseKernels: lambda worker, **fields: hints}
    _, recipe, _ = doctor(FakeLauncher(machine(prepack=("on", 2)), answers=answers))
    assert (recipe.knobs, recipe.layers) == ({"prepack": "on"}, hints)


def test_a_failed_choice_of_kernels_is_said():
    def crash(worker, **fields):
        raise Failure("crashed", "died of SIGILL")

    run, _, _ = doctor(FakeLauncher(machine(prepack=("on", 2)), answers={ChooseKernels: crash}))
    assert any("No kernel was chosen" in note and "SIGILL" in note for note in run.notes)


@pytest.mark.parametrize("seed", range(10))
def test_of_two_that_tie_the_simpler_wins_every_time(seed):
    def latency(knobs):
        return 0.005 if "runtime" in knobs or "prepack" in knobs else 0.01

    launcher = FakeLauncher(latency, noise=0.03, launch_noise=0.003)
    launcher.random.seed(seed)
    assert doctor(launcher, allow=["runtime"], budget=None)[1].knobs == {"prepack": "on"}


@pytest.mark.parametrize("allow", [["lossy"], ["runtime"], ["lossy", "runtime"]])
@pytest.mark.parametrize("latency", [0.01, 1.0])
def test_allowing_more_never_gives_less(allow, latency):
    """The runtime beats our layers alone, but not with the allocator that it cannot have."""
    gains = {"prepack": ("on", 1.2), "allocator": ("glibc-tuned", 1.3)}
    gains |= {"runtime": ("openvino", 1.4), "dtype": ("bfloat16", 0.9)}
    launcher = FakeLauncher(machine(latency, **gains), narrow_dtypes=["bfloat16"])
    recipe = doctor(launcher, allow=allow, budget=None)[1]
    assert recipe.knobs == {"prepack": "on", "allocator": "glibc-tuned"}


def test_a_runtime_that_was_allowed_is_tried_under_a_short_budget():
    launcher = FakeLauncher(machine(runtime=("openvino", 3), prepack=("on", 1.2)))
    assert doctor(launcher, allow=["runtime"], budget=70)[1].knobs == {"runtime": "openvino"}


def test_a_lossy_type_that_a_runtime_gets_wrong_is_kept_on_torchs_layers():
    launcher = FakeLauncher(
        machine(dtype=("bfloat16", 3), runtime=("openvino", 2)),
        faults=lambda knobs, _: [""] if {"dtype", "runtime"} <= knobs.keys() else [],
        narrow_dtypes=["bfloat16"],
    )
    assert doctor(launcher, allow=["lossy", "runtime"])[1].knobs == {"dtype": "bfloat16"}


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
    """Fusion seems to win in the search and does not hold, so the recipe is empty."""

    def latency(knobs):
        if "dtype" in knobs:
            return 0.002
        return 0.005 if "fuse" in knobs and not launcher.workers[-1].fresh else 0.01

    launcher = FakeLauncher(machine(), narrow_dtypes=["bfloat16"])
    launcher.latency = latency
    run, recipe, _ = doctor(launcher)
    assert recipe.knobs == {}
    assert [entry["speedup"] for entry in run.summary["also"]] == [pytest.approx(5)]


def test_each_decision_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "torchmedic"):
        doctor(FakeLauncher(machine(layout=("channels_last", 1.5), denormals=("flush", 0.5))))
    assert "accepted" in caplog.text and "layout adds 1.500x" in caplog.text
    assert "rejected denormals=flush: slower (0.50x)" in caplog.text


def test_the_search_names_no_knob_but_the_threads_that_a_flag_sets():
    folder = Path(torchmedic.engine.__file__).parent
    sources = [*folder.glob("search/*.py"), *folder.glob("measure/*.py")]
    quoted = {word for path in sources for word in re.findall(r'"(\w+)"', path.read_text())}
    # "runtime" is also the name of a group.
    assert quoted & all_knobs().keys() == {"threads", "runtime"}
