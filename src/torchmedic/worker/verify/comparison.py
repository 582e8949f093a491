"""Compares outputs by what they mean: padding is told from real positions, and ties from errors."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from torchmedic.calls.difference import Flat, difference
from torchmedic.core.faults import Difference
from torchmedic.worker.verify.ties import in_expected_order

# For each output that has a value at every position of a padded input, where the padding is.
# A mask has as many dimensions as its output, to whose shape it broadcasts.
Masks = Mapping[str, Tensor]


def real_positions(output: Flat, masks: Masks) -> Flat:
    """`output` with zeros at the masked positions."""
    return [
        (path, value.masked_fill(masks[path], 0) if path in masks else value)
        for path, value in output
    ]


def with_masked_from(output: Flat, source: Flat, masks: Masks) -> Flat:
    """`output` with the values of `source` at the masked positions."""
    sources = dict(source)
    return [
        (path, torch.where(masks[path], sources[path], value) if path in masks else value)
        for path, value in output
    ]


def compare(
    got: Flat, expected: Flat, allowed: float, masks: Masks | None = None, count_masked: bool = True
) -> Difference:
    """Without `count_masked`, any finite value will do at a masked position.

    NaN never does, since it would survive the multiplication by the mask that follows.
    """
    everywhere = difference(got, expected, allowed)
    if everywhere.problem:
        return everywhere
    if everywhere.exceeds(allowed) and (reordered := in_expected_order(got, expected, allowed)):
        after_reordering = difference(reordered, expected, allowed)
        if not after_reordering.exceeds(allowed):
            return replace(after_reordering, reordered=True)
    if not masks:
        return everywhere
    real = difference(real_positions(got, masks), real_positions(expected, masks), allowed)
    if real.exceeds(allowed) or not everywhere.exceeds(allowed):
        return real
    if count_masked or not math.isfinite(everywhere.error):
        return replace(everywhere, masked=True)
    return replace(real, masked_error=everywhere.error)
