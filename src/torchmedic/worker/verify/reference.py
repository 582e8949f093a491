"""Copies of the user's model that judge rounding: one in float64, and the plain path.

The plain path is the model in its own precision, on torch's simplest kernels.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchmedic.calls.difference import Flat, agrees, dense, flatten, snapshot
from torchmedic.calls.generators import Generators
from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import map_tensors
from torchmedic.runtime.copying import clone, is_torch_hook
from torchmedic.runtime.denormals import denormal_mode
from torchmedic.runtime.structure import float_dtype
from torchmedic.runtime.switches import fastpath_off, onednn_off
from torchmedic.worker.call import Call
from torchmedic.worker.repeatable import buffers_kept, run_once
from torchmedic.worker.verify.widening import staying_wide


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
    if not is_dense(tensor):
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
        # Copied now: later the model may be intercepted, and a copy would carry that along. All
        # start from the same state, so the unchanged copy shows how faithful the other two are.
        with torch.inference_mode(False):
            self._unchanged, self._for_plain, self._for_exact = (clone(model) for _ in range(3))

    def compute_dtype(self, exact: bool) -> torch.dtype:
        return torch.float64 if exact else torch.float32 if self.narrow else self.dtype

    def _converted(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        def convert(tensor: Tensor) -> Tensor:
            dense = tensor.layout == torch.strided and not tensor.is_quantized
            usual = dense and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
            # Strides count, not is_contiguous(): torch takes the layout from those of size 1 too.
            return tensor if usual and tensor.dtype == dtype else plain_tensor(tensor, dtype)

        with torch.inference_mode(False), denormal_mode(flush=False):
            model._apply(convert)
            for module in model.modules():
                attributes = vars(module)
                attributes |= {k: convert(v) for k, v in attributes.items() if type(v) is Tensor}
        for module in model.modules():
            if isinstance(module, nn.RMSNorm) and module.eps is None:
                # Its default follows the type that it computes in.
                module.eps = torch.finfo(self.compute_dtype(False)).eps
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
        return model

    @functools.cached_property
    def exact(self) -> nn.Module:
        return self._converted(self._for_exact, torch.float64)

    @functools.cached_property
    def plain(self) -> nn.Module:
        model = self._converted(self._for_plain, self.compute_dtype(False))
        for module in model.modules() if self.narrow else ():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(lambda m, args, out: map_tensors(self._rounded, out))
        return model

    def twin(self, origin: str, exact: bool) -> nn.Module:
        model = self.exact if exact else self.plain
        # TorchScript has no get_submodule, and is only ever checked whole.
        return model.get_submodule(origin) if origin else model

    def run(
        self,
        origin: str,
        call: Call,
        exact: bool,
        hooks: bool = True,
        watcher: AbstractContextManager[Any] | None = None,
    ) -> tuple[Flat, bool]:
        """The output, and whether it drew random numbers. It leaves no trace in any state.

        An interceptor sits inside a module's hooks, so what it sees is compared with `hooks` off.
        """
        twin, dtype, generators = self.twin(origin, exact), self.compute_dtype(exact), Generators()
        try:
            with plain_kernels(), buffers_kept(twin):
                converted = call.copy(lambda tensor: plain_tensor(tensor, dtype))
                with staying_wide(self.dtype) if exact else nullcontext(), watcher or nullcontext():
                    is_whole = hooks or call.method != "forward"
                    returned = converted.to(twin if is_whole else without_hooks(twin))
                output = flatten(returned)
                if any(True for _ in twin.buffers()):  # It may be a buffer that is now reset.
                    output = snapshot(output)
            if self.narrow and not exact:
                output = map_tensors(self._rounded, output)
            return output, generators.drawn()
        finally:
            generators.restore()

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).float() if tensor.dtype == torch.float32 else tensor

    def in_float64(self, origin: str, call: Call, hooks: bool = True) -> Flat | None:
        try:
            return self.run(origin, call, True, hooks)[0]
        except Exception:  # An operator lacks a float64 kernel, or the code insists on its type.
            return None

    def copies_faithfully(self, call: Call) -> bool:
        """Whether an unchanged copy gives what the model gives.

        It does not if, say, a hook writes to the model while the copy reads its own attribute.
        """
        try:
            copied = run_once(self._unchanged, call)[1]
        except Exception:
            return False
        return agrees(copied, run_once(self.model, call)[1], self.dtype)


def without_hooks(module: nn.Module) -> Callable[..., Any]:
    """The module's forward function, with the weights that weight_norm or pruning would set."""
    for hook in module._forward_pre_hooks.values():
        if is_torch_hook(hook):
            hook(module, ())
    return module.forward
