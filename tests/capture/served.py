"""Models and a recipe for the programs that the tests start under `torchmedic run`."""

import torch
from torch import nn

FAST = {"fuse": "on", "prepack": "on", "layout": "channels_last"}


class Net(nn.Module):
    def __init__(self, width=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width)
        self.up = nn.ConvTranspose2d(width, width, 2)
        self.drop, self.head = nn.Dropout(), nn.Linear(width, 4)
        nn.init.uniform_(self.norm.running_mean)

    def forward(self, x):
        features = self.up(self.norm(self.conv(x)).relu())
        return self.head(self.drop(features.mean((2, 3))))

    def encode(self, x):
        self.eval()
        with torch.no_grad():
            return self.forward(x)


def image(seed=0):
    return torch.rand(2, 3, 12, 12, generator=torch.Generator().manual_seed(seed))


def is_rewritten(model):
    from torchmedic.runtime.model import runtime_of

    return runtime_of(model) is not None


def write_recipe(path, *models, knobs=FAST, calls=("forward", "encode")):
    from torchmedic.catalog.recipe import ModelRecipe, Recipe, save_recipe
    from torchmedic.records.run import Variant
    from torchmedic.runtime.identity import identify

    tables = {}
    for model in models:
        name, structure = identify(model)
        table = ModelRecipe(name, calls, Variant(knobs), {"structure": structure})
        tables[f"{name}-2" if name in tables else name] = table
    save_recipe(Recipe(format=2, models=tables), path)
    return path
