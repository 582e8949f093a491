"""Finds the module in which float32 itself goes far from float64, as in a cancellation.

A sort, a threshold or non-maximum suppression can turn the smallest rounding into another output,
and that is no loss of precision. So float64 is made to take the decisions that float32 took. What
still differs is a loss, and so is a decision that was taken on values far from float64's.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.difference import difference, flatten, is_discrete, sensitivity_limit
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.faults import Difference, Fault
from torchmedic.worker.call import Call
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.verify.blame import new_fault
from torchmedic.worker.verify.comparison import Masks, compare
from torchmedic.worker.verify.reference import References

# These decide too, although they return floats.
_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "floor_divide", "floordiv"}


class _Decisions(TorchFunctionMode):
    """Records each integer that an operator makes of floats. With `replaying`, it imposes them."""

    def __init__(self) -> None:
        super().__init__()
        self.replaying = False
        self.recorded: deque[tuple[str, list[Tensor], list[Tensor]]] = deque()
        # How far apart the values were on which float64 would have decided otherwise.
        self.worst = Difference()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        floats = [tensor for tensor in tensors((args, kwargs)) if tensor.is_floating_point()]
        is_step = name in _STEP_FUNCTIONS
        if is_step:  # It may work in place.
            floats = [tensor.clone() for tensor in floats]
        result = func(*args, **kwargs)
        decided = [tensor for tensor in tensors(result) if is_step or is_discrete(tensor)]
        if not (floats and decided):
            return result
        if not self.replaying:
            self.recorded.append((name, [t.clone() for t in floats], [t.clone() for t in decided]))
            return result
        recorded_name, recorded_floats, recorded = self.recorded.popleft()
        if recorded_name != name:
            raise RuntimeError("float64 took another path through the model's code")
        if not difference(flatten(recorded), flatten(decided)).size:
            return result
        apart = difference(flatten(recorded_floats), flatten(floats))
        if apart.error > self.worst.error:
            self.worst = Difference(apart.error, apart.rms)
        if is_step:
            return result.copy_(recorded[0])
        return map_tensors(lambda t: recorded.pop(0) if is_discrete(t) else t, result)


def _loss(references: References, name: str, call: Call, masks: Masks) -> Difference | None:
    """How far the module `name` is from float64 on this call, if that is far."""
    origin, decisions, limit = name, _Decisions(), sensitivity_limit(references.dtype)
    with suppress(Exception):  # It cannot run alone, or float64 cannot follow it.
        plain, _ = references.run(origin, call, False, not name, decisions)
        decisions.replaying = True
        exact, _ = references.run(origin, call, True, not name, decisions)
        for found in compare(plain, exact, limit, masks, count_masked=False), decisions.worst:
            if found.error > limit and not found.problem:
                return found
    return None


def _calls_of_parts(references: References, name: str, call: Call) -> list[tuple[str, Call]]:
    """The calls that the module `name` makes itself to the modules within it."""
    module = references.twin(name, False)
    names = {part: path for path, part in module.named_modules(prefix=name) if part is not module}
    calls: list[tuple[str, Call]] = []
    running: list[nn.Module] = []

    def record(part: nn.Module, forward: Callable[..., Any], given: Call) -> Any:
        if not running:
            calls.append((names[part], given.copy()))
        running.append(part)
        try:
            return given.to(forward)
        finally:
            running.pop()

    with intercepted(names, record):
        references.run(name, call, False, not name)
    return calls


@torch.inference_mode()
def find_precision_loss(references: References, call: Call, masks: Masks) -> Fault | None:
    """The innermost module that is far from float64 alone, if the whole model is."""
    name, found = "", _loss(references, "", call, masks)
    if not found:
        return None
    while True:
        for part, part_call in _calls_of_parts(references, name, call):
            if loss := _loss(references, part, part_call, {}):
                name, call, found = part, part_call, loss
                break
        else:
            return new_fault(references, name, found, sensitivity_limit(references.dtype))
