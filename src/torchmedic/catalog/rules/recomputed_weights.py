"""Each call computes the weights anew, from other weights.

Weight norm, spectral norm, pruning masks and other parametrizations are made for training. In
inference they give the same weight every time.

Evidence: operators that read nothing of the request, and whose result a conv, a product or a
recurrent layer then takes. This also finds code that scales or standardises a weight by hand. It
fires where they take 3% of the time.

Cost: the time of those operators.

Fix: graph=on folds them. Where the model's own code does the work, compute the weight once after
loading, and keep it in a buffer.
"""

from dataclasses import asdict

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import cost, where

INFERENCE_ONLY = True
# Lower than for other rules, since the cure is free and opens the layers to faster kernels.
_LEAST_SHARE = 0.03


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    for found in seen.recomputed:
        share = found.seconds / seen.seconds
        if share < _LEAST_SHARE:
            continue
        message = (
            f"{found.method or 'the code'} {where(found.module, found.line, found.modules)} "
            f"computes the same weights on every call, which takes {cost(found.seconds, seen)}"
        )
        if found.method:
            yield Symptom(found.module, message, asdict(found), share, fixes=[DEFAULTS])
        else:
            fix = "Fix: compute them once after loading, and keep them in a buffer."
            yield Symptom(found.module, message, asdict(found), share, edit=fix)
