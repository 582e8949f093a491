"""Most of the time goes into calling tiny operators, as in a Python loop over samples.

Each call from Python costs microseconds before it computes anything. No kernel, layout or thread
count helps with that. Fewer and larger calls do.

Evidence: the operators that take less than 30 calls of the cheapest one, and the Python between
them. It fires where they take half of the time, and number a hundred in a loop or a thousand
without one. How the tensors flow shows whether the loop's rounds need each other.

Cost: that time.

Fix: where the rounds are independent, do them in one call on the whole batch. If each round calls a
module, that is timed on the recorded tensors. Where they are not, use a built-in recurrence such as
nn.GRU or cumsum, or try --allow runtime.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import cost, costs_enough, pays, timed_fix, where

_LEAST_SHARE = 0.5
_LEAST_IN_A_LOOP, _LEAST_WITHOUT_A_LOOP = 100, 1000


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    found = seen.tiny
    if not found or not costs_enough(found.seconds, seen, _LEAST_SHARE):
        return
    looped = found.repeats > 1
    if found.operators < (_LEAST_IN_A_LOOP if looped else _LEAST_WITHOUT_A_LOOP):
        return
    message = (
        f"{found.operators:,} tiny operators and their Python take {cost(found.seconds, seen)}"
    )
    at = where(found.module, found.line)
    message += f"; a loop runs the code {at} {found.repeats:,} times" if looped else f", most {at}"
    if found.cure and pays(found.cure):
        # The cure covers the module that the loop calls, and not the rest of each round.
        covered = min(found.seconds, found.cure.seconds * seen.contention)
        fix = timed_fix(found.cure, covered, seen)
    elif found.independent:
        fix = "Fix: the rounds do not need each other, so do them in one call on the whole batch."
    elif looped:
        fix = (
            "Fix: each round needs the last, so use a built-in recurrence such as nn.GRU or "
            "cumsum, move what does not out of the loop, or try --allow runtime."
        )
    else:
        fix = "Fix: send larger batches, or try --allow runtime."
    yield Symptom(found.module, message, asdict(found), found.seconds / seen.seconds, edit=fix)
