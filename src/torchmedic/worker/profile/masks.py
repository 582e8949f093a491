"""Which positions of a batch are real, going by a mask, the lengths or a padding token."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import is_dense
from torchmedic.worker.call import Call
from torchmedic.worker.load.requests import parameters


def find_real_positions(model: nn.Module, calls: Sequence[Call]) -> tuple[str, list[Tensor]]:
    """The argument that tells, and for each call a batch x length mask that is true if real.

    There are no masks if nothing tells.
    """
    names = [*parameters(model, calls[0].method), *map(str, range(len(calls[0].args)))]
    requests = [dict(zip(names, call.args, strict=False)) | call.kwargs for call in calls]
    if any(request.keys() != requests[0].keys() for request in requests):
        return "", []
    columns = {
        name: [request[name] for request in requests]
        for name in requests[0]
        if all(is_dense(request[name]) and request[name].numel() for request in requests)
    }
    for name, values in columns.items():
        if masks := _from_mask(name, values):
            return name, masks
    for name, values in columns.items():
        if masks := _from_lengths(name, values, columns) or _from_tokens(values, model):
            return name, masks
    return "", []


def _are_padded(masks: list[Tensor]) -> bool:
    """Padding lies on one side. A mask with holes hides something else."""
    on_the_right = all((mask[:, :-1] >= mask[:, 1:]).all() and mask[:, 0].all() for mask in masks)
    on_the_left = all((mask[:, :-1] <= mask[:, 1:]).all() and mask[:, -1].all() for mask in masks)
    return on_the_right or on_the_left


def _from_mask(name: str, values: list[Tensor]) -> list[Tensor] | None:
    if any(value.dim() != 2 for value in values):
        return None
    if values[0].dtype != torch.bool and "mask" not in name and "pad" not in name:
        return None
    # Most masks mark what to keep. torch.nn's mark what to leave out, as additive ones do.
    marks_padding = "pad" in name or any(value.min() < 0 for value in values)
    for value in values:
        unpadded = (value == value[:, :1]).all(1)
        if unpadded.any():  # A row with no padding settles it.
            marks_padding = bool(value[unpadded][0, 0] == 0)
            break
    masks = [(value == 0) == marks_padding for value in values]
    return masks if _are_padded(masks) else None


def _from_lengths(
    name: str, values: list[Tensor], columns: dict[str, list[Tensor]]
) -> list[Tensor] | None:
    if "len" not in name or any(v.dim() != 1 or v.is_floating_point() for v in values):
        return None
    for batches in columns.values():
        pairs = list(zip(batches, values, strict=True))
        if all(batch.shape[:2] == (len(lengths), lengths.max()) for batch, lengths in pairs):
            return [torch.arange(batch.shape[1]) < lengths[:, None] for batch, lengths in pairs]
    return None


def _from_tokens(values: list[Tensor], model: nn.Module) -> list[Tensor] | None:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    token = tables[0].padding_idx if tables else None
    if token is None or any(v.dim() != 2 or v.is_floating_point() for v in values):
        return None
    masks = [value != token for value in values]
    return masks if _are_padded(masks) and not all(mask.all() for mask in masks) else None
