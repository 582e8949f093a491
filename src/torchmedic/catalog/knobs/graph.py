"""Replay the model's call from a checked graph, as plain `torchmedic run` does.

It stands for fuse=on, kernels=native, layout=channels_last and parametrizations=fold, with packed
weights kept near the size of the model's own. Any of those knobs that is given beside it wins.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.run import Knobs


class Graph(Knob):
    name = "graph"
    default = "off"
    choices = ("off", "on")
    order = 1
    group = "layers"


KNOB = Graph()
# What `torchmedic run` does without a recipe.
DEFAULTS: Knobs = {"graph": "on"}
