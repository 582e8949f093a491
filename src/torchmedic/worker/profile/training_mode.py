"""What it would cost to serve a model in the mode that it came in."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from torchmedic.records.observation import TrainingMode
from torchmedic.worker.call import Call
from torchmedic.worker.profile.memory_tracker import size_of
from torchmedic.worker.profile.rates import fastest

_STOCHASTIC = ("Dropout", "DropPath", "StochasticDepth", "RReLU")
# One call for what autograd saves, and two pairs of timed ones.
_CALLS = 5


def check_mode(
    model: nn.Module, came_training: Collection[str], call: Call, seconds: float, latency: float
) -> TrainingMode | None:
    """Gradients are priced only where their calls fit in `seconds`."""
    # An exported program's flag stays set whatever its mode.
    modules = {n: m for n, m in model.named_modules() if n in came_training and not m.training}
    changed = [name for name, module in modules.items() if _depends_on_mode(module)]
    if not changed and "" not in modules:
        return None
    if _CALLS * latency > seconds:
        return TrainingMode(changed)

    def timed(grad: bool) -> float:
        with torch.inference_mode(not grad):
            return fastest(functools.partial(call.copy().to, model), seconds / (2 * _CALLS))

    try:
        saved = _saved_bytes(model, call)
        pairs = [(timed(grad=True), timed(grad=False)) for _ in range(2)]
    except RuntimeError:  # It holds tensors from inference mode, which autograd refuses.
        return TrainingMode(changed)
    with_grad, without = map(min, zip(*pairs, strict=True))
    return TrainingMode(changed, saved, with_grad / without)


def _saved_bytes(model: nn.Module, call: Call) -> int:
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        call.copy().to(model)
    return size_of([*saved, *model.parameters()]) - size_of(model.parameters())


def _depends_on_mode(module: nn.Module) -> bool:
    if any(kind in type(module).__name__ for kind in _STOCHASTIC):
        return bool(getattr(module, "p", getattr(module, "drop_prob", 1)))
    rate = getattr(module, "dropout", 0)
    return getattr(module, "track_running_stats", False) or (type(rate) is float and rate > 0)
