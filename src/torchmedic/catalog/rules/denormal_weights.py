"""Weights so near zero that they are subnormal, which many CPUs multiply very slowly.

Weight decay leaves them in channels that have stopped learning. The outputs look the same, so a
retrained model can be many times slower than its twin for no visible reason.

Evidence: the count in each module, from the bit patterns. It fires where a thousandth of a
module's weights are subnormal, or where any are and flushing is faster.

Cost: a benchmark with and without flushing. Some CPUs have no penalty. The finding stays, since the
same checkpoint will be slow on others.

Fix: denormals=flush, or zero them once with `torchmedic scan FILE --flush OUT`.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._denormals import symptoms


def check(evidence: Evidence) -> Symptoms:
    counts = {row.module: (row.subnormal_weights, row.weights) for row in evidence.before.layers}
    return symptoms(evidence, "weights", counts)
