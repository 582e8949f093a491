"""Store sparse and pruned weights as dense or as CSR matrices."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.weights import is_sparse, own_tensors, to_csr, worth_csr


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


def rewrite(plan: Plan, value: Value) -> None:
    form = value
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
