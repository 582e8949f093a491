"""`--metric` and `--min-score` on real models and kernels, with workers in this process."""

import warnings
from pathlib import Path

import inprocess
import pytest
import torch
from torch import nn

import torchmedic
from torchmedic.catalog.recipe import Recipe, save_recipe
from torchmedic.commands.check import failed
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.score.exceptions import exceptions_of
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.score.scorer import scorer_for
from torchmedic.kernels.native import library
from torchmedic.records.run import Variant
from torchmedic.records.scores import MinScore
from torchmedic.report.assemble import view_of
from torchmedic.runtime.fingerprint import weights_fingerprint
from torchmedic.workloads.workload import Workload

needs_kernels = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
INT8 = Variant({"quantize": "int8"})
WIDTH = 32


def encoder():
    """Two features cancel in the first layer. If they are large, int8 has no room for the rest."""
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)]
    with torch.no_grad():
        layers[0].weight[:, 0] = layers[0].weight[:, 1]
    return nn.Sequential(*layers).eval()


def retrained():
    model = encoder()
    with torch.no_grad():
        model[3].weight[5, 5] += 1e-3
    return model


def language_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.update(max_new_tokens=6, do_sample=True, pad_token_id=0)
    prompts = torch.randint(3, 8, (3, 4, 5))
    return model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in prompts]


