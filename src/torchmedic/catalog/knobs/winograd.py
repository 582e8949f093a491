"""Run 3x3 convs by Winograd's algorithm, and leave the other layers as they are.

Format 1 recipes name this knob. The doctor now proposes `kernels=native`, which includes it.
"""

from torchmedic.catalog.knobs import Knob


class Winograd(Knob):
    name = "winograd"
    default = "off"
    choices = ("off", "on")
    order = 35
    group = "layers"


KNOB = Winograd()
