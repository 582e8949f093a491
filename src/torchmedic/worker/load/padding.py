"""Padding in a request: where it is, and how to add some."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import leaves, tensors
from torchmedic.worker.call import Call
from torchmedic.worker.load.requests import parameters
from torchmedic.workloads.shapes import is_companion

_DECLARED_AS = ("pad_token_id", "padding_idx", "pad_idx", "pad_id", "pad_index")
# These masks say which position may attend to which, and nothing about padding.
_NOT_PADDING = ("attn_mask", "src_mask", "tgt_mask", "memory_mask", "causal", "head_mask")


def _named_tensors(model: nn.Module, call: Call) -> Iterator[tuple[str, Tensor]]:
    """Each dense tensor with a batch dimension, under the name that the method has for it."""
    names = iter(parameters(model, call.method))
    arguments = [*((next(names, ""), value) for value in call.args), *call.kwargs.items()]
    for name, argument in arguments:
        for path, value in leaves(argument, name):
            if is_dense(value) and value.dim() > 1 and value.numel():
                yield path.lower(), value


def _masks(model: nn.Module, call: Call) -> list[tuple[str, Tensor]]:
    return [
        (name, tensor)
        for name, tensor in _named_tensors(model, call)
        if ("mask" in name or tensor.dtype == torch.bool)
        and not any(word in name for word in _NOT_PADDING)
        and bool(((tensor == 0) | (tensor == 1)).all())
        and not _is_causal(tensor != 0)
    ]


def _is_causal(mask: Tensor) -> bool:
    size = mask.shape[-1]
    if mask.shape[-2] != size or size < 3:  # A batch of two may well be padded like that.
        return False
    visible = torch.ones(size, size, dtype=torch.bool).tril()
    return bool((mask == visible).all() or (mask != visible).all())


def _token_ids(model: nn.Module, call: Call) -> list[Tensor]:
    return [
        tensor
        for name, tensor in _named_tensors(model, call)
        if tensor.dtype in (torch.int64, torch.int32) and not is_companion(name)
    ]


class _Comparisons(TorchFunctionMode):
    """Notes the first number with which a model compares its token ids."""

    def __init__(self, ids: list[Tensor]) -> None:
        super().__init__()
        self.storages = {tensor.untyped_storage().data_ptr() for tensor in ids}
        self.number: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name in ("eq", "ne", "not_equal") and self.number is None and len(args) == 2:
            ids, other = args
            single = isinstance(other, int) or (isinstance(other, Tensor) and other.numel() == 1)
            if single and ids.untyped_storage().data_ptr() in self.storages:
                self.number = int(other)
        return func(*args, **(kwargs or {}))


def find_padding_id(model: nn.Module, call: Call) -> int | None:
    """The id that the model declares as padding, or else the one that it looks for in `call`."""
    call = call.copy()
    ids = _token_ids(model, call)
    if not ids:
        return None
    for holder in (getattr(model, "config", None), *model.modules()):
        for name in _DECLARED_AS:
            if type(declared := getattr(holder, name, None)) is int:
                return declared
    if _masks(model, call):
        return None
    comparisons = _Comparisons(ids)
    with suppress(Exception), torch.inference_mode(), comparisons:
        call.to(model)
    return comparisons.number


def _has_padded_end(mask: Tensor) -> bool:
    """Padding is one run at an end of each sequence, unlike the hole in an image to inpaint."""
    if not ((mask == 0) | (mask == 1)).all() or _is_causal(mask != 0):
        return False
    changes = [(mask != 0).diff(dim=dim).sum(dim).max() for dim in range(1, mask.dim())]
    return bool(max(changes) == 1)


def padded_inputs(
    model: nn.Module, call: Call, padding_id: int | None
) -> list[tuple[str, Tensor, bool]]:
    """The name of each input that may mark padding, the input, and whether it is a mask or ids."""
    named = list(_named_tensors(model, call))
    masks = [(name, tensor, True) for name, tensor in named if _has_padded_end(tensor)]
    if padding_id is None or _masks(model, call):
        return masks
    ids = {id(each) for each in _token_ids(model, call) if (each[..., -1] == padding_id).any()}
    return masks + [(name, tensor, False) for name, tensor in named if id(tensor) in ids]


def padded_share(model: nn.Module, call: Call, padding_id: int | None) -> float:
    """About how much of its most padded input is padding. It only chooses and counts probes."""
    shares = [0.0]
    for name, marker, is_mask in padded_inputs(model, call, padding_id):
        if not is_mask:
            shares.append(float(marker.eq(padding_id or 0).float().mean()))
        elif "mask" in name or marker.dtype == torch.bool:
            shares.append(float((marker != marker.flatten()[0]).float().mean()))
    return max(shares)


def _real_lengths(samples: int, length: int) -> list[int]:
    """The first of several samples stays whole, as when a batch is padded to its longest."""
    quarters = [3] if samples == 1 else [4, *(3 - sample % 3 for sample in range(samples - 1))]
    return [max(1, length * quarter // 4) for quarter in quarters]


def pad(model: nn.Module, call: Call, padding_id: int | None) -> Call | None:
    """`call` with the ends of its samples made padding; None if it has some, or cannot have any.

    Where no padding id is known it is taken to be 0, as it mostly is.
    """
    padded = call.copy()
    masks = [mask for _, mask in _masks(model, padded)]
    if any(mask.bool().any() != mask.bool().all() for mask in masks):
        return None
    if padded_share(model, padded, padding_id):
        return None
    for mask in masks:
        for sample, length in zip(mask, _real_lengths(len(mask), mask.shape[-1]), strict=True):
            sample[..., length:] = sample[..., length:] == 0
    for ids in _token_ids(model, padded):
        for sample, length in zip(ids, _real_lengths(len(ids), ids.shape[-1]), strict=True):
            sample[..., length - 1] = sample[..., -1].clone()  # A text keeps its end token.
            sample[..., length:] = padding_id or 0
    pairs = zip(tensors(padded), tensors(call), strict=True)
    changed = any(is_dense(new) and not torch.equal(new, old) for new, old in pairs)
    return padded if changed else None
