"""What the two rules on subnormal numbers share."""

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.records.run import Knobs

FLUSH: Knobs = {"denormals": "flush"}
# A stray value in a layer matters only where flushing is measurably faster.
_LEAST_SHARE = 1e-3


def symptoms(evidence: Evidence, what: str, counts: dict[str, tuple[int, int]]) -> Symptoms:
    """`counts` has each module's subnormal values and all its values."""
    counts = {module: pair for module, pair in counts.items() if pair[0]}
    trial = evidence.trial(FLUSH)
    share = trial.lost_share if trial else 0.0
    if not any(share or some >= _LEAST_SHARE * total for some, total in counts.values()):
        return
    worst = max(counts, key=lambda module: counts[module][0])
    some, total = counts[worst]
    message = f"{some:,} of {total:,} {what} of {place(worst)} are subnormal"
    if len(counts) > 1:
        message += f", and some in {len(counts) - 1} more"
    if trial is None:
        message += "; their cost here was not measured"
    elif share:
        message += f"; subnormal numbers take {share:.0%} of the time here"
    else:
        message += (
            f"; no cost was confirmed here (flushed: {trial.timing.speedup:.2f}x in one trial), "
            "but other CPUs pay heavily"
        )
    details = {
        "layers": {name: {"subnormal": n, "values": m} for name, (n, m) in counts.items()},
        "flushed": vars(trial.timing) if trial else None,
    }
    yield Symptom(worst, message, details, share, fixes=[FLUSH])
