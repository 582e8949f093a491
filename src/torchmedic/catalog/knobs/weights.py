"""The format of sparse and pruned weights.

dense turns sparse tensors into ordinary ones. csr stores sparse matrices, and Linear layers that
are at least half zeros, as CSR with 32-bit indices. Both make torch.nn.utils.prune's masks
permanent. The rule sparse-format proposes whichever suits the density.
"""

from torchmedic.catalog.knobs import Knob


class Weights(Knob):
    name = "weights"
    default = "asis"
    choices = ("asis", "dense", "csr")
    order = 15
    group = "storage"


KNOB = Weights()
