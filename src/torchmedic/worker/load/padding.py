"""Padding in a request: where it is, and how to add some."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import leaves, tensors
from torchmedic.worker.load.requests import Call, parameters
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
            if isinstance(value, Tensor) and _is_dense(value) and value.dim() > 1 and value.numel():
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


def _padding_of_mask(name: str, mask: Tensor) -> Tensor | None:
    """Some masks mark what to keep, and some what to leave out. None if that cannot be told."""
    marked = mask != 0
    if "padding" in name:
        return marked
    if name.endswith(("attention_mask", "pixel_mask")):
        return ~marked
    # Padding is one run at an end of each sequence, unlike the hole in an image to inpaint.
    if marked.dim() != 2 or (marked.diff().sum(1) > 1).any():
        return None
    # The longest sample of a batch has no padding.
    all_marked, none_marked = bool(marked.all(1).any()), bool((~marked).all(1).any())
    if all_marked == none_marked:
        return None
    return ~marked if all_marked else marked


def _paddings(model: nn.Module, call: Call, padding_id: int | None) -> list[Tensor]:
    """For each input that can hold padding, a tensor that is True there."""
    if masks := _masks(model, call):
        found = [_padding_of_mask(name, mask) for name, mask in masks]
        return [padding for padding in found if padding is not None]
    if padding_id is None:
        return []
    # Only a run at the end is padding, since the id may also be that of the end token.
    return [
        (ids == padding_id).flip(-1).cummin(-1).values.flip(-1) for ids in _token_ids(model, call)
    ]


def padded_share(model: nn.Module, call: Call, padding_id: int | None) -> float:
    """How much of its most padded input is padding."""
    paddings = _paddings(model, call, padding_id)
    return max((float(padding.float().mean()) for padding in paddings), default=0.0)


def padded_positions(model: nn.Module, call: Call, padding_id: int | None) -> list[Tensor]:
    """For each padded input, a tensor that is True at its padding.

    An input is left out if another has its shape, as a decoder's input may: an output of that
    shape could follow either.
    """
    paddings, ids = _paddings(model, call, padding_id), _token_ids(model, call)
    return [
        padding
        for padding in paddings
        if padding.any()
        and sum(tensor.shape == padding.shape for tensor in ids) < 2
        and sum(other.shape == padding.shape for other in paddings) < 2
    ]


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
    changed = any(_is_dense(new) and not torch.equal(new, old) for new, old in pairs)
    return padded if changed else None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
