"""Fold batch norms into weights, and join activations, adds, norms and attention in the graph."""

from torchmedic.catalog.knobs import Knob


class Fuse(Knob):
    name = "fuse"
    default = "off"
    choices = ("off", "on")
    order = 30
    group = "layers"


KNOB = Fuse()
