"""Activations are mapped afresh on each request, and the kernel's page faults take the time.

glibc hands large blocks back to the system as soon as they are freed. The next request then
faults in, and has zeroed, every 4 KiB of them again.

Evidence: the minor faults of each module after warm-up. It fires where they take a fifth of the
time, and number at least a thousand a request.

Cost: their count times the price of one, which is measured on a fresh mapping.

Fix: hugepages=on, which needs 512 times fewer faults; or an `allocator` that keeps freed memory,
at the price of holding it.
"""

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.records.run import Knobs

_LEAST_SHARE, _LEAST_FAULTS = 0.2, 1000
_FIXES: list[Knobs] = [
    {"hugepages": "on"},
    {"allocator": "glibc-tuned"},
    {"allocator": "tcmalloc"},
]


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    faults = sum(layer.faults for layer in seen.layers)
    # No layer can lose more time than it takes.
    seconds = sum(min(row.seconds, row.faults * seen.seconds_per_fault) for row in seen.layers)
    if faults < _LEAST_FAULTS or seconds < _LEAST_SHARE * seen.seconds:
        return
    worst, share = max(seen.layers, key=lambda layer: layer.faults), seconds / seen.seconds
    message = (
        f"{faults:,.0f} page faults a request take about {share:.0%} of the time, "
        f"most in {place(worst.module)}"
    )
    details = {"faults": faults, "seconds_per_fault": seen.seconds_per_fault}
    yield Symptom(worst.module, message, details, share, fixes=_FIXES)
