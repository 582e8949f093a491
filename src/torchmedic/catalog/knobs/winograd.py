"""Run 3x3 convs by Winograd's algorithm, with as little as a quarter of the multiplications.

The doctor times each layer both ways and keeps the faster. The weights of a converted layer take
up to four times the memory, and a NaN or an infinity spreads over its whole 4x4 tile.
"""

from torchmedic.catalog.knobs import Knob


class Winograd(Knob):
    name = "winograd"
    default = "off"
    choices = ("off", "on")
    order = 35


KNOB = Winograd()
