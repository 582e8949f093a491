"""Puts many random configurations of one operator through the accuracy check, in one worker."""

import time
from random import Random
from typing import Any

import torch

from torchmedic.calls.difference import allowed_error, difference
from torchmedic.catalog.operators import get_operator
from torchmedic.core.errors import Unavailable
from torchmedic.core.faults import Fault
from torchmedic.records.protocol.verify import CheckOptions, ProbeInput, Sweep, SweptVariant
from torchmedic.records.run import Variant
from torchmedic.worker.call import Call
from torchmedic.worker.failures import summarise
from torchmedic.worker.handlers import handles
from torchmedic.worker.load import variant
from torchmedic.worker.state import State
from torchmedic.worker.verify import accuracy
from torchmedic.worker.verify.expected import Expected
from torchmedic.worker.verify.reference import References

# A fault, an exception's text, a knob with nothing to act on, or None for a right result.
Outcome = Fault | str | Unavailable | None


def _judge(
    state: State, operator: str, seed: int, values: int, kind: str, variants: list[SweptVariant]
) -> list[Outcome]:
    found = get_operator(operator)
    variant.build(state, found.workload(found.sample(Random(seed)), values))
    probe = ProbeInput(kind)
    expected = _reference(accuracy.references_of(state), state.requests.probe(kind, "small"))
    outcomes: list[Outcome] = []
    for swept in variants:
        state.note(seed=seed, kind=kind, knobs=swept.knobs, backward=False)
        options = CheckOptions(layers=False, tolerance=swept.tolerance, thorough=True)
        try:
            variant.rewrite(state, Variant(swept.knobs))
            check = accuracy.variant_check(state, probe, options)
            faults = check.outputs(expected).faults
            if swept.grad and not faults:
                faults = check.gradients().faults
            outcomes.append(faults[0] if faults else None)
        except Unavailable as error:
            outcomes.append(error)
        except Exception as error:
            outcomes.append(summarise(error))
    return outcomes


@torch.inference_mode()
def _reference(references: References, call: Call) -> Expected:
    """A sweep asks about torch's kernels, so float64 judges and the operator as it is does not."""
    plain, random = references.run("", call, False)
    exact = (None if random else references.in_float64("", call)) or plain
    allowed = allowed_error(references.dtype, difference(plain, exact).error)
    return Expected(exact, allowed, {}, agreement="agrees")


@handles(Sweep)
def run(
    state: State, operator: str, seeds: list[int], seconds: float, variants: list[SweptVariant]
) -> None:
    """Try `range(*seeds)` for about `seconds`. All goes out in notes, which outlive a crash."""
    deadline = time.monotonic() + seconds
    tally: dict[str, Any] = {"done": 0, "failures": [], "raised": [[] for _ in variants]}
    tally["idle"] = [[] for _ in variants]
    for seed in range(*seeds):
        # Nearly flat values bring out the faults of norms, and hide those of indexing.
        kind = "flat" if seed % 4 == 3 else "data"
        state.note(seed=seed, kind=kind, knobs=None)
        outcomes = _judge(state, operator, seed, seed % 2**32, kind, variants)
        for number, (swept, outcome) in enumerate(zip(variants, outcomes, strict=True)):
            if isinstance(outcome, Unavailable):
                tally["idle"][number].append(outcome.message)
            elif isinstance(outcome, str):
                tally["raised"][number].append(outcome)
            # A lone output may cancel to nothing by chance, so other values must fail too.
            elif outcome and isinstance(
                _judge(state, operator, seed, (seed + 1) % 2**32, kind, [swept])[0], Fault
            ):
                where = {"seed": seed, "kind": kind, "knobs": swept.knobs}
                tally["failures"].append(outcome.evidence() | where | {"rule": "wrong-result"})
        tally["done"] += 1
        state.note(tally=tally)
        if time.monotonic() > deadline:
            return
