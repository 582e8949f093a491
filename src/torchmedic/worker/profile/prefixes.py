"""Layers whose input is their last input with a little more at its end."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from torchmedic.worker.call import Call, Enough
from torchmedic.worker.profile.cures.compare import likeness

# A prefix has to come back this often before it is a habit, and need not be followed longer.
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 64


def repeated_share(model: nn.Module, calls: Sequence[Call], seconds: float) -> float:
    """Of the time in layers with weights, over the calls in their order and the steps in each."""
    last: dict[nn.Module, Tensor] = {}
    rounds: dict[nn.Module, int] = {}
    start = total = repeated = 0.0
    deadline = time.perf_counter() + seconds

    def before(layer: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal start
        start = time.thread_time()

    def after(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        nonlocal total, repeated
        spent = time.thread_time() - start
        if not (args and isinstance(args[0], Tensor) and not args[0].is_nested):
            return
        if layer in last:
            share = _share_of(last[layer], args[0])
            total, repeated = total + spent, repeated + share * spent
            rounds[layer] = rounds.get(layer, 0) + (share > 0)
            late = time.perf_counter() > deadline and not 0 < max(rounds.values()) < _LEAST_ROUNDS
            if late or rounds[layer] >= _MOST_ROUNDS:
                raise Enough
        last[layer] = args[0].clone()

    with ExitStack() as stack, suppress(Enough, Exception):
        for layer in model.modules():
            if layer._parameters and not any(child._modules for child in layer.children()):
                stack.enter_context(layer.register_forward_pre_hook(before))
                stack.enter_context(layer.register_forward_hook(after))
        for call in calls[:_MOST_ROUNDS]:
            call.copy().to(model)
    return repeated / total if max(rounds.values(), default=0) >= _LEAST_ROUNDS else 0.0


def _share_of(old: Tensor, new: Tensor) -> float:
    """The part of `new` that is `old` again, if `new` is longer in just one dimension."""
    longer = [dim for dim, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
    if old.dim() != new.dim() or len(longer) != 1 or old.numel() >= new.numel():
        return 0.0
    same, _ = likeness([old], [new.narrow(longer[0], 0, old.shape[longer[0]])])
    return old.numel() / new.numel() if same else 0.0
