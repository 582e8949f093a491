"""A layer computes subnormal values, which slow it and the layers after it on many CPUs.

They come from a sharp softmax, a decaying recurrent state, or tiny weights with no bias. They
depend on the input, so give real data with --data.

Evidence: the count among the results of each module's operators, on one request. It fires where
a thousandth of a module's values are subnormal, or where any are and flushing is faster.

Cost: a benchmark with and without flushing. Some CPUs have no penalty; others pay.

Fix: denormals=flush, or `with torchmedic.flush_denormals():`. torch.set_flush_denormal(True)
reaches only the calling thread.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._denormals import symptoms


def check(evidence: Evidence) -> Symptoms:
    counts = {row.module: (row.subnormal_outputs, row.outputs) for row in evidence.before.layers}
    return symptoms(evidence, "outputs", counts)
