"""The format of sparse and pruned weights.

dense turns sparse tensors into ordinary ones. csr stores sparse matrices, and Linear layers that
are at least half zeros, as CSR with 32-bit indices. Both make torch.nn.utils.prune's masks
permanent. The rule sparse-format proposes whichever suits the density.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchmedic.catalog.knobs import Knob

if TYPE_CHECKING:
    from torchmedic.core.records import Value
    from torchmedic.rewrite.plan import Plan


class Weights(Knob):
    name = "weights"
    default = "asis"
    choices = ("asis", "dense", "csr")
    order = 15

    def rewrite(self, plan: Plan, value: Value) -> None:
        from torchmedic.rewrite.weights import convert

        convert(plan, str(value))


KNOB = Weights()
