"""Store sparse and pruned weights as dense or as CSR matrices."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

from torchmedic.kernels.sparse import is_sparse, own_tensors, to_csr
from torchmedic.runtime.knobs.dtype import refuse_saving


class _CsrWeight(nn.Parameter):
    """torch cannot deep-copy a CSR tensor of its own."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _CsrWeight(self.detach().clone(), False))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _CsrWeight, (self.detach(), False)


def convert(model: nn.Module, form: str) -> bool:
    """Returns whether anything changed. Dense linear layers become CSR in the graph."""
    changed = sum(map(_make_pruning_permanent, model.modules()))
    # A tensor that two modules share is converted once. Holding the old one keeps its id unique.
    done: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        for key, old in list(own_tensors(module)):
            if not is_sparse(old) or (form == "csr" and (old.dim() != 2 or old.dense_dim())):
                continue
            if id(old) not in done:
                new = to_csr(old) if form == "csr" else old.detach().to_dense()
                done[id(old)] = old, (_CsrWeight if form == "csr" else nn.Parameter)(new, False)
            setattr(module, key, done[id(old)][1])
            changed += 1
    if changed:
        refuse_saving(model)
    return changed > 0


def _make_pruning_permanent(module: nn.Module) -> int:
    """torch.nn.utils.prune multiplies a weight by its mask on every call."""
    hooks = module._forward_pre_hooks.values()
    names = [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]
    for name in names:
        prune.remove(module, name)
    return len(names)
