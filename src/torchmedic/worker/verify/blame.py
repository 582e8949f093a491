"""Layers decide: each is checked alone, and a wrong one hands the reference's output on."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from torchmedic.rewrite.denormals import denormal_mode
from torchmedic.rewrite.nested import leaves, map_tensors, tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.rewrite.trace import is_builtin
from torchmedic.worker.hooks import tapped
from torchmedic.worker.load.requests import Call
from torchmedic.worker.profile.kernels import watch_kernels
from torchmedic.worker.verify.difference import (
    Difference,
    Flat,
    agrees,
    allowed_error,
    difference,
    flatten,
    floor,
    snapshot,
)
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.repeatable import buffers_kept, copy_call

Fault = dict[str, Any]
# A layer with an input up to this size gets float64 even where the whole model could not.
_SMALL_INPUT = 2**22


def innermost(origins: Mapping[nn.Module, Origin]) -> list[nn.Module]:
    """The modules that compute on their own: leaves, fused groups and torch's composite layers."""
    return [
        module
        for module, origin in origins.items()
        if origin.graph or is_builtin(module) or not any(module.named_children())
    ]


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


def new_fault(references: References, name: str, found: Difference, allowed: float) -> Fault:
    kind = type(dict(references.model.named_modules())[name]).__name__
    return {"module": name, "type": kind, "allowed": allowed} | asdict(found)


@dataclass
class LayerCheck:
    """After `run`, `faults` lists the layers that were wrong alone, innermost and first first."""

    references: References
    origins: Mapping[nn.Module, Origin]
    float64: bool
    # What was put around the rewritten root, and so stands for the root with its hooks.
    wrapper: nn.Module | None = None
    # Hand on the reference's output even after a right layer, so that no rounding is inherited.
    exact: bool = False
    # Run every layer twice, not only the wrong ones.
    twice: bool = False
    name_kernels: bool = False
    tolerance: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    checked: set[nn.Module] = field(default_factory=set)
    # Those that differ from the reference and draw random numbers, which may be why.
    random: set[nn.Module] = field(default_factory=set)
    _calls: Counter[nn.Module] = field(default_factory=Counter)
    _repeating: bool = False

    def run(self, model: nn.Module, call: Call, modules: list[nn.Module]) -> None:
        with tapped(modules, self._tap), buffers_kept(model):
            call.to(model)

    def _tap(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        if self._repeating:
            return call.to(forward)
        origin, references = self.origins[module], self.references
        hooks = module is self.wrapper
        self._calls[module] += 1
        try:
            plain, random = references.run(origin, call, False, hooks)
            before = copy_call(call)
        except Exception:  # It cannot run alone. The module around it answers for it.
            return call.to(forward)
        output = call.to(forward)
        self.checked.add(module)
        with denormal_mode(flush=False):
            got = flatten(output)
            if not (self.exact or self.twice) and agrees(got, plain, references.dtype):
                return output
            expected, plain_error = plain, None
            small = sum(tensor.numel() for tensor in tensors(before)) <= _SMALL_INPUT
            if not random and (
                self.float64 or (small and not agrees(got, plain, references.dtype))
            ):
                expected, plain_error = references.refine(origin, before, plain, hooks)
            allowed = max(self.tolerance, allowed_error(references.dtype, plain_error or 0))
            found = difference(got, expected, allowed)
        wrong = found.error > allowed
        if wrong and random:
            self.random.add(module)
        elif wrong or (self.twice and not random):
            fault = new_fault(references, origin.name, found, allowed)
            fault |= {"call": self._calls[module], "wrong": wrong}
            fault |= self._repeat(forward, before, snapshot(got))
            if wrong or fault["varies"]:
                self.faults.append(fault)
        return output if found.problem or not found.error else _overwrite(output, expected)

    def _repeat(self, forward: Callable[..., Any], call: Call, first: Flat) -> dict[str, Any]:
        """How far a second call is from the first, if beyond rounding, and what it ran on."""
        self._repeating = True
        try:
            with watch_kernels(self.name_kernels) as kernels:
                output = call.to(forward)
        finally:
            self._repeating = False
        gap = difference(flatten(output), first).error
        varies = gap if gap > max(self.tolerance, floor(self.references.dtype)) else 0.0
        return {"varies": varies, "kernel": ", ".join(kernels) or None}
