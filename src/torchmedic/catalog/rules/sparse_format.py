"""A weight is stored in a format that is slow for its density.

Sparse products beat dense ones only below a break-even density, which depends on the shape and the
CPU. COO is slower than CSR, and takes 20 bytes for each float32 entry where dense takes 4. The
reverse also happens: a heavily pruned Linear stays dense, and multiplies its zeros.

Evidence: the weight's density, and its product timed in each format with as many columns as the
model gives it. The break-even density is where CSR meets dense, interpolated between timed
densities. It fires where another format is 1.5 times as fast and would spare 5% of the time.

Cost: a benchmark against the better format or, short of one, the products' own times.

Fix: weights=dense or weights=csr.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.records.observation import SparseWeight
from torchmedic.records.run import Knobs

INFERENCE_ONLY = True
_LEAST_GAIN, _LEAST_SHARE = 1.5, 0.05


def _best(weight: SparseWeight) -> str:
    return min(("dense", "csr"), key=lambda name: weight.seconds[name])


def _gain(weight: SparseWeight) -> float:
    return weight.seconds["asis"] / weight.seconds[_best(weight)]


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    poor = [w for w in seen.sparse if _best(w) != w.format and _gain(w) >= _LEAST_GAIN]
    shares = {layer.module: layer.share for layer in seen.layers}
    lost = {w.module: shares.get(w.module, 0) * (1 - 1 / _gain(w)) for w in poor}
    if sum(lost.values()) < _LEAST_SHARE:
        return
    worst = max(poor, key=lambda weight: lost[weight.module])
    best, sizes = _best(worst), worst.bytes
    fixes: list[Knobs] = [{"weights": name} for name in dict.fromkeys([best, *map(_best, poor)])]
    trial, even = evidence.trial(fixes[0]), worst.break_even
    what, gain = ("the model", trial.timing.speedup) if trial else ("its product", _gain(worst))
    message = (
        f"{worst.name} of {place(worst.module)} is {worst.format} at "
        f"{100 * worst.density:.3g}% density and {sizes['asis'] / sizes[best]:.1f}x the size of "
        f"{best}, which makes {what} {gain:.1f}x as fast; "
    )
    message += f"csr breaks even at {100 * even:.2g}% density" if even else "csr never beat dense"
    if trial and trial.timing.speedup < 1:
        return
    share = trial.lost_share if trial else sum(lost.values())
    yield Symptom(worst.module, message, asdict(worst) | {"weights": len(poor)}, share, fixes=fixes)
