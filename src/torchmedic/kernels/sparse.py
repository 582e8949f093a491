"""Sparse weights: finding them, converting them to CSR, and multiplying by them."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import Operation

# Above this, CSR is larger than dense in float32.
_MOST_DENSITY = 0.5


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_mkldnn


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain attributes."""
    for name, value in (
        *vars(module).items(),
        *module._parameters.items(),
        *module._buffers.items(),
    ):
        if isinstance(value, Tensor):
            yield name, value


def density(tensor: Tensor) -> float:
    entries = tensor._nnz() if is_sparse(tensor) else int(torch.count_nonzero(tensor))
    return entries / max(1, tensor.numel())


def worth_csr(module: nn.Module) -> bool:
    """Whether this is a Linear that is mostly zeros, in a type that has a CSR product."""
    if type(module) is not nn.Linear or module.weight.dtype not in (torch.float32, torch.float64):
        return False
    return 0 < density(module.weight) <= _MOST_DENSITY


def to_csr(tensor: Tensor) -> Tensor:
    """With int32 indices of their own: torch's conversion leaves them in four times the room."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        csr = tensor.detach().to_sparse_csr()
        kind = torch.int32 if max(csr._nnz(), *csr.shape) < 2**31 else torch.int64
        rows, columns = (
            part.to(kind, copy=True) for part in (csr.crow_indices(), csr.col_indices())
        )
        return torch.sparse_csr_tensor(
            rows, columns, csr.values(), csr.shape, check_invariants=False
        )


class CsrProduct(Kernel):
    """torch's CSR product, which is fast only with the sparse matrix on the left.

    No recipe names it: the knob `weights` brings it along, so it is not in the registry.
    """

    family = "torch"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        is_float32_linear = operation.geometry is None and operation.weight.dtype is torch.float32
        return is_float32_linear and 0 < density(operation.weight) <= _MOST_DENSITY

    def __init__(self, operation: Operation) -> None:
        vars(self)["name"] = "csr"
        self._weight, self._bias = to_csr(operation.weight), operation.bias

    def run(self, x: Tensor) -> Tensor:
        # A NaN or an infinity would be lost wherever the weight that it meets is not stored.
        weight = self._weight if x.sum().isfinite() else self._weight.to_dense()
        output = (weight @ x.reshape(-1, x.shape[-1]).T.contiguous()).T.contiguous()
        if self._bias is not None:
            output += self._bias
        return output.view(*x.shape[:-1], -1)
