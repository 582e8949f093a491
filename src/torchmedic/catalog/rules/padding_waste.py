"""Much of each batch is padding, which the model computes and then throws away.

A batch is padded to its longest sample. Samples that are batched as they arrive differ widely in
length, so most of them are padded a lot.

Evidence: the padded positions in your own requests, going by a mask, a tensor of lengths or an
embedding's padding_idx. The samples are sorted by length into as many batches as before, and at
least four. One sample is checked to keep its outputs, and the old and new batches are timed. It
fires where a fifth of the positions are padding, unless sorting is under 1.1 times as fast.

Cost: the time that sorting spares or, where that was not timed, the share of padding.

Fix: sort the samples by length before you batch them, and pad each batch only to its own longest.
A server can do so only among the requests that are waiting.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import sameness

_LEAST_SHARE = 0.2
_LEAST_GAIN = 1.1


def check(evidence: Evidence) -> Symptoms:
    found = evidence.before.padding
    if not found or found.padded < _LEAST_SHARE * found.positions:
        return
    share, cure = found.padded / found.positions, found.cure
    requests = "your request" if found.requests == 1 else f"your {found.requests} requests"
    message = f"{share:.0%} of the {found.positions:,} positions in {requests} are padding"
    message += f", going by {found.argument}"
    left = found.padded_when_sorted / (found.positions - found.padded + found.padded_when_sorted)
    fix = (
        "Fix: sort the samples by length, and pad each batch only to its longest. "
        f"{found.batches} such batches have {left:.0%} padding"
    )
    if cure is None:
        fix += "; they were not timed."
    elif not cure.equal:
        fix += (
            f". But less padding changes a sample's outputs by {cure.error:.0e}, so mask it first."
        )
    elif cure.speedup < _LEAST_GAIN:
        return
    else:
        gain = f"{'an estimated ' if found.estimated else ''}{cure.speedup:.2f}x"
        fix += f", and are {gain} as fast; a sample's outputs are {sameness(cure)}."
        share = 1 - 1 / cure.speedup
    yield Symptom(None, message, asdict(found), share, edit=fix, gain=share)
