"""Run only the 3x3 convs on torchmedic's kernels. kernels=native includes it."""

from torchmedic.catalog.knobs import Knob


class Winograd(Knob):
    name = "winograd"
    default = "off"
    choices = ("off", "on")
    order = 35
    group = "layers"


KNOB = Winograd()
