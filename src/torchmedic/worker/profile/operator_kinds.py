"""What kind of work an operator does, and which kernel does it."""

import torch
from torch import Tensor

from torchmedic.records.observation import OperatorKind
from torchmedic.worker.profile import flops
from torchmedic.worker.profile.onednn_log import Event
from torchmedic.worker.profile.tracing import OperatorCall

# Where these give new memory, they compute nothing. Lookups such as `embedding` are absent, since
# they are a model's real work.
_COPIES = frozenset(
    """
    cat concat concatenate stack hstack vstack dstack contiguous clone copy_ to _to_copy type_as
    reshape reshape_as flatten ravel repeat repeat_interleave tile pad constant_pad_nd roll flip
    im2col pixel_shuffle pixel_unshuffle channel_shuffle pad_sequence
    """.split()  # noqa: SIM905
)
# These do more than a fixed amount of work for each value that they read or write.
_HEAVY_WORDS = (
    *("linalg", "solve", "inverse", "svd", "cholesky", "matrix", "fft", "stft", "dist"),
    *("mm", "einsum", "tensordot", "inner", "bilinear", "attention", "layer_fwd", "conv"),
)

_CONV_ARGUMENTS = "input weight bias stride padding dilation transposed output_padding groups"


def kind_of(call: OperatorCall, arithmetic: float) -> OperatorKind:
    """For an operator that gave more than a view."""
    if arithmetic:
        return "product"
    if call.name in _COPIES:
        return "copy"
    if call.name.startswith(("upsample", "cumm")):
        return "other"
    if call.function.namespace != "aten" or any(word in call.name for word in _HEAVY_WORDS):
        return "unknown"
    return "other"


def kernel_of(call: OperatorCall, executed: list[Event]) -> str:
    """`executed` is what oneDNN ran during the call."""
    if computed := [event for event in executed if event.primitive != "reorder"] or executed:
        event = max(computed, key=lambda event: event.seconds)
        return f"oneDNN {'reorder' if event.primitive == 'reorder' else event.kernel}"
    if flops.is_conv(call.name):
        return f"torch {_conv_backend(call)}"
    kernel = f"torch {call.name.strip('_')}"
    if flops.is_packed_sequence(call.name, call.args):
        return f"{kernel} PackedSequence"
    sparse = [tensor for tensor in call.inputs if flops.stored_values(tensor) is not tensor]
    return f"{kernel} {format_of(sparse[0])}" if sparse else kernel


def is_fallback(kernel: str) -> bool:
    return kernel.startswith(("oneDNN ref", "oneDNN gemm:ref", "torch slow"))


def format_of(tensor: Tensor) -> str:
    name = str(tensor.layout).removeprefix("torch.").removeprefix("sparse_")
    return "dense" if name == "strided" else name


def _conv_backend(call: OperatorCall) -> str:
    """torch's own name, such as `slow2d`, for the kernel that a conv takes."""
    given = {"transposed": "transpose" in call.name, "output_padding": [0]} | call.arguments
    if isinstance(given.get("padding"), str):
        given["padding"] = [0]
    try:
        settings = (given[name] for name in _CONV_ARGUMENTS.split())
        return str(torch._C._select_conv_backend(*settings).name).lower()
    except (KeyError, TypeError, RuntimeError):
        return call.name