class Detector(nn.Module):
    """Finds one box where its input is bright, as the layer computes that."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.layer.weight)

    def forward(self, x):
        count = int(self.layer(x).float() > 1)
        return [{"boxes": torch.tensor([[0.0, 0, 5, 5]])[:count], "labels": torch.ones(count)}]


def detector():
    """bfloat16 rounds the first three inputs down to 1, and no others across it."""
    return Detector(), [torch.tensor([[value]]) for value in (1.001, 1.002, 1.003, 2.0, 0.5, 0.25)]


def save_data(name, outlier=0.0, calls=12):
    rows = torch.randn(calls, 4, WIDTH, generator=torch.Generator().manual_seed(calls))
    rows[..., 0], rows[..., 1] = outlier, -outlier
    torch.save(list(rows), name)
    return name


def save_lossy_recipe(metric="cosine"):
    verified = {"metric": metric, "min_score": 0.999, "weights": weights_fingerprint(encoder())}
    save_recipe(Recipe(INT8, verified), Path("lossy.toml"))
    return "lossy.toml"


def target(function):
    return f"{__name__}:{function.__name__}"


def own_metric(body):
    Path("mine.py").write_text(f"def score(reference, output, request):\n    return {body}\n")
    return "mine.py:score"


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr("torchmedic.engine.session.Launcher", inprocess.Launcher)


@needs_kernels
@pytest.mark.parametrize("own", [False, True])
def test_the_search_finds_the_layer_that_meets_an_outlier(own):
    metric = own_metric("1 - (reference - output).norm() / reference.norm() / 25")
    workload = Workload(target(encoder), data=save_data("x.pt", outlier=200, calls=48))
    with inprocess.session() as session:
        scorer = scorer_for(session, workload, MinScore(metric if own else "cosine", 0.999), 100)
        search = PrecisionSearch(scorer, session.describe(workload), 0.999)
        fitted = search.fit(INT8, seconds=100)
        search.confirm(fitted)
    assert exceptions_of(fitted) == {"0": "int8-weights"}
    assert 0.999 < search.score_of(fitted).mean < 1
    assert search.score_of(fitted).samples == (24 if own else 96)


def test_a_repeated_request_counts_once():
    torch.save(3 * torch.load(save_data("x.pt")), "x.pt")
    with inprocess.session() as session:
        workload = Workload(target(encoder), data="x.pt")
        scorer = scorer_for(session, workload, MinScore("cosine", 0.9), 100)
    assert (scorer.real_calls, len(scorer.samples)) == (12, 48)


@needs_kernels
def test_tokens_count_each_sequence_up_to_its_end_along_the_originals_text():
    model, requests = language_model()
    lengths = []
    for request in requests:
        torch.manual_seed(0)
        texts = model.generate(**request)[:, 5:].tolist()
        lengths += [text.index(2) + 1 if 2 in text else len(text) for text in texts]
    assert min(lengths) < max(lengths)

    torch.save(requests, "prompts.pt")
    workload = Workload(target(language_model), call="generate", data="prompts.pt")
    with inprocess.session() as session:
        scorer = scorer_for(session, workload, MinScore("tokens", 0.9), 100)
        places = sorted(scorer.samples)
        with session.worker_with(workload, INT8) as process:
            score, harm = scorer.score(process, places), scorer.harm(process, places)
    assert [scorer.samples[place].count for place in places] == lengths
    assert score.mean > 0.9
    assert 0 < harm < 1e-3


@needs_kernels
def test_check_scores_a_recipe_on_new_data_and_fails_where_it_drifts():
    recipe = save_lossy_recipe()
    alike = torchmedic.check(target(encoder), recipe=recipe, data=save_data("alike.pt"))
    assert not failed(alike)
    assert "still reaches its score." in view_of(alike).conclusion
    assert alike.results[0].details["score"]["samples"] == 48

    data = save_data("drifted.pt", outlier=200)
    drifted = torchmedic.check(target(encoder), recipe=recipe, data=data)
    assert failed(drifted)
    assert [finding.rule for finding in drifted.findings] == ["low-score"]
    rows, model = torch.cat(torch.load(data)), encoder()
    with torch.no_grad():
        cosines = torch.cosine_similarity(model(rows), torchmedic.apply(model, recipe)(rows))
    score = drifted.results[0].details["score"]
    assert score["mean"] == pytest.approx(float(cosines.mean()))
    assert 4 * score["worst_request"] + score["worst_row"] == cosines.argmin()

    assert not failed(torchmedic.check(target(encoder), recipe=recipe, data=data, min_score=0.5))


def test_a_detector_may_give_another_number_of_boxes_and_is_scored_for_it():
    options = {"vary": ["dtype=bfloat16", "fuse=off"], "metric": "boxes", "min_score": 0.5}
    run = torchmedic.check(target(detector), **options)
    [score] = [result.details["score"] for result in run.results if "score" in result.details]
    assert (score["mean"], score["samples"]) == (0.25, 4)
    assert [finding.rule for finding in run.findings] == ["low-score"]


def test_check_refuses_what_would_be_no_evidence():
    recipe = save_lossy_recipe()
    with pytest.raises(TorchmedicError, match="needs real inputs"):
        torchmedic.check(target(encoder), ["4x32"], recipe=recipe)
    with pytest.raises(TorchmedicError, match="other weights"):
        torchmedic.check(target(retrained), recipe=recipe, data=save_data("x.pt"))


def test_a_recipe_never_makes_check_run_the_function_that_it_names():
    Path("mine.py").write_text("open('ran', 'w')")
    with pytest.raises(TorchmedicError, match=r"add --metric mine\.py:score"):
        recipe = save_lossy_recipe("mine.py:score")
        torchmedic.check(target(encoder), recipe=recipe, data=save_data("x.pt"))
    assert not Path("ran").exists()


@needs_kernels
@torch.no_grad()
def test_on_other_weights_a_lossy_recipe_warns_and_stays_in_float():
    recipe, x = save_lossy_recipe(), torch.randn(4, WIDTH)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not torch.allclose(torchmedic.apply(encoder(), recipe)(x), encoder()(x), atol=1e-5)
    with pytest.warns(match="measured on other weights, so the model stays in float"):
        tuned = torchmedic.apply(retrained(), recipe)
    torch.testing.assert_close(tuned(x), retrained()(x))


def test_the_fingerprint_follows_the_statistics_of_a_norm_and_not_the_layout():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    before = weights_fingerprint(model)
    assert weights_fingerprint(model.to(memory_format=torch.channels_last)) == before
    model[1].running_mean += 1
    assert weights_fingerprint(model) != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "cosin", "min_score": 0.9}, "did you mean 'cosine'"),
        ({"metric": "cosine"}, "needs a --min-score"),
        ({"min_score": 0.9}, "needs a --metric"),
        ({"metric": "cosine", "min_score": 99}, "out of range"),
        ({"metric": "cosine", "min_score": 0}, "out of range"),
        ({"metric": "cosine", "min_score": float("nan")}, "out of range"),
        ({"metric": "cosine", "min_score": 0.9, "tolerance": 2e-2}, "one or the other"),
        ({"metric": "cosine", "min_score": 0.9, "allow": ()}, "add --allow lossy"),
        ({"metric": "mine.py", "min_score": 0.9}, "names no function"),
        ({"metric": "absent.py:score", "min_score": 0.9}, "absent.py"),
        ({"metric": len, "min_score": 0.9}, "need a name to import"),
    ],
)
def test_bad_flags_are_refused_before_any_worker_starts(monkeypatch, arguments, message):
    monkeypatch.setattr("torchmedic.engine.session.Launcher", None)
    with pytest.raises(TorchmedicError, match=message):
        torchmedic.doctor("demo", **{"allow": ["lossy"]} | arguments)


def test_a_function_in_the_recorded_script_is_refused_before_that_runs():
    metric = own_metric("1")
    with pytest.raises(TorchmedicError, match="a file of its own"):
        torchmedic.doctor(["python", "./mine.py"], allow=["lossy"], metric=metric, min_score=0.9)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("boxes", r"(?s)does not fit.*output of 4x32 float32.*give --metric cosine"),
        ("tokens", "does not fit"),
        ("1 / int(request.args[0].sum() < 0)", "raised ZeroDivisionError"),
        ("(reference == output).float()", "returned a Tensor, not a number"),
        ("None", "returned a NoneType"),
        ("float('nan')", "returned nan"),
        ("(reference - output).norm()", "the model itself scores only 0"),
    ],
)
def test_a_metric_that_cannot_judge_the_model_is_an_error_before_the_search(metric, message):
    name = metric if metric in ("boxes", "tokens") else own_metric(metric)
    options = {"allow": ["lossy"], "data": save_data("x.pt"), "metric": name, "min_score": 0.9}
    with pytest.raises(TorchmedicError, match=message) as caught:
        torchmedic.doctor(target(encoder), **options)
    assert not Path("torchmedic.toml").exists()
    assert ("mine.py" in (caught.value.trace or "")) == message.startswith("raised")
