"""Puts the user's model and a second reference side by side, and decides which of them judges."""

from dataclasses import replace

import torch
from torch import Tensor

from torchmedic.calls.difference import (
    PLAIN_MULTIPLE,
    Flat,
    allowed_error,
    floor,
    is_discrete,
    sensitivity_limit,
)
from torchmedic.calls.generators import seed_all
from torchmedic.core.faults import Difference
from torchmedic.records.protocol.verify import Agreement, CheckOptions, SecondReference
from torchmedic.worker.call import Call
from torchmedic.worker.verify.comparison import compare, with_masked_from
from torchmedic.worker.verify.expected import Expected
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.verdict import VariantCheck, origins_of

_ROOT = ""


@torch.inference_mode()
def confirm(
    references: References, call: Call, original: Expected, float64: bool
) -> tuple[Expected, SecondReference]:
    """What variants must give from now on. `original` is what the user's model gave."""
    dtype, limit = references.dtype, sensitivity_limit(references.dtype)

    def distance(outputs: Flat, reference: Flat) -> Difference:
        return compare(outputs, reference, floor(dtype), original.masks, count_masked=False)

    def keep_original(agreement: Agreement) -> tuple[Expected, SecondReference]:
        return replace(original, agreement=agreement), SecondReference(agreement, float64)

    seed_all()
    # float64 would draw other random numbers.
    exact = references.in_float64(_ROOT, call) if float64 and not original.random else None
    float64 = exact is not None
    try:
        second = references.run(_ROOT, call, False)[0] if exact is None else exact
        gap = distance(original.outputs, second)
        # The plain path's error sets the allowed error. Where the model's own is too small to
        # raise it, the plain path need not run.
        rounding = gap if float64 else Difference()
        if float64 and gap.size > floor(dtype) / PLAIN_MULTIPLE:
            rounding = distance(references.run(_ROOT, call, False)[0], second)
    except Exception:  # The model runs, and its copy does not.
        return keep_original("unfaithful")
    if rounding.size > limit >= gap.size:  # The model's own kernels round better than the plain.
        rounding = gap
    allowed = allowed_error(dtype, rounding.error)
    if rounding.size <= limit and gap.error <= allowed and gap.mismatched_share <= limit:
        # Only float64 knows better than the model, and even it does not know how ties fell.
        better = float64 and not gap.reordered
        outputs = _merge(second, original) if better else original.outputs
        expected = replace(original, outputs=outputs, allowed=allowed, agreement="agrees")
        return expected, SecondReference("agrees", float64)
    if not references.copies_faithfully(call):
        return keep_original("unfaithful")
    if rounding.size > limit:
        return keep_original("sensitive")
    masks = {} if gap.problem else original.masks
    expected = replace(original, outputs=second, allowed=allowed, masks=masks, agreement="wrong")
    model, options = references.model, CheckOptions(float64=float64)
    if VariantCheck(model, origins_of(model), references, call, options).outputs(expected).faults:
        return expected, SecondReference("wrong", float64)
    return keep_original("sensitive")


def _merge(exact: Flat, original: Expected) -> Flat:
    """float64's values, but the original's own for integers and at masked positions.

    Neither has a more exact value: a near tie may fall either way, and what a model leaves at a
    masked position can depend on the type.
    """
    merged = with_masked_from(exact, original.outputs, original.masks)
    return [
        theirs if isinstance(theirs[1], Tensor) and is_discrete(theirs[1]) else ours
        for ours, theirs in zip(merged, original.outputs, strict=True)
    ]
