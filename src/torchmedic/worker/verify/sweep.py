"""Puts many random configurations of one operator through the gate, in one worker."""

import time
from random import Random
from typing import Any

import torch

from torchmedic.catalog.operators import get_operator
from torchmedic.core.errors import Unavailable
from torchmedic.core.protocol.verify import Sweep
from torchmedic.core.records import Knobs, Variant
from torchmedic.rewrite.plan import Origin
from torchmedic.worker.failures import summarise
from torchmedic.worker.handlers import handles
from torchmedic.worker.load import variant
from torchmedic.worker.state import State
from torchmedic.worker.verify import accuracy
from torchmedic.worker.verify.blame import Fault
from torchmedic.worker.verify.difference import allowed_error

# A fault, an exception's text, a knob with nothing to act on, or None for a right result.
Outcome = Fault | str | Unavailable | None


def _judge(
    state: State, operator: str, seed: int, values: int, kind: str, trials: list[dict[str, Any]]
) -> list[Outcome]:
    found = get_operator(operator)
    variant.build(state, found.workload(found.sample(Random(seed)), values))
    probe = {"kind": kind, "size": "small", "float64": True}
    judged = accuracy.trial(state, probe, None, True)
    with torch.inference_mode():
        expected, plain_error = judged.references.expect(Origin(""), judged.call, True)
    allowed = allowed_error(judged.references.dtype, plain_error or 0)
    outcomes: list[Outcome] = []
    for trial in trials:
        knobs: Knobs = trial["knobs"]
        state.note(seed=seed, kind=kind, knobs=knobs, backward=False)
        try:
            variant.rewrite(state, Variant(knobs))
            judged = accuracy.trial(state, probe, trial["tolerance"], True)
            faults = judged.outputs(expected, allowed, layers=False)["faults"]
            if trial["grad"] and not faults:
                faults = judged.gradients()["faults"]
            outcomes.append(faults[0] if faults else None)
        except Unavailable as error:
            outcomes.append(error)
        except Exception as error:
            outcomes.append(summarise(error))
    return outcomes


@handles(Sweep)
def run(
    state: State, operator: str, seeds: list[int], seconds: float, trials: list[dict[str, Any]]
) -> None:
    """Try `range(*seeds)` for about `seconds`. All goes out in notes, which outlive a crash."""
    deadline = time.monotonic() + seconds
    tally: dict[str, Any] = {"done": 0, "failures": [], "raised": [[] for _ in trials]}
    tally["idle"] = [[] for _ in trials]
    for seed in range(*seeds):
        # Nearly flat values bring out the faults of norms, and hide those of indexing.
        kind = "flat" if seed % 4 == 3 else "data"
        state.note(seed=seed, kind=kind, knobs=None)
        outcomes = _judge(state, operator, seed, seed % 2**32, kind, trials)
        for number, (trial, outcome) in enumerate(zip(trials, outcomes, strict=True)):
            if isinstance(outcome, Unavailable):
                tally["idle"][number].append(outcome.message)
            elif isinstance(outcome, str):
                tally["raised"][number].append(outcome)
            # A lone output may cancel to nothing by chance, so other values must fail too.
            elif outcome and isinstance(
                _judge(state, operator, seed, (seed + 1) % 2**32, kind, [trial])[0], dict
            ):
                where = {"seed": seed, "kind": kind, "knobs": trial["knobs"]}
                tally["failures"].append(outcome | where | {"rule": "wrong-result"})
        tally["done"] += 1
        state.note(tally=tally)
        if time.monotonic() > deadline:
            return
