"""The two yardsticks: the model in float64, and the plain path in the model's own precision."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchmedic.rewrite.denormals import denormal_mode
from torchmedic.rewrite.nested import map_tensors, tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.rewrite.structure import clone, float_dtype
from torchmedic.rewrite.switches import fastpath_off, onednn_off
from torchmedic.worker.difference import Flat, dense, difference, flatten
from torchmedic.worker.requests import Call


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


def _plain_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    if tensor.is_mkldnn:
        tensor = dense(tensor)
    if tensor.layout != torch.strided:
        return tensor.to(dtype, copy=True)
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def plain_call(call: Call, dtype: torch.dtype) -> Call:
    """A contiguous copy in `dtype`. Containers are copied too: a layer may write to a cache."""
    memo = {id(tensor): _plain_tensor(tensor, dtype) for tensor in tensors(call)}
    return copy.deepcopy(call, memo)


class Yardsticks:
    """Copies of `model` that say what its output, or one layer's, should be."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        self.model = model
        self.dtype = float_dtype(model) or dtype or torch.float32
        self.narrow = torch.finfo(self.dtype).bits < 32
        # Copied now: later the model may be tapped, and a copy would carry the taps along.
        self.exact, self.plain = self._copy(torch.float64), self._plain()
        self._twins: dict[tuple[Origin, str], nn.Module] = {}

    def _copy(self, dtype: torch.dtype) -> nn.Module:
        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                tensor = tensor.to(dtype)
            return tensor.contiguous() if tensor.layout == torch.strided else tensor

        with torch.inference_mode(False), denormal_mode(flush=False):
            model: nn.Module = clone(self.model)._apply(convert)
        return model

    def _plain(self) -> nn.Module:
        model = self._copy(torch.float32 if self.narrow else self.dtype)

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype).float() if tensor.dtype == torch.float32 else tensor

        for module in model.modules() if self.narrow else ():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(lambda m, args, output: map_tensors(rounded, output))
        return model

    def _run(self, path: str, origin: Origin, call: Call) -> Any:
        if (origin, path) not in self._twins:
            self._twins[origin, path] = origin.twin(getattr(self, path))
        own = torch.float32 if self.narrow else self.dtype
        with plain_kernels(), torch.random.fork_rng(devices=[]):
            converted = plain_call(call, torch.float64 if path == "exact" else own)
            return converted.to(self._twins[origin, path])

    def expect(self, origin: Origin, call: Call, float64: bool) -> tuple[Flat, float | None]:
        """The reference output and the plain path's error; None if the plain path stands in."""
        plain = flatten(self._run("plain", origin, call))
        if float64:
            try:
                exact = flatten(self._run("exact", origin, call))
            except Exception:  # The model names a float type of its own, or lacks a kernel.
                return plain, None
            return exact, difference(plain, exact).error
        return plain, None
