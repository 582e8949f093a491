"""Store sparse and pruned weights as dense or as CSR matrices."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import Operation, add_and_activate
from torchmedic.records.run import Value
from torchmedic.runtime.finite import is_finite
from torchmedic.runtime.layers import swap_layers
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.weights import is_sparse, own_tensors, to_csr, worth_csr


class _CsrWeight(nn.Parameter):
    """torch cannot deep-copy a CSR tensor of its own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _CsrWeight(self.detach().clone(), False))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _CsrWeight, (self.detach(), False)


class CsrProduct(Kernel):
    """torch's CSR product, which is fast only with the sparse matrix on the left.

    No recipe names it: the knob `weights` brings it along, so it is not in the registry.
    """

    family = "torch"

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        vars(self)["name"] = "csr"
        self._weight, self._bias = to_csr(operation.weight), operation.bias

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        out_features, in_features = self._weight.shape
        usable = x.layout == torch.strided and not x.is_nested and x.dtype == self._weight.dtype
        # A NaN or an infinity would be lost wherever the weight that it meets is not stored.
        if not usable or x.shape[-1:] != (in_features,) or not is_finite(x):
            return None
        output = (self._weight @ x.reshape(-1, in_features).T.contiguous()).T.contiguous()
        if self._bias is not None:
            output += self._bias
        return add_and_activate(output.view(*x.shape[:-1], out_features), residual, self.activation)

    def weight(self) -> Tensor:
        return self._weight.to_dense()


def rewrite(plan: Plan, value: Value) -> None:
    form = value
    changed = sum(map(_make_pruning_permanent, plan.names))
    # A tensor that two modules share is converted once. Holding the old one keeps its id unique.
    done: dict[int, tuple[Tensor, Tensor]] = {}
    for module in plan.names:
        for key, old in list(own_tensors(module)):
            if not is_sparse(old) or (form == "csr" and (old.dim() != 2 or old.dense_dim())):
                continue
            if id(old) not in done:
                new = to_csr(old) if form == "csr" else old.detach().to_dense()
                done[id(old)] = old, (_CsrWeight if form == "csr" else nn.Parameter)(new, False)
            setattr(module, key, done[id(old)][1])
            changed += 1
    plan.rewrote_weights = plan.rewrote_weights or changed > 0
    layers = swap_layers(plan, (nn.Linear,), accept=worth_csr) if form == "csr" else []
    plan.kinds |= dict.fromkeys(layers, CsrProduct)
    if not changed and not layers:
        raise Unavailable("the model has no sparse or pruned weight to convert")


def _make_pruning_permanent(module: nn.Module) -> int:
    """torch.nn.utils.prune multiplies a weight by its mask on every call."""
    hooks = module._forward_pre_hooks.values()
    names = [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]
    for name in names:
        prune.remove(module, name)
    return len(names)
