"""Compares what a graph gives for a call with what the Python gave."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls.closeness import relative_error
from torchmedic.calls.difference import PLAIN_MULTIPLE, floor
from torchmedic.graph.interpreter import interpret
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.passes.retype import retype
from torchmedic.graph.trace.objects import Flat
from torchmedic.graph.trace.record import Trace

_ROUNDING = floor(torch.float32)
_HALVES = {torch.bfloat16, torch.float16}
# If the Python is further than this from the trace in a wider type, the trace does not explain it.
_MAX_OWN_ERROR = {torch.float64: 1e-2, torch.float32: 0.5}


class Mismatch(Exception):
    pass


def is_half(trace: Trace) -> bool:
    return any(node.is_tensor and node.meta.dtype in _HALVES for node in trace.graph.nodes)


def _significant_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def paired_leaves(got: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    """The tensors that have to be compared. Raises if anything differs but their values."""
    try:
        ours, theirs = Flat(got), Flat(expected)
    except NoGraph as error:
        raise Mismatch(error.reason) from None
    if ours.key != theirs.key:
        raise Mismatch("another structure, type or layout")
    pairs = []
    for one, other in zip(ours.leaves, theirs.leaves, strict=True):
        if one is other:
            continue
        if not isinstance(other, Tensor):
            if not (
                one == other
                or (type(other) is float and math.isclose(one, other, rel_tol=_ROUNDING))
            ):
                raise Mismatch("another number")
        elif one.shape != other.shape or one.is_inference() != other.is_inference():
            raise Mismatch("another shape")
        elif one.numel() and _significant_strides(one) != _significant_strides(other):
            raise Mismatch("other strides")
        else:
            pairs.append((one, other))
    return pairs


def rounding_error(
    trace: Trace, inputs: Sequence[Any], results: list[Any], pairs: list[tuple[Tensor, Tensor]]
) -> float:
    """The worst error. Raises unless it is small, or the Python's own rounding explains it.

    For that, the trace is run in a wider type. A 16-bit model must be at least as near to that as
    the Python is.
    """
    with torch.no_grad():
        errors = [relative_error(*pair) for pair in pairs]
        if max(errors, default=0.0) <= _ROUNDING:
            return max(errors, default=0.0)
        wide, multiple = (torch.float32, 1) if is_half(trace) else (torch.float64, PLAIN_MULTIPLE)
        graph = trace.graph.copy()
        retype(graph, {torch.float32, *_HALVES} - {wide}, wide, keeps_outputs=False)
        try:
            truths = dict(zip(map(id, results), interpret(graph, inputs), strict=True))
        except Exception:  # An operator lacks the type, or a size follows the values.
            truths = {}
        for (ours, theirs), error in zip(pairs, errors, strict=True):
            if error <= _ROUNDING:
                continue
            if id(ours) not in truths or not ours.is_floating_point():
                raise Mismatch(f"an error of {error:.1e}")
            own_error = relative_error(theirs, truths[id(ours)])
            allowed = max(multiple * own_error, torch.finfo(ours.dtype).eps)
            if not (
                own_error <= _MAX_OWN_ERROR[wide]
                and relative_error(ours, truths[id(ours)]) <= allowed
            ):
                raise Mismatch(f"an error of {error:.1e}")
        return max(errors)
