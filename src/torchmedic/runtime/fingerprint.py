"""A loss of precision was measured on certain weights, and holds only for those."""

import hashlib

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import is_ordinary
from torchmedic.catalog.knobs import needing
from torchmedic.catalog.recipe import Recipe
from torchmedic.graph.weights import Source
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Variant, format_knobs
from torchmedic.runtime.structure import dtype_name, float_dtype

# Other buffers may be caches, which differ from call to call or from CPU to CPU.
_LEARNT_BUFFERS = ("running_mean", "running_var")


def _learnt(model: nn.Module) -> list[Tensor]:
    statistics = [b for name, b in model.named_buffers() if name.endswith(_LEARNT_BUFFERS)]
    tensors = *model.parameters(), *statistics
    return [each for each in tensors if not (nn.parameter.is_lazy(each) or each.is_meta)]


def weights_fingerprint(model: nn.Module) -> str:
    """Covers the values of the parameters and of the norms' statistics, in any memory layout."""
    digest = hashlib.sha256()
    for tensor in _learnt(model):
        # A copy, since memory that NumPy has once seen can never be watched for writes.
        values = tensor.detach().to_dense().cpu().flatten().clone()
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def quick_digests(model: nn.Module) -> list[int]:
    """While these stay the same, so does the fingerprint."""
    return [Source.of(each).refresh() for each in _learnt(model) if is_ordinary(each)]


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
