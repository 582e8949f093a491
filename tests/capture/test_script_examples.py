"""The scripts of examples/, at a small size: recorded, and then run under a recipe."""

import string
import sys
from pathlib import Path

import pytest
import torch

from torchmedic.catalog.recipe import ModelRecipe, Recipe, save_recipe
from torchmedic.engine.program.running import record
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.run import Variant

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_both_ways(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(script, *arguments):
        """Gives the script's one model, and the lines that it prints either way."""
        words = [sys.executable, str(EXAMPLES / script), *arguments]
        with Session("doctor", parse_settings()) as session, Path("out").open("wb") as out:
            [model] = record(session, words, stdout=out).models
        assert model.problem is None
        variant, verified = Variant({"graph": "on"}), {"structure": model.structure}
        table = ModelRecipe(model.class_name, tuple(model.methods), variant, verified)
        save_recipe(Recipe(models={model.name: table}), Path("recipe.toml"))
        done = cli("run", "recipe.toml", "--", *words)
        assert done.returncode == 0 and "runs as a graph" in done.stderr, done.stderr
        assert done.stdout == Path("out").read_text()
        return model, done.stdout.splitlines()

    return run


def test_predict(run_both_ways):
    model, lines = run_both_ways("predict.py", "5", "32")
    assert (model.name, model.count) == ("Classifier", 5)
    assert sum(int(line.split()[1]) for line in lines) == 5


def test_classify(run_both_ways):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(words)}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("tiny")
    Path("tiny/vocab.txt").write_text("\n".join(words))
    model, lines = run_both_ways("classify.py", "12", "tiny")
    assert (model.name, model.count, len(lines)) == ("BertForSequenceClassification", 2, 12)
