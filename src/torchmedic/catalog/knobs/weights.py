"""The format of sparse and pruned weights.

dense turns sparse tensors into ordinary ones. csr stores them, and Linear layers that are at least
half zeros, as CSR. The rule sparse-format proposes whichever suits the density.
"""

from torchmedic.catalog.knobs import Knob


class Weights(Knob):
    name = "weights"
    default = "asis"
    choices = ("asis", "dense", "csr")
    order = 15
    group = "storage"


KNOB = Weights()
