"""A loss of precision was measured on certain weights, and holds only for those."""

import hashlib

import torch
from torch import nn

from torchmedic.catalog.knobs import needing
from torchmedic.catalog.recipe import Recipe
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Variant, format_knobs
from torchmedic.runtime.structure import dtype_name, float_dtype

# Other buffers may be caches, which differ from call to call or from CPU to CPU.
_LEARNT_BUFFERS = ("running_mean", "running_var")


def weights_fingerprint(model: nn.Module) -> str:
    """Covers the values of the parameters and of the norms' statistics, in any memory layout."""
    statistics = [b for name, b in model.named_buffers() if name.endswith(_LEARNT_BUFFERS)]
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *statistics):
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            values = tensor.detach().to_dense().cpu().contiguous().flatten()
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def for_these_weights(model: nn.Module, recipe: Recipe) -> tuple[Variant, str | None]:
    """The recipe's variant. On other weights it has no lossy knob, and the text says so."""
    own_type = dtype_name(float_dtype(model) or torch.float32)
    lossy = needing(recipe.variant.knobs, ModelInfo(dtype=own_type), ["lossy"])
    earned_on = recipe.verified.get("weights")
    if not lossy or earned_on is None or earned_on == weights_fingerprint(model):
        return recipe.variant, None
    return recipe.variant.without(*lossy), (
        f"the loss of {format_knobs(lossy)} was measured on other weights, so the model stays in "
        "float (run torchmedic doctor on these weights)"
    )
