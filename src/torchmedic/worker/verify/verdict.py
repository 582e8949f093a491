"""Judges one variant of a model on one input: the whole output first, and then its layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.rewrite.layout import dimension_order
from torchmedic.rewrite.nested import leaves, tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.worker.hooks import tapped
from torchmedic.worker.load.requests import Call
from torchmedic.worker.verify.blame import Fault, LayerCheck, innermost, new_fault
from torchmedic.worker.verify.difference import Difference, Flat, difference, flatten, snapshot
from torchmedic.worker.verify.gradients import GradientCheck, differentiate
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.repeatable import buffers_kept, copy_call, seed_all

# How many of the layers before an exception are remembered as its possible causes.
_RECENT = 4


def strides(named: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The shape, the strides and the layout's name of each tensor."""

    def describe(tensor: Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_nested:
            layout = "blocked" if tensor.is_mkldnn else "nested" if tensor.is_nested else "sparse"
            return {"shape": None, "strides": None, "layout": layout}
        last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
        layout = "contiguous" if tensor.is_contiguous() else "channels_last" if last else "strided"
        return {"shape": list(tensor.shape), "strides": list(tensor.stride()), "layout": layout}

    return {name: describe(value) for name, value in named.items() if isinstance(value, Tensor)}


def form(output: Any) -> list[Any]:
    """What a drop-in replacement must keep besides the values."""
    parts = [t for t in tensors(output) if not t.is_nested]
    return [type(output), *((t.dtype, t.layout, dimension_order(t)) for t in parts)]


@dataclass
class VariantCheck:
    """`model` is the variant; `origins` say what its modules stand for in `yardsticks.model`."""

    model: nn.Module
    origins: Mapping[nn.Module, Origin]
    references: References
    call: Call
    float64: bool = True
    # For a lossy variant, the error that the whole output may have.
    tolerance: float | None = None
    # Name the kernels of wrong layers, and look for wrong layers in a lossy variant too.
    thorough: bool = False
    prepare: Callable[[Call], Call] = lambda call: call
    note: Callable[..., None] = lambda **info: None

    def _input(self) -> Call:
        seed_all()
        return self.prepare(copy_call(self.call))

    @contextmanager
    def _announced(self) -> Iterator[None]:
        """Keep the parent told of the innermost module that runs, in case it never returns."""
        layers, stack = set(innermost(self.origins)), [(False, "")]
        recent: list[str] = []

        def announce(module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
            stack.append((module in layers, self.origins[module].name))
            self.note(running=stack[-1][1], in_layer=stack[-1][0])
            output = call.to(forward)
            is_layer, name = stack.pop()
            if is_layer:
                recent[:] = [name, *recent[: _RECENT - 1]]
            self.note(running=stack[-1][1], in_layer=stack[-1][0], recent=recent)
            return output

        with tapped(self.origins, announce):
            yield

    def _run(self) -> tuple[Any, Flat]:
        with buffers_kept(self.model):
            output = self._input().to(self.model)
            return output, snapshot(flatten(output))

    def outputs(
        self, expected: Flat, allowed: float, layers: bool, like: list[Any] | None = None
    ) -> dict[str, Any]:
        """`layers` are checked even if the whole is right. `like` is the `form` to keep."""
        allowed = self.tolerance or allowed
        with torch.inference_mode(), self._announced():
            # Twice, since a kernel that reads stale memory may be right once.
            (output, first), (_, second) = self._run(), self._run()
            whole, varies = difference(first, expected, allowed), difference(second, first).error
            if varies:
                whole = max(whole, difference(second, expected, allowed), key=lambda d: d.error)
            if like is not None and form(output) != like and not whole.problem:
                whole.problem = f"the output's type, dtype or layout is {form(output)}, not {like}"
            report = {"whole": asdict(whole), "allowed": allowed, "repeatable": not varies}
            report["strides"] = strides({f"output{path}": v for path, v in leaves(output)})
            del output, first, second
            return report | self._blame(whole, allowed, varies if varies > allowed else 0, layers)

    def _layers(self, modules: list[nn.Module], exact: bool, twice: bool) -> LayerCheck:
        origins = {**self.origins, self.model: Origin("")}
        check = LayerCheck(self.references, origins, self.float64, exact=exact, twice=twice)
        check.wrapper = None if self.model in self.origins else self.model
        check.name_kernels, check.tolerance = self.thorough, self.tolerance or 0.0
        check.run(self.model, self._input(), list(dict.fromkeys(modules)))
        return check

    def _blame(
        self, whole: Difference, allowed: float, varies: float, layers: bool
    ) -> dict[str, Any]:
        wrong = whole.error > allowed or bool(whole.problem)
        root: Fault = new_fault(self.references, "", whole, allowed)
        root |= {"varies": varies, "wrong": wrong}
        suspect, leaf_layers = wrong or bool(varies), innermost(self.origins)
        if self.tolerance and not (suspect and self.thorough):
            return {"faults": [root] if suspect else []}
        faults = self._layers(leaf_layers, False, bool(varies)).faults if suspect or layers else []
        if faults or not suspect:
            return {"faults": faults}
        if whole.problem or self.tolerance:
            return {"faults": [root]}
        # The fault is in a module's own code, or the model only amplifies rounding.
        check = self._layers([*leaf_layers, self.model], True, bool(varies))
        if self.model in check.random:
            return {"faults": [], "unjudged": "its output depends on random numbers"}
        if check.faults and self.origins:
            deeper = self._layers([*self.origins, self.model], True, bool(varies))
            return {"faults": deeper.faults or check.faults}
        unexplained = varies or self.model not in check.checked
        return {"faults": check.faults or ([root] if unexplained else [])}

    def gradients(self) -> dict[str, Any]:
        """Check each module's gradients, and then differentiate the whole for its strides."""
        check = GradientCheck(self.references, self.origins, self.note)
        check.name_kernels, check.tolerance = self.thorough, self.tolerance or 0.0
        with ExitStack() as stack:
            # A variant's switches must hold during the backward pass too.
            for context in getattr(self.model, "contexts", ()):
                stack.enter_context(context())
            check.run(self.model, self._input())
            self.note(running=None, backward=True)
            found = (
                differentiate(self.model, self._input(), [], hooks=True) if check.checked else {}
            )
        inner = "" if self.model in self.origins else "model."
        named = {name.removeprefix(inner): value for name, value in found.items()}
        return {
            "error": check.error if check.checked else None,
            "faults": check.faults,
            "strides": strides(named),
        }
