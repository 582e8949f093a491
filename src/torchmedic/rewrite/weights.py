"""Store sparse and pruned weights as dense or as CSR matrices."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from torchmedic.core.errors import Unavailable
from torchmedic.rewrite.plan import Plan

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


class _CsrWeight(nn.Parameter):
    """torch cannot deep-copy a CSR tensor of its own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _CsrWeight(self.detach().clone(), False))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _CsrWeight, (self.detach(), False)


class SparseLinear(nn.Module):
    """torch's CSR product is fast only with the sparse matrix on the left."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = source.in_features, source.out_features
        self.weight = _CsrWeight(to_csr(source.weight), False)
        self.bias = None if source.bias is None else source.bias.detach()

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        output = (self.weight @ rows.T.contiguous()).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.view(*input.shape[:-1], self.out_features)


def convert(plan: Plan, form: str) -> None:
    changed = 0
    # A tensor that two modules share is converted once. Holding the old one keeps its id unique.
    done: dict[int, tuple[Tensor, Tensor]] = {}
    for name, module in list(plan.root.named_modules()):
        changed += _make_pruning_permanent(module)
        if form == "csr" and worth_csr(module) and plan.replaceable(name):
            assert isinstance(module, nn.Linear)
            plan.replace(name, SparseLinear(module))
            changed += 1
            continue
        for key, old in list(own_tensors(module)):
            if not is_sparse(old) or (form == "csr" and (old.dim() != 2 or old.dense_dim())):
                continue
            if id(old) not in done:
                new = to_csr(old) if form == "csr" else old.detach().to_dense()
                done[id(old)] = old, (_CsrWeight if form == "csr" else nn.Parameter)(new, False)
            setattr(module, key, done[id(old)][1])
            changed += 1
    if not changed:
        raise Unavailable("the model has no sparse or pruned weight to convert")


def _make_pruning_permanent(module: nn.Module) -> int:
    """torch.nn.utils.prune multiplies a weight by its mask on every call."""
    hooks = module._forward_pre_hooks.values()
    names = [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]
    for name in names:
        prune.remove(module, name)
    return len(names)
