"""The ways in, all within this process. `ways.way` is the fixture for each in turn."""

import pytest
from nets import FAST, apply
from torch import nn

import torchmedic
from torchmedic.capture.inject.matching import watch_for
from torchmedic.catalog.recipe import ModelRecipe, Recipe
from torchmedic.records.run import Variant
from torchmedic.records.run_options import RunOptions
from torchmedic.runtime.identity import identify

NATIVE = FAST | {"kernels": "native"}


def start_watching(model, **options):
    watch_for(RunOptions(**{"verbosity": "quiet"} | options))
    for module in model.modules():  # As if they had been made from now on.
        nn.Module.__setstate__(module, {})
    return model


def run_with_recipe(model):
    name, structure = identify(model)
    table = ModelRecipe(name, ("forward",), Variant(NATIVE), {"structure": structure})
    return start_watching(model, recipe=Recipe(models={name: table}))


WAYS = {
    "apply": lambda model: apply(model, NATIVE),
    "apply in place": lambda model: apply(model, NATIVE, inplace=True),
    "optimize": torchmedic.optimize,
    "run": start_watching,
    "run with a recipe": run_with_recipe,
}


@pytest.fixture
def watching(monkeypatch):
    """A test may watch all models, which then need not wait to repay their graphs."""
    for name in "__init__", "__setstate__":
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    monkeypatch.setattr("torchmedic.capture.inject.matching._summarise", lambda of_all: None)
    for name, value in {
        "interception._handlers": [],
        "optimize._for_all": [],
        "model._MIN_SECONDS": 0,
        "serving.graphs._SECONDS_PER_MODULE": 0,
        "serving.graphs._LEAST_SECONDS": 0,
        "serving.kinds._CALLS_PER_ATTEMPT": 0,
    }.items():
        monkeypatch.setattr(f"torchmedic.runtime.{name}", value)


@pytest.fixture(params=WAYS)
def way(request, watching):
    return WAYS[request.param]
