"""The search for a mix of precisions, on a made-up model whose layers do known harm."""

from pathlib import Path

import pytest
from fakes import FakeLauncher
from made_up import installed, machine, rejections

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.faults import Difference, Fault
from torchmedic.engine.score.ranking import rank_layers, widenings
from torchmedic.records.goal import Goal
from torchmedic.records.protocol import score, verify
from torchmedic.records.runfile import load_run, save_run
from torchmedic.records.scores import DEFAULT_TOLERANCE, MinScore, Sample
from torchmedic.report.assemble import view_of
from torchmedic.report.html import render as render_html
from torchmedic.workloads.workload import Workload

LAYERS = [f"block.{block}.{kind}" for block in range(8) for kind in ("up", "down")]
HARMS = dict.fromkeys(LAYERS, 1e-4) | {"block.2.down": 0.02, "block.5.up": 0.005}
# What is left of a layer's harm in each precision.
LEFT = {"int8": 1, "int8-weights": 0.01, "bfloat16": 1e-4, "float32": 0}


class MadeUpModel:
    """`worse(request)` multiplies the loss on that request."""

    def __init__(self, calls=200, rows=1, worse=lambda request: 1, **info):
        self.rows, self.worse = rows, worse
        speeds = {"int8": 3, "int8-weights": 1.6, "bfloat16": 1.5}
        exact = machine(graph=("on", 1.3))
        self.launcher = FakeLauncher(
            lambda knobs: exact(knobs) / speeds.get(knobs.get("quantize"), 1),
            answers={
                score.ListRealCalls: lambda worker: score.RealCalls(list(range(calls)), "cosine"),
                score.SaveReference: lambda worker, **_: self.samples(worker, 1.0),
                score.ScoreCall: lambda worker, request, **_: self.samples(
                    worker, 1 - self.loss(worker) * self.worse(request)
                ),
                score.MeasureHarm: self.harm,
                score.InspectWeights: lambda worker: score.Weights(1000, self.precisions(worker)),
                score.SetPrecisions: lambda worker, precisions: vars(worker).update(set=precisions),
                verify.CheckOutputs: self.check_outputs,
            },
            **info,
        )

    def precisions(self, worker):
        if "quantize" not in worker.knobs:
            return {}
        hints = {name: worker.layers.get(name, {}) for name in LAYERS}
        stated = {name: hints[name].get("precision", worker.knobs["quantize"]) for name in LAYERS}
        return stated | getattr(worker, "set", {})

    def loss(self, worker):
        return sum(HARMS[name] * LEFT[p] for name, p in self.precisions(worker).items())

    def samples(self, worker, value):
        self.launcher.now += worker.warm_up()
        return [Sample(value)] * self.rows

    def harm(self, worker, **fields):
        return [sample.score for sample in self.samples(worker, self.loss(worker))]

    def check_outputs(self, worker, options, **fields):
        whole = Difference(error=0.1 if "quantize" in worker.knobs else 1e-7)
        is_wrong = whole.error > (options.tolerance or 1e-4) and not options.scored
        return verify.OutputReport(whole, 1e-4, [Fault("", "Net", whole, 0.02)] * is_wrong)

    def doctor(self, least=None, tolerance=DEFAULT_TOLERANCE, budget=None):
        wanted = least and MinScore("cosine", least)
        options = DoctorOptions(Goal(), ["lossy"], tolerance, Path("r.toml"), min_score=wanted)
        with installed(), self.launcher.session(threads=1, budget=budget) as session:
            tune(session, Workload("net"), options)
        save_run(session.run, Path("run.json"))
        return load_run(Path("run.json")), load_recipe(Path("r.toml"))

    def requests(self, kind):
        return [request.request for _, request in self.launcher.sent(kind)]


def precisions_in(recipe):
    layers = recipe.variant.layers
    return {name: hints["precision"] for name, hints in layers.items() if "precision" in hints}


def test_just_the_harmful_layers_are_widened_and_the_report_shows_the_trade():
    run, recipe = MadeUpModel().doctor(0.997)
    assert recipe.variant.knobs["quantize"] == "int8"
    assert precisions_in(recipe) == {"block.2.down": "int8-weights", "block.5.up": "int8-weights"}
    stated = {key: recipe.verified[key] for key in ("metric", "min_score", "samples", "weights")}
    assert stated == {"metric": "cosine", "min_score": 0.997, "samples": 100, "weights": "made-up"}
    assert recipe.verified["score"] == pytest.approx(1 - 14e-4 - 0.025 * 0.01, abs=1e-4)

    view = view_of(run)
    assert "0.9983" in view.assurance
    assert "100 held-out samples" in view.assurance
    assert "too few" not in view.assurance
    [table] = [b for b in view.blocks if getattr(b, "title", "").startswith("Speed against")]
    by_label = {row[0]: row for row in table.rows}
    assert by_label["quantize=int8, all layers"][3].startswith("0.973")
    assert by_label["quantize=int8, 2 layers wider (the recipe)"][1].startswith("3.90x")
    assert {"float32", "quantize=bfloat16, all layers"} <= by_label.keys()
    page = render_html(view)
    assert "Score against speed" in page
    assert "block.2.down and block.5.up" in page


def test_a_score_that_all_int8_reaches_needs_no_ranking():
    model = MadeUpModel()
    _, recipe = model.doctor(0.95)
    assert (recipe.variant.knobs["quantize"], precisions_in(recipe)) == ("int8", {})
    assert not model.requests(score.MeasureHarm)


