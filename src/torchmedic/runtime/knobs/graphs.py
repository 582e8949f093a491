"""Whether a knob that acts on graphs has anything to act on. That is known before any call."""

import torch
from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import library
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.sparse import worth_csr
from torchmedic.records.run import Variant
from torchmedic.runtime.parametrizations import describe

_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def require_effect(model: nn.Module, variant: Variant, knob: str) -> None:
    knobs = variant.knobs
    if knobs.get("runtime", "eager") != "eager":
        raise Unavailable("a runtime brings its own kernels")
    if isinstance(model, torch.jit.ScriptModule):
        raise Unavailable("TorchScript cannot be traced")
    library.load()
    if knob == "parametrizations":
        if not any(map(describe, model.modules())):
            raise Unavailable("the model has no parametrized layer")
        return
    if knob == "weights":
        if not any(describe(m) or (knobs[knob] == "csr" and worth_csr(m)) for m in model.modules()):
            raise Unavailable("the model has no sparse or pruned weight to convert")
        return
    if knob in ("graph", "dtype"):
        return
    if knobs.get("layout") == "blocked" and knob in ("kernels", "winograd", "quantize", "tile"):
        raise Unavailable("it does not work on blocked tensors")
    if knob == "prepack" or (knob, knobs[knob]) == ("layout", "blocked"):
        if knobs.get("onednn") == "off":
            raise Unavailable("it needs oneDNN, and onednn=off")
        if not operators.supports(torch.float32):
            raise Unavailable(f"torch {torch.__version__} lacks the oneDNN operators here")

    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    types = {weight.dtype for weight in weights if weight.dim() >= 2}
    shapes = [weight.shape for weight in weights if weight.dim() >= 2]
    if not shapes:
        raise Unavailable("the model has no conv or linear layer")
    if types.isdisjoint(_NARROW_FLOATS) and "dtype" not in knobs:
        raise Unavailable("the model's layers are not in float32 or a 16-bit type")
    if knob in ("layout", "tile") and all(len(shape) == 2 for shape in shapes):
        raise Unavailable("the model has no conv layer")
    if knob == "winograd" and all(shape[2:] != (3, 3) for shape in shapes):
        raise Unavailable("it needs 3x3 convs")
