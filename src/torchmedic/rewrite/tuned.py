"""The drop-in module around a rewritten model."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmedic.catalog.knobs import active
from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Variant
from torchmedic.rewrite import layout
from torchmedic.rewrite.nested import map_tensors, tensors
from torchmedic.rewrite.passes import find_pass
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.structure import dtype_name, float_dtype

_FOR_INFERENCE = "a model from torchmedic.apply() is for inference"


def make_plan(model: nn.Module, variant: Variant, inputs: Sequence[str] = ()) -> Plan:
    """Run the rewrite of each knob in `variant` on a copy of `model`."""
    plan = Plan(model, variant, inputs)
    layout.add_exceptions(plan)
    for name, value in active(variant.knobs, process=False).items():
        try:
            find_pass(name)(plan, value)
        except Unavailable as error:
            error.knob, error.message = name, f"{name}={value} has no effect: {error.message}"
            raise
    return plan


def usual_order(output: Tensor, channels_last: bool) -> list[int]:
    """The layout of an output of which the recipe says nothing."""
    dims = list(range(output.dim()))
    return [0, *dims[2:], 1] if channels_last and output.dim() in layout.FORMATS else dims


class Tuned(nn.Module):
    """Takes and gives what `original` does."""

    def __init__(self, original: nn.Module, plan: Plan) -> None:
        super().__init__()
        self._model = plan.finish()
        self._dtype = float_dtype(original)
        self._contexts = plan.contexts
        self._verified = plan.inputs
        self._last_checked: list[Any] = []
        self._rewritten = bool(active(plan.knobs, process=False))
        self._output_order = plan.hint("", "output_order", [])
        self._channels_last = any(map(layout.is_channels_last, original.parameters()))
        # Kept out of the module tree, where it already is.
        vars(self)["_root"] = plan.root
        for module in self.modules():
            module.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # This runs on every call of models that may take microseconds, so it stays lean.
        given, forms = [], []
        for value in (*args, *kwargs.values()):
            given += tensors(value)
        for tensor in given:
            if tensor.requires_grad:
                raise RuntimeError(f"an input requires gradients, and {_FOR_INFERENCE}; detach it")
            forms.append(((), None) if tensor.is_nested else (tensor.shape, tensor.dtype))
        if self._verified and forms != self._last_checked:
            self._check_inputs(forms)
        model = self._modules["_model"]
        assert model is not None
        if self._contexts or torch.is_grad_enabled():
            with torch.no_grad(), ExitStack() as stack:
                for context in self._contexts:
                    stack.enter_context(context())
                output = model(*args, **kwargs)
        else:
            output = model(*args, **kwargs)
        # Below four dimensions, the usual order is the contiguous one whatever the input.
        usual = isinstance(output, Tensor) and output.dim() < 4 and not self._output_order
        if not self._rewritten or (
            usual and output.layout == torch.strided and output.is_contiguous()
        ):
            return output
        return self._restore_layout(output, given)

    def _restore_layout(self, output: Any, given: list[Tensor]) -> Any:
        channels_last = self._channels_last or any(map(layout.is_channels_last, given))
        orders = iter(self._output_order)

        def restore(tensor: Tensor) -> Tensor:
            order: list[int] = next(orders, [])
            if len(order) != tensor.dim():
                order = usual_order(tensor, channels_last)
            return layout.in_order(tensor, order)

        return map_tensors(restore, output)

    def _check_inputs(self, forms: list[Any]) -> None:
        self._last_checked = forms
        if len(forms) != len(self._verified) or not all(
            any(s.admits(shape) and s.dtype in (None, dtype_name(dtype)) for s in self._verified)
            for shape, dtype in forms
        ):
            seen = ", ".join(f"{'x'.join(map(str, s))}:{dtype_name(d)}" for s, d in forms)
            warnings.warn(
                f"torchmedic: the input {seen} is outside what the recipe verified "
                f"({', '.join(map(str, self._verified))}); run the doctor with it as --input",
                stacklevel=5,
            )
            self._verified = []

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(f"{_FOR_INFERENCE}; train the original model")
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = torch.zeros(1, dtype=self._dtype)
        moved = fn(probe)
        if (moved.dtype, moved.device) != (probe.dtype, probe.device):
            raise RuntimeError(f"{_FOR_INFERENCE} on the CPU, in the type that was verified")
        return self

    def __getattr__(self, name: str) -> Any:
        """Data such as `config` passes through. Methods do not: only `forward` was verified."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        value = getattr(self._root, name)
        if callable(value):
            raise AttributeError(f"{name!r} was not verified; call it on the original model")
        return value
