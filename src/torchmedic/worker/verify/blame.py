"""Check each layer by itself. A wrong one hands on the reference's output, to spare the next."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from torchmedic.calls.difference import (
    PLAIN_MULTIPLE,
    Flat,
    agrees,
    allowed_error,
    flatten,
    floor,
    sensitivity_limit,
    snapshot,
)
from torchmedic.calls.trees import leaves, map_tensors, tensors
from torchmedic.core.faults import Difference, Fault
from torchmedic.records.protocol.verify import CheckOptions
from torchmedic.runtime.denormals import denormal_mode
from torchmedic.runtime.structure import is_builtin
from torchmedic.worker.call import Call
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.profile.onednn_log import watch_kernels
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.verify.comparison import Masks, compare
from torchmedic.worker.verify.reference import References

# A layer with an input up to this size gets float64 even where the whole model could not.
_SMALL_INPUT = 2**22
# The share of a label map that may flip between two classes whose scores are tied within rounding.
_TIES = 1e-4


def innermost(origins: Mapping[nn.Module, str]) -> list[nn.Module]:
    """The modules that compute on their own: leaves, and torch's composite layers."""
    return [module for module in origins if is_builtin(module) or not any(module.named_children())]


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
    return Fault(name, kind, found, allowed)


@dataclass(frozen=True)
class _Verdict:
    """One call of one module, against its reference."""

    expected: Flat
    found: Difference
    allowed: float
    wrong: bool
    # Whether rounding alone could have done this, so that it is no proof of a fault.
    excusable: bool = False


@dataclass
class LayerCheck:
    """After `run`, `faults` lists the layers that were wrong alone, innermost and first first."""

    references: References
    origins: Mapping[nn.Module, str]
    options: CheckOptions
    # Where the padding is in the output of the whole model.
    masks: Masks = field(default_factory=dict)
    # A model of another structure, which stands for the root with its hooks.
    wrapper: nn.Module | None = None
    # Hand on the reference's output even after a right layer, so that no rounding is inherited.
    hand_on: bool = False
    # Run every layer twice, not only the wrong ones.
    twice: bool = False
    faults: list[Fault] = field(default_factory=list)
    checked: set[nn.Module] = field(default_factory=set)
    # Those that differ from the reference and draw random numbers, which may be why.
    random: set[nn.Module] = field(default_factory=set)
    # Those that differ from the reference by no more than their own rounding may.
    sensitive: set[nn.Module] = field(default_factory=set)
    _calls: Counter[nn.Module] = field(default_factory=Counter)
    _repeating: bool = False

    def run(self, model: nn.Module, call: Call, modules: list[nn.Module]) -> None:
        # Another method may compute beside `forward`, so the root is judged by that method.
        by_method = call.method != "forward" and model in modules
        inner = [module for module in modules if not (by_method and module is model)]
        with intercepted(inner, self._intercept), buffers_kept(model):
            if by_method:
                self._intercept(model, model, call)
            else:
                call.to(model)

    def _intercept(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        if self._repeating:
            return call.to(forward)
        origin = self.origins[module]
        self._calls[module] += 1
        try:
            plain, random = self.references.run(origin, call, False, module is self.wrapper)
            before = call.copy()
        except Exception:  # It cannot run alone. The module around it answers for it.
            return call.to(forward)
        output = call.to(forward)
        self.checked.add(module)
        with denormal_mode(flush=False):
            got = flatten(output)
            verdict = self._judge(module, before, got, plain, random)
        if verdict.wrong and random:
            self.random.add(module)
        elif verdict.wrong and verdict.excusable:
            self.sensitive.add(module)
        elif verdict.wrong or (self.twice and not random):
            fault = new_fault(self.references, origin, verdict.found, verdict.allowed)
            varies, kernel = self._repeat(forward, before, snapshot(got))
            if verdict.wrong or varies:
                fault = replace(fault, wrong=verdict.wrong, varies=varies, kernel=kernel)
                self.faults.append(replace(fault, call=self._calls[module]))
        if verdict.found.problem or not (verdict.wrong or self.hand_on):
            return output
        return _overwrite(output, verdict.expected)

    def _judge(
        self, module: nn.Module, call: Call, got: Flat, plain: Flat, random: bool
    ) -> _Verdict:
        origin, dtype = self.origins[module], self.references.dtype
        masks = self.masks if origin == "" else {}
        allowed = max(self.options.tolerance or 0, floor(dtype))
        if not masks and agrees(got, plain, dtype):
            return _Verdict(plain, Difference(), allowed, wrong=False)
        from_plain = compare(got, plain, allowed, masks)
        if masks and not from_plain.exceeds(allowed):
            return _Verdict(plain, from_plain, allowed, wrong=False)
        exact = None
        if not random and self._float64_fits(module, call):
            exact = self.references.in_float64(origin, call, module is self.wrapper)
        limit = sensitivity_limit(dtype)
        if exact is None:
            # Only float64 could tell a small difference from the plain path's own rounding.
            wrong = from_plain.exceeds(allowed)
            return _Verdict(plain, from_plain, allowed, wrong, excusable=from_plain.size <= limit)
        rounding = compare(plain, exact, allowed, masks)
        if rounding.size > limit:
            excusable = from_plain.size <= PLAIN_MULTIPLE * rounding.size
            return _Verdict(plain, from_plain, allowed, from_plain.exceeds(allowed), excusable)
        allowed = max(allowed, allowed_error(dtype, rounding.error))
        found = compare(got, exact, allowed, masks)
        # torch's own layers give exact indices. Other code may take the argmax of a near tie.
        flips = 0 if is_builtin(module) else max(_TIES, PLAIN_MULTIPLE * rounding.mismatched_share)
        wrong = found.error > allowed or found.mismatched_share > flips
        return _Verdict(exact, found, allowed, wrong)

    def _float64_fits(self, module: nn.Module, call: Call) -> bool:
        if self.options.float64:
            return True
        origin = self.origins[module]
        single = not any(self.references.twin(origin, False).children())
        small = sum(tensor.numel() for tensor in tensors(call)) <= _SMALL_INPUT
        return small and (single or is_builtin(module))

    def _repeat(
        self, forward: Callable[..., Any], call: Call, first: Flat
    ) -> tuple[float, str | None]:
        """How far a second call is from the first, if beyond rounding, and what it ran on."""
        self._repeating = True
        try:
            with watch_kernels(self.options.thorough) as kernels:
                output = call.to(forward)
        finally:
            self._repeating = False
        allowed = max(self.options.tolerance or 0, floor(self.references.dtype))
        gap = compare(flatten(output), first, allowed).size
        return gap if gap > allowed else 0.0, ", ".join(kernels) or None
