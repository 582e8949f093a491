"""Layers decide: each is checked alone, and hands the reference's output on to the next."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.rewrite.denormals import denormal_mode
from torchmedic.rewrite.nested import leaves, map_tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.rewrite.trace import is_builtin
from torchmedic.worker.difference import Flat, allowed_error, difference, flatten
from torchmedic.worker.reference import Yardsticks
from torchmedic.worker.requests import Call
from torchmedic.worker.taps import tapped


def innermost(origins: Mapping[nn.Module, Origin]) -> list[nn.Module]:
    """The modules that compute on their own: leaves, fused groups and torch's composite layers."""
    return [m for m in origins if is_builtin(m) or not any(m.named_children())]


def _overwrite(output: Any, expected: Flat) -> Any:
    """Give `output` the reference's values, keeping its strides and whatever aliases it."""
    pairs = zip(leaves(output), expected, strict=True)
    values = {id(leaf): value for (_, leaf), (_, value) in pairs}

    def write(tensor: Tensor) -> Tensor:
        value = values[id(tensor)].to(tensor.dtype)
        if tensor.is_mkldnn:
            return tensor.copy_(value.contiguous().to_mkldnn())
        with suppress(RuntimeError):  # An expanded, sparse or nested tensor stays as it is.
            tensor.copy_(value)
        return tensor

    return map_tensors(write, output)


class LayerCheck:
    """After `run`, `faults` lists the layers that were wrong alone, innermost and first first."""

    def __init__(self, yardsticks: Yardsticks, origins: Mapping[nn.Module, Origin], float64: bool):
        self.yardsticks, self.origins, self.float64 = yardsticks, origins, float64
        self.faults: list[dict[str, Any]] = []
        self.checked: set[nn.Module] = set()

    def run(self, model: nn.Module, call: Call, modules: list[nn.Module]) -> None:
        with tapped(modules, self._tap):
            call.to(model)

    def _tap(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        origin = self.origins[module]
        try:
            expected, plain_error = self.yardsticks.expect(origin, call, self.float64)
        except Exception:  # It cannot run alone. The module around it answers for it.
            return call.to(forward)
        generator = torch.get_rng_state()
        output = call.to(forward)
        if not torch.equal(generator, torch.get_rng_state()):
            return output
        self.checked.add(module)
        allowed = allowed_error(self.yardsticks.dtype, plain_error or 0)
        with denormal_mode(flush=False):
            found = difference(flatten(output), expected, allowed)
        if found.error > allowed or found.problem:
            kind = type(self.yardsticks.model.get_submodule(origin.name)).__name__
            self.faults.append(
                {"module": origin.name, "type": kind, "allowed": allowed} | asdict(found)
            )
        return output if found.problem or not found.error else _overwrite(output, expected)
