"""A layer runs on a reference or fallback kernel, far below what the machine can do.

oneDNN falls back to its `ref` kernels for shapes that it has no tuned code for. torch passes
oneDNN over for some convs, and then unfolds the input into a matrix (its `slow` kernels).

Evidence: each layer's kernel, from oneDNN's log or torch's own choice, and its GFLOP/s against the
measured peak. It fires where such kernels reach under 15% of the peak and take a tenth of the
time, and at least half a millisecond. Page faults are not counted against a kernel, and where the
float type is the cause, slow-dtype is reported in its place.

Cost: the time in those layers.

Fix: prepack=on or layout=channels_last, which choose other kernels; onednn=off for a `ref` one.
"""

from collections.abc import Iterator

from torchmedic.catalog.rules import Rule, Symptom, place, slow_dtype
from torchmedic.core.evidence import Evidence
from torchmedic.core.observation import LayerProfile, Observation
from torchmedic.core.records import Knobs
from torchmedic.core.units import digits

_MOST_OF_PEAK, _LEAST_SHARE, _LEAST_SECONDS = 0.15, 0.1, 5e-4
_FIXES: list[Knobs] = [
    {"layout": "channels_last", "prepack": "on", "fuse": "on"},
    {"prepack": "on", "fuse": "on"},
    {"onednn": "off"},
]


def _is_slow(layer: LayerProfile, seen: Observation) -> bool:
    if not (layer.fallback and layer.gflops and seen.peak_gflops):
        return False
    computing = layer.seconds - layer.faults * seen.seconds_per_fault
    if computing < layer.seconds / 2:
        return False
    return layer.gflops * layer.seconds < _MOST_OF_PEAK * seen.peak_gflops * computing


def check(evidence: Evidence) -> Iterator[Symptom]:
    seen = evidence.before
    slow = [layer for layer in seen.layers if _is_slow(layer, seen)]
    share = sum(layer.share for layer in slow)
    if share < _LEAST_SHARE or share * seen.seconds < _LEAST_SECONDS:
        return
    if any(slow_dtype.check(evidence)):
        return
    worst = max(slow, key=lambda layer: layer.seconds)
    more = f"with {len(slow) - 1} more like it, " if slow[1:] else ""
    message = (
        f"{place(worst.module)} runs on {worst.kernel} at {digits(worst.gflops or 0)} of "
        f"{digits(seen.peak_gflops or 0)} GFLOP/s; {more}it takes {share:.0%} of the time"
    )
    details = {"kernels": {layer.module: layer.kernel for layer in slow}}
    yield Symptom(worst.module, message, details, share, fixes=_FIXES)


RULE = Rule("slow-kernel", __doc__, check)
