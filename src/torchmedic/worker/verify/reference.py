"""The two yardsticks: the model in float64, and the plain path in the model's own precision."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchmedic.rewrite.denormals import denormal_mode
from torchmedic.rewrite.nested import map_tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.rewrite.structure import clone, float_dtype
from torchmedic.rewrite.switches import fastpath_off, onednn_off
from torchmedic.worker.load.requests import Call
from torchmedic.worker.verify.difference import Flat, dense, difference, flatten, snapshot
from torchmedic.worker.verify.repeatable import Generators, buffers_kept, copy_call


@contextmanager
def plain_kernels() -> Iterator[None]:
    with (
        onednn_off(),
        fastpath_off(),
        torch.backends.nnpack.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        denormal_mode(flush=False),
    ):
        yield


def plain_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, in `dtype` if it holds floats."""
    if tensor.is_complex():
        dtype = dtype.to_complex()
    elif not tensor.is_floating_point():
        dtype = tensor.dtype
    if tensor.is_mkldnn:
        tensor = dense(tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.to(dtype, copy=True)
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """In inference, nn.TransformerEncoder skips padding at the end and gives zeros there."""
    padding = kwargs.get("src_key_padding_mask")
    masked = kwargs.get("src_mask") is not None
    if padding is None or masked or output.dim() != 3 or torch.is_grad_enabled():
        return output
    padded = padding != 0
    at_the_end = bool((padded[:, 1:] >= padded[:, :-1]).all())
    return output.masked_fill(padded[..., None], 0) if at_the_end else output


class References:
    """Copies of `model` that say what its output, or one layer's, should be."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        self.model = model
        self.dtype = float_dtype(model) or dtype or torch.float32
        self.narrow = torch.finfo(self.dtype).bits < 32
        # Copied now: later the model may be tapped, and a copy would carry the taps along.
        with torch.inference_mode(False):
            self._untouched = clone(model)
        self._twins: dict[tuple[Origin, bool], nn.Module] = {}

    def compute_dtype(self, exact: bool) -> torch.dtype:
        return torch.float64 if exact else torch.float32 if self.narrow else self.dtype

    def _copy(self, dtype: torch.dtype) -> nn.Module:
        def convert(tensor: Tensor) -> Tensor:
            dense = tensor.layout == torch.strided and not tensor.is_quantized
            usual = dense and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
            # Strides count, not is_contiguous(): torch takes the layout from those of size 1 too.
            return tensor if usual and tensor.dtype == dtype else plain_tensor(tensor, dtype)

        with torch.inference_mode(False), denormal_mode(flush=False):
            model: nn.Module = clone(self._untouched)._apply(convert)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
        return model

    @functools.cached_property
    def exact(self) -> nn.Module:
        return self._copy(torch.float64)

    @functools.cached_property
    def plain(self) -> nn.Module:
        model = self._copy(self.compute_dtype(False))
        for module in model.modules() if self.narrow else ():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(lambda m, args, out: map_tensors(self._rounded, out))
        return model

    def twin(self, origin: Origin, exact: bool) -> nn.Module:
        if (origin, exact) not in self._twins:
            self._twins[origin, exact] = origin.twin(self.exact if exact else self.plain)
        return self._twins[origin, exact]

    def run(self, origin: Origin, call: Call, exact: bool, hooks: bool = True) -> tuple[Flat, bool]:
        """The output, and whether it drew random numbers. It leaves no trace in any state.

        A tap sits inside a module's hooks, so what it sees is compared with `hooks` off.
        """
        twin, dtype, generators = self.twin(origin, exact), self.compute_dtype(exact), Generators()
        try:
            with plain_kernels(), buffers_kept(twin):
                converted = copy_call(call, lambda tensor: plain_tensor(tensor, dtype))
                output = flatten(converted.to(twin if hooks else without_hooks(twin)))
                if any(True for _ in twin.buffers()):  # It may be a buffer that is now reset.
                    output = snapshot(output)
            if self.narrow and not exact:
                output = map_tensors(self._rounded, output)
            return output, generators.drawn()
        finally:
            generators.restore()

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).float() if tensor.dtype == torch.float32 else tensor

    def refine(
        self, origin: Origin, call: Call, plain: Flat, hooks: bool = True
    ) -> tuple[Flat, float | None]:
        """The float64 output and the error of `plain`; `plain` and None if float64 cannot run."""
        try:
            exact, _ = self.run(origin, call, True, hooks)
        except Exception:  # The model names a float type of its own, or lacks a kernel.
            return plain, None
        return exact, difference(plain, exact).error

    def expect(self, origin: Origin, call: Call, float64: bool) -> tuple[Flat, float | None]:
        """The reference output and the plain path's error; None if the plain path stands in."""
        plain, random = self.run(origin, call, False)
        # float64 would draw other numbers.
        return self.refine(origin, call, plain) if float64 and not random else (plain, None)


def without_hooks(module: nn.Module) -> Callable[..., Any]:
    """The module's forward function, with the weights that weight_norm or pruning would set."""
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils."):
            hook(module, ())
    return module.forward