def test_a_short_budget_goes_to_int8_and_not_to_a_wider_type():
    _, recipe = MadeUpModel(narrow_dtypes=["bfloat16"]).doctor(0.997, budget=25)
    assert recipe.variant.knobs["quantize"] == "int8"
    assert "block.2.down" in precisions_in(recipe)


def test_the_reported_score_is_from_requests_that_chose_nothing():
    model = MadeUpModel()
    model.doctor(0.997)
    scored = model.requests(score.ScoreCall)
    chosen_on, reported_on = set(scored[:100]), set(scored[-100:])
    assert len(chosen_on | reported_on) == 200
    assert set(model.requests(score.MeasureHarm)) <= chosen_on

    harder = MadeUpModel(worse=lambda request: 1.5 if request in reported_on else 1)
    _, recipe = harder.doctor(0.997)
    assert recipe.verified["score"] == pytest.approx(1 - 1.5 * 0.00165, abs=1e-4)

    much_harder = MadeUpModel(worse=lambda request: 3 if request in reported_on else 1)
    run, recipe = much_harder.doctor(0.997)
    assert recipe.verified["score"] >= 0.997
    assert recipe.variant.knobs["quantize"] == "int8"
    assert len(precisions_in(recipe)) > 2
    assert "a little optimistic" in render_html(view_of(run))


def test_where_no_mix_reaches_the_score_the_recipe_is_exact():
    run, recipe = MadeUpModel().doctor(1.0)
    assert recipe.variant.knobs == {"threads": 1, "graph": "on"}
    assert not recipe.verified.keys() & {"weights", "metric"}
    assert rejections(run)["quantize=int8"] == "low-score"
    assert "not lossy: no lossy setting" in view_of(run).assurance
    run.summary["untried"] = [{"denormals": "flush"}, {"quantize": "int8"}]
    assert "no room to try quantize=int8. Try --budget" in view_of(run).assurance


@pytest.mark.parametrize(("calls", "rows", "held_out"), [(12, 1, 6), (1, 30, 15)])
def test_with_too_few_samples_the_recipe_is_exact_and_says_how_many_it_takes(calls, rows, held_out):
    run, recipe = MadeUpModel(calls, rows).doctor(0.9)
    assert recipe.variant.knobs == {"threads": 1, "graph": "on"}
    assert f"on {held_out} held-out samples" in view_of(run).assurance
    assert "it takes about 20 held-out samples" in view_of(run).assurance


def test_a_mean_that_clears_the_score_is_refused_while_its_interval_does_not():
    model = MadeUpModel()
    model.doctor(0.997)
    outlier = model.requests(score.ScoreCall)[-1]
    spread = MadeUpModel()
    spread.launcher.answers[score.ScoreCall] = lambda worker, request, **_: spread.samples(
        worker, 0.75 if request == outlier and "quantize" in worker.knobs else 1.0
    )
    run, recipe = spread.doctor(0.997)
    assert "quantize" not in recipe.variant.knobs
    unsettled = run.summary["scoring"]["unsettled"]
    assert unsettled["low"] < 0.997 < unsettled["mean"] and unsettled["needed"] > 100


@pytest.mark.parametrize(("calls", "words"), [(0, "needs real inputs"), (1, "too few")])
def test_nothing_is_searched_without_samples_to_split(calls, words):
    model = MadeUpModel(calls)
    with pytest.raises(TorchmedicError, match=words):
        model.doctor(0.9)
    assert not model.launcher.sent(verify.CheckOutputs)


def test_without_a_metric_the_tolerance_decides_and_the_suggested_flags_work():
    run, recipe = MadeUpModel().doctor()
    assert "quantize" not in recipe.variant.knobs
    page = render_html(view_of(run))
    assert "--metric cosine --min-score 0.97 would admit quantize=int8," in page
    assert MadeUpModel().doctor(0.97)[1].variant.knobs["quantize"] == "int8"


def test_a_typed_tolerance_gets_no_scores_but_a_fingerprint():
    run, recipe = MadeUpModel().doctor(tolerance=0.5)
    assert (recipe.variant.knobs["quantize"], recipe.verified["weights"]) == ("int8", "made-up")
    assert "scoring" not in run.summary


def test_a_ranking_that_is_cut_short_has_found_the_worst_layer():
    measured = []

    def measure(group):
        measured.append(group)
        return sum(HARMS[name] for name in group)

    harms = rank_layers(LAYERS, measure, has_time=lambda: len(measured) < 9)
    assert (len(measured), harms["block.2.down"]) == (9, 0.02)
    assert rank_layers(LAYERS, measure, has_time=lambda: True) == HARMS


def test_a_second_ranking_starts_with_the_worst_layer_of_the_first():
    measured = []

    def measure(group):
        measured.append(group)
        return sum(HARMS[name] if name == "block.2.down" else HARMS[name] / 10 for name in group)

    harms = rank_layers(LAYERS, measure, lambda: len(measured) < 3, expected=HARMS)
    assert (harms["block.2.down"], harms["block.5.up"]) == pytest.approx((0.02, 0.0005))


def test_a_wider_type_that_does_not_help_a_layer_is_passed_over():
    harms = {"int8": {"a": 8.0, "b": 4.0}, "int8-weights": {"a": 7.0, "b": 1.0}}
    steps = [(s.layer, s.precision, s.harm_left) for s in widenings(harms, "float32")]
    assert steps == [("a", "float32", 4), ("b", "int8-weights", 1), ("b", "float32", 0)]
