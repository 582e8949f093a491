"""How weights and inputs are rounded. For inputs, csrc/quantize.c does the same to the bit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# -128 is left out, so that two products always fit in 16 bits.
MAX_WEIGHT = 127
# Four products with inputs of up to 255 fit in 16 bits if their weights of one sign add up to at
# most 128. Rounding moves each of the four by at most 1.
_MAX_SUM_OF_FOUR = 128 - 4
# As in microkernel.h.
INT4_GROUP, INT4_ZERO = 32, 8
# As in quantize.c.
_MIN_RANGE = 1e-30
# No input channel is scaled down by more than this, so none is rounded away or underflows.
_MIN_BALANCE = 2.0**-6
# A channel that is pruned from one layer must not make the steps of that layer's siblings coarse.
_MIN_SHARE_OF_MEAN = 2.0**-5


class RoundedWeight(NamedTuple):
    """The weight is `values * scales[output channel] * balance[input channel]`.

    `values` are [output channel, ..., input channel], in int8 or bfloat16. In int4, a linear
    layer's `scales` are [output channel, group of input channels].
    """

    values: Tensor
    scales: Tensor
    balance: Tensor

    def scaled(self, dtype: torch.dtype) -> Tensor:
        """The weight for an input that has been multiplied by `balance`."""
        if self.scales.dim() == 2:
            scales = self.scales.repeat_interleave(INT4_GROUP, dim=1)[:, : self.values.shape[1]]
        else:
            scales = self.scales.view(-1, *[1] * (self.values.dim() - 1))
        return self.values.to(dtype).mul_(scales)


def filled(values: Tensor, multiple: int) -> Tensor:
    """With zeros at the end of its last dimension, up to a multiple of `multiple`."""
    spare = -values.shape[-1] % multiple
    return F.pad(values, (0, spare)) if spare else values


def round_to_int8(balanced: Tensor, sums_in_16_bits: bool) -> tuple[Tensor, Tensor]:
    """The values and scales: the finest steps that fit each output channel. Uses up `balanced`."""
    if sums_in_16_bits:
        scales = _largest_sum_of_four(balanced) / _MAX_SUM_OF_FOUR
    else:
        rows = balanced.flatten(1)
        scales = torch.maximum(rows.amax(1), -rows.amin(1)) / MAX_WEIGHT
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    steps = balanced.div_(scales.view(-1, *[1] * (balanced.dim() - 1)))
    if steps.dim() == 2:
        integers = steps.round_()
    elif steps.shape[1:3] == (1, 1):
        integers = _round_keeping_sums(steps)
    else:
        taps_last = steps.flatten(1, 2).transpose(1, 2)
        integers = _round_keeping_sums(taps_last).transpose(1, 2).reshape(steps.shape)
    return integers.to(torch.int8), scales


def _largest_sum_of_four(weight: Tensor) -> Tensor:
    """Of each output channel, among weights of one sign that vpmaddubsw.c adds in 16 bits."""

    def sums(values: Tensor) -> Tensor:
        pairs = values[:, 0::2] + values[:, 1::2]
        return torch.maximum(pairs[:, 0::4] + pairs[:, 2::4], pairs[:, 1::4] + pairs[:, 3::4])

    rows = filled(weight, 8).flatten(1)
    return torch.maximum(sums(rows.relu()).amax(1), sums(rows.neg().relu_()).amax(1))


def round_to_int4(balanced: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of a group that is furthest from zero becomes -8, since there is no 8."""
    groups = filled(balanced, 2 * INT4_GROUP).unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2), groups.amax(2)
    scales = (torch.where(high > -low, high, low) / -INT4_ZERO).bfloat16().float()
    scales.masked_fill_(scales.abs() < torch.finfo(torch.float32).tiny, 1)
    integers = groups.div_(scales[..., None]).round_().clamp_(max=INT4_ZERO - 1)
    return integers.to(torch.int8).flatten(1), scales


def _round_keeping_sums(values: Tensor) -> Tensor:
    """Integers whose sums along the last dimension are off by at most 1/2.

    After a ReLU all of a conv's inputs are positive, and neighbouring pixels are alike, so rounding
    errors of one sign would add up. The few values nearest to a tie are rounded the other way.
    """
    integers = values.round()
    errors = values - integers
    missing = errors.sum(-1, keepdim=True).round()
    direction, count = missing.sign(), missing.abs()
    nearest_to_a_tie = (errors * direction).topk(int(count.max())).indices
    ranks = torch.arange(nearest_to_a_tie.shape[-1])
    return integers.scatter_add_(-1, nearest_to_a_tie, direction * (ranks < count))


def find_balance(weights: Sequence[Sequence[Tensor]]) -> Tensor:
    """Factors that move some of each input channel's size from its weights to its values.

    Training gives small weights to a channel whose values are large. Evening that out shrinks the
    outliers of the input, and gives those weights finer steps. It needs no calibration data.
    `weights` are those of the layers that share the input, each in parts. A channel is
    taken to be as large as any of them shows.
    """
    shares = []
    for parts in weights:
        squares = torch.stack([part.float().square().sum(0) for part in parts]).sum(0)
        squares = squares.reshape(len(squares), -1).sum(1)
        shares.append((squares / squares.sum()).nan_to_num(0.0))
    stacked = torch.stack(shares)
    sizes = torch.maximum(stacked.amin(0), stacked.mean(0) * _MIN_SHARE_OF_MEAN).sqrt()
    balance: Tensor = (sizes / sizes.max()).sqrt()
    return balance.nan_to_num(1.0).clamp(min=_MIN_BALANCE)


def round_input(x: Tensor, steps: int, dims: tuple[int, ...]) -> Tensor:
    """`x` on a grid of so many steps, in float64. The values along `dims` share one grid."""
    low, high = x.amin(dims, keepdim=True).clamp(max=0), x.amax(dims, keepdim=True).clamp(min=0)
    span = (high.double() - low.double()).clamp(min=_MIN_RANGE)
    scale = (span / steps).float().masked_fill(~span.isfinite(), torch.nan)
    inverse = (span.new_tensor(steps) / span).float()
    zero = (-low * inverse).round()
    integers = ((x * inverse).round() + zero).clamp(max=steps)
    return (integers - zero).double() * scale


def round_input_in_groups(x: Tensor) -> Tensor:
    """`x` in float64, as int4 weights take it: the largest of each group is 127 steps from zero."""
    groups = filled(x, INT4_GROUP).unflatten(-1, (-1, INT4_GROUP))
    size = groups.abs().amax(-1, keepdim=True).clamp(min=_MIN_RANGE)
    integers = (groups * (size.new_tensor(MAX_WEIGHT) / size)).round()
    rounded: Tensor = integers.double() * (size / MAX_WEIGHT)
    return rounded.flatten(-2)[..., : x.shape[-1]]
