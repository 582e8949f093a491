"""Finds dropout that stays on in a module that is in eval mode.

Noise that a model draws on purpose, as a VAE or a sampler does, is none of this. Dropout is either
one of torch's dropout operators, or a random mask that is laid over the model's values by hand.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import tensors
from torchmedic.core.faults import Fault
from torchmedic.worker.call import Call
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.profile.source import current_line
from torchmedic.worker.repeatable import run_once
from torchmedic.worker.verify.blame import new_fault
from torchmedic.worker.verify.comparison import compare
from torchmedic.worker.verify.expected import Expected
from torchmedic.worker.verify.reference import References

# Operators with one of these words in their names draw random numbers only for dropout.
_WITH_DROPOUT = ("dropout", "attention", "lstm", "gru", "rnn")
_UNIFORM = {"rand", "rand_like", "uniform"}
_THRESHOLDS = {"gt", "ge", "lt", "le", "greater", "less", "floor"}
_MASKING = {"mul", "imul", "rmul", "multiply", "masked_fill", "where"}
# A mask over whole samples drops nothing in most calls, so several seeds are tried.
_SEEDS = (1, 2, 3)


class _DropoutWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        # The first module in eval mode that applied dropout, and the line.
        self.found: tuple[nn.Module, str | None] | None = None
        # By id, the tensors that are made of uniform random numbers alone, and the random masks.
        self._uniform: dict[int, Tensor] = {}
        self._masks: dict[int, Tensor] = {}

    def intercept(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        self.running.append(module)
        try:
            return call.to(forward)
        finally:
            self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        before = torch.get_rng_state() if any(word in name for word in _WITH_DROPOUT) else None
        given = tensors((args, kwargs))
        # torch.bernoulli of the model's own probabilities is sampling.
        sampling = name == "bernoulli" and len(args) + len(kwargs) == 1 and _varies(given[0])
        result = func(*args, **kwargs)
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            self._report()
        elif isinstance(result, Tensor) and not sampling:
            self._follow(name, given, result)
        return result

    def _follow(self, name: str, given: list[Tensor], result: Tensor) -> None:
        masks = [tensor for tensor in given if id(tensor) in self._masks]
        uniform = [tensor for tensor in given if id(tensor) in self._uniform]
        others = [tensor for tensor in given if id(tensor) not in self._masks | self._uniform]
        has_values = any(tensor.dim() and tensor.is_floating_point() for tensor in others)
        if masks and has_values and name in _MASKING:
            self._report()
        elif name in _UNIFORM:
            self._uniform[id(result)] = result
        elif name == "bernoulli":
            self._masks[id(result)] = result
        elif has_values and name not in ("to", "type_as", "expand_as"):
            return
        elif masks or (uniform and name in _THRESHOLDS):
            self._masks[id(result)] = result
        elif uniform:
            self._uniform[id(result)] = result

    def _report(self) -> None:
        if self.found is None and self.running and not self.running[-1].training:
            self.found = self.running[-1], current_line(None) or None


def _varies(tensor: Tensor) -> bool:
    return bool((tensor != tensor.flatten()[:1]).any())


@torch.inference_mode()
def find_dropout(references: References, call: Call, expected: Expected) -> Fault | None:
    """It is a fault only where the output is seen to change with the seed."""
    model = references.model
    names = {module: name for name, module in model.named_modules()}
    watch = _DropoutWatch()
    with intercepted(names, watch.intercept), watch:
        run_once(model, call)
    if watch.found is None:
        return None
    module, line = watch.found
    for seed in _SEEDS:
        found = compare(run_once(model, call, seed)[1], expected.outputs, expected.allowed)
        if found.exceeds(expected.allowed):
            fault = new_fault(references, names[module], found, expected.allowed)
            return replace(fault, wrong=False, varies=found.size, line=line)
    return None
