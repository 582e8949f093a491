"""Run the graph's convs and matrix products on torchmedic's own kernels.

They build nothing per input shape, so memory does not grow when shapes vary.
"""

from torchmedic.catalog.knobs import Knob


class Kernels(Knob):
    name = "kernels"
    default = "torch"
    choices = ("torch", "native")
    order = 65
    group = "layers"


KNOB = Kernels()
