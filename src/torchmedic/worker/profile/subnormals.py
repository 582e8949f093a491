"""Counts subnormal values by their bits, since comparing floats would fail while flushing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchmedic.worker.profile.flops import stored_values

# The integer type of the same width, and the exponent's bits. float16 is absent, since CPUs widen
# it before they compute, and its subnormals are then normal.
_BITS = {
    torch.float64: (torch.int64, 0x7FF << 52),
    torch.float32: (torch.int32, 0xFF << 23),
    torch.bfloat16: (torch.int16, 0xFF << 7),
}
# Small enough to stay in the cache between the two counts.
_CHUNK = 2**18


def count_subnormals(values: Iterable[Tensor], sample: bool = False) -> tuple[int, int]:
    """The subnormal values and all that were examined: with `sample`, part of a large tensor."""
    some = total = 0
    for tensor in values:
        if tensor.dtype not in _BITS or tensor.is_nested or tensor.is_mkldnn or tensor.is_meta:
            continue
        integer, exponent = _BITS[tensor.dtype]
        stored = stored_values(tensor.detach())
        # In the order of memory, a channels-last tensor is flattened with no copy.
        order = sorted(range(stored.dim()), key=stored.stride().__getitem__, reverse=True)
        bits = stored.permute(order).reshape(-1).view(integer)
        if sample:
            bits = bits[:: (len(bits) // _CHUNK) | 1]
        total += len(bits)
        for chunk in bits.split(_CHUNK):
            nonzero = torch.count_nonzero(chunk & torch.iinfo(integer).max)
            some += int(nonzero - torch.count_nonzero(chunk & exponent))
    return some, total
