"""What a knob that a recipe leaves out means, in each format."""

import runpy
import tomllib
from pathlib import Path

import pytest
import torch

import torchmedic
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.recipe import ModelRecipe, Recipe, load_recipe, save_recipe
from torchmedic.graph.options import Options
from torchmedic.records.run import Variant

PATH = Path("recipe.toml")


def read(version, text=""):
    PATH.write_text(f"format = {version}\n{text}")
    return load_recipe(PATH)


def test_an_empty_recipe_of_format_3_is_what_plain_run_does():
    assert Options.of(read(3).variant) == Options.of(Variant(DEFAULTS)) == Options()
    lossy = read(3, '[knobs]\nquantize = "int8"')
    assert Options.of(lossy.variant) == Options(precision="int8")


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_has_no_defaults(version):
    recipe = read(version, '[knobs]\nquantize = "int8"')
    options = Options.of(recipe.variant)
    assert recipe.variant.knobs == {"quantize": "int8"} and not recipe.serves_other_models
    assert not (options.fuse or options.families or options.lean)


def test_a_knob_that_is_named_wins_over_the_defaults():
    options = Options.of(read(3, '[knobs]\nfuse = "off"\nprepack = "on"').variant)
    assert options.is_native and not options.fuse and not options.lean


@pytest.mark.parametrize(
    ("knobs", "verified", "written"),
    [
        ({"graph": "on"}, {}, {}),
        ({"graph": "on", "cache": 16}, {}, {"cache": 16}),
        ({"denormals": "flush"}, {}, {"graph": "off", "denormals": "flush"}),
        ({"runtime": "openvino"}, {}, {"runtime": "openvino"}),
        ({"layout": "channels_last"}, {"train": True}, {"layout": "channels_last"}),
    ],
)
def test_the_file_holds_what_differs_from_the_defaults(knobs, verified, written):
    recipe = Recipe(Variant(knobs), verified)
    save_recipe(recipe, PATH)
    assert tomllib.loads(PATH.read_text())["knobs"] == written
    assert load_recipe(PATH) == recipe


@pytest.mark.parametrize("version", [2, 3])
def test_each_model_of_a_program_has_its_own_knobs(version):
    models = {
        name: ModelRecipe(name, variant=Variant(knobs), verified={"structure": "0"})
        for name, knobs in (("Fast", DEFAULTS), ("Plain", {}))
    }
    recipe = Recipe(Variant({"cache": 16}), format=version, models=models)
    save_recipe(recipe, PATH)
    assert load_recipe(PATH) == recipe
    assert recipe.serves_other_models == (version == 3)


@pytest.mark.filterwarnings("ignore:torchmedic")  # It names the CPU that it was measured on.
def test_a_recipe_of_format_3_that_the_doctor_wrote_opens_whole_and_applies():
    root = Path(__file__).parents[2]
    path = root / "tests" / "data" / "recipe-3.toml"
    recipe = load_recipe(path).of_model("Classifier")
    assert recipe.variant.knobs == {"threads": 1, "graph": "on", "prepack": "on"}
    assert recipe.verified["speedup"] == 3.579
    model = runpy.run_path(str(root / "examples" / "predict.py"))["Classifier"]().eval()
    fast, photo = torchmedic.apply(model, path), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        torch.testing.assert_close(fast(photo), model(photo))
    assert torchmedic.stats(fast).whole == 1
