"""An operator runs far below what this CPU can do.

torch has fast kernels for common cases and plain loops for the rest, such as argmax over channels
or an LSTM that gets a PackedSequence. oneDNN falls back to its `ref` kernels for shapes that it has
no tuned code for. torch passes oneDNN over for some convs, and unfolds their input into a matrix
(its `slow` kernels).

Evidence: each operator's time against the least that its arithmetic and its bytes need, at the
measured peak GFLOP/s and speed of copying. Page faults and other processes are not counted against
it. It fires
- where an operator with a tenth of the time takes 3 times that least, and another way to write it
  is 1.5 times as fast on the recorded tensors, with the same result;
- where an operator with a quarter of the time takes 25 times that least;
- where rows are gathered, scaled and added up by index, as in a graph net, in a tenth of the time,
  and a sparse product is 1.3 times as fast even with the making of its matrix;
- where reference or fallback conv kernels take a tenth of the time, at under 15% of the peak.
Where the float type is the cause, slow-dtype is reported in its place. The second test is left out
where there are subnormal numbers, which slow any kernel.

Cost: the time in that operator, or in those layers.

Fix: the change that the finding gives. For a conv or a pool, graph=on, which has other kernels;
onednn=off for a `ref` one.
"""

from dataclasses import asdict

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.rules import (
    Evidence,
    Symptom,
    Symptoms,
    denormal_activations,
    denormal_weights,
    place,
    slow_dtype,
)
from torchmedic.catalog.rules._wording import cost, costs_enough, pays, timed_fix, where
from torchmedic.core.units import digits
from torchmedic.records.observation import LayerProfile, Observation, OperatorProfile
from torchmedic.records.run import Knobs

_MOST_OF_PEAK, _LEAST_SHARE = 0.15, 0.1
# How many times its least possible time an operator must take, with a faster way and without one.
_SLOW_WITH_CURE, _SLOW_WITHOUT_CURE = 3, 25
_LEAST_GAIN, _LEAST_SHARE_WITHOUT_CURE = 1.5, 0.25
# A shorter or a smaller call is mostly set-up, which says nothing of its kernel.
_LEAST_CALL_SECONDS, _LEAST_CALL_BYTES = 3e-4, 16 * 1024
# The layout decides which kernel these take.
_SPATIAL_WORDS = ("conv", "pool", "upsample")
_FIXES: list[Knobs] = [DEFAULTS, {"onednn": "off"}]
_SPARSE_PRODUCT = [
    "links = torch.sparse_coo_tensor(torch.stack([targets, sources]), weights, size)",
    "summed = links.to_sparse_csr() @ features",
]


def _is_slow(layer: LayerProfile, seen: Observation) -> bool:
    if not (layer.fallback and layer.gflops and seen.peak_gflops):
        return False
    computing = seen.computing_seconds(layer)
    if computing < layer.seconds / seen.contention / 2:
        return False
    return layer.gflops * layer.seconds < _MOST_OF_PEAK * seen.peak_gflops * computing


def _fallbacks(seen: Observation) -> Symptoms:
    slow = [layer for layer in seen.layers if _is_slow(layer, seen)]
    share = sum(layer.share for layer in slow)
    if not costs_enough(share * seen.seconds, seen, _LEAST_SHARE):
        return
    worst = max(slow, key=lambda layer: layer.seconds)
    more = f"with {len(slow) - 1} more like it, " if slow[1:] else ""
    message = (
        f"{place(worst.module)} runs on {worst.kernel} at {digits(worst.gflops or 0)} of "
        f"{digits(seen.peak_gflops or 0)} GFLOP/s; {more}it takes {share:.0%} of the time"
    )
    details = {"kernels": {layer.module: layer.kernel for layer in slow}}
    yield Symptom(worst.module, message, details, share, fixes=_FIXES)


def _rate(row: OperatorProfile, seen: Observation) -> str:
    """Whichever of its two rates is nearer to the machine's."""
    assert seen.peak_gflops and seen.bandwidth
    billions = 1e9 * seen.computing_seconds(row)
    if row.flops / seen.peak_gflops / 1e9 > row.bytes / seen.bandwidth:
        return f"{digits(row.flops / billions)} of {digits(seen.peak_gflops)} GFLOP/s"
    return f"{digits(row.bytes / billions)} of {digits(seen.bandwidth / 1e9)} GB/s"


def _operators(seen: Observation) -> Symptoms:
    for row in seen.operators:
        if row.kind not in ("product", "other"):
            continue
        if (
            row.seconds / row.calls < _LEAST_CALL_SECONDS
            or row.bytes / row.calls < _LEAST_CALL_BYTES
        ):
            continue
        cure = row.cure if row.cure and row.cure.equal and row.cure.speedup >= _LEAST_GAIN else None
        least = _LEAST_SHARE if cure else _LEAST_SHARE_WITHOUT_CURE
        if not costs_enough(row.seconds, seen, least):
            continue
        if seen.slowness(row) < (_SLOW_WITH_CURE if cure else _SLOW_WITHOUT_CURE):
            continue
        packed = " on a PackedSequence" if row.kernel.endswith("PackedSequence") else ""
        message = (
            f"{row.operator}{packed} {where(row.module, row.line)} reaches {_rate(row, seen)}, "
            f"and takes {cost(row.seconds, seen)}"
        )
        share = row.seconds / seen.seconds
        if cure:
            fix = timed_fix(cure, row.seconds, seen)
            yield Symptom(row.module, message, asdict(row), share, edit=fix)
        elif any(word in row.operator for word in _SPATIAL_WORDS):
            yield Symptom(row.module, message, asdict(row), share, fixes=_FIXES)
        else:
            fix = "No faster way to write it is known. Give it less data, or try --allow runtime."
            yield Symptom(row.module, message, asdict(row), share, edit=fix)


def _messages(seen: Observation) -> Symptoms:
    row = seen.messages
    if row and row.cure and pays(row.cure) and costs_enough(row.seconds, seen, _LEAST_SHARE):
        message = (
            f"a gather {where(row.module, row.line)} and the scatter after it are a sparse "
            f"product, and take {cost(row.seconds, seen)}"
        )
        fix = f"{timed_fix(row.cure, row.seconds, seen)} Layers that share the matrix gain more."
        details = asdict(row) | {"code": _SPARSE_PRODUCT}
        yield Symptom(row.module, message, details, row.seconds / seen.seconds, edit=fix)


def check(evidence: Evidence) -> Symptoms:
    if any(slow_dtype.check(evidence)):
        return
    if messages := list(_messages(evidence.before)):
        yield from messages
        return
    reported: set[str] = set()
    for symptom in _fallbacks(evidence.before):
        reported |= symptom.evidence["kernels"].keys()
        yield symptom
    subnormal = any(denormal_weights.check(evidence)) or any(denormal_activations.check(evidence))
    for symptom in _operators(evidence.before):
        if subnormal and not symptom.evidence["cure"]:
            continue
        # A sparse product has a rule of its own, which knows the better format.
        sparse = any(weight.module == symptom.module for weight in evidence.before.sparse)
        if symptom.module not in reported and not sparse:
            yield symptom
