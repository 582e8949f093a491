"""Where float64 creeps into a model that works in a narrower type."""

from collections.abc import Mapping

import torch
from torch import nn

from torchmedic.kernels.sparse import own_tensors
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.tracing import OperatorCall, Site


class PromotionFinder:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._names = {
            id(owner(tensor)): f"{module_name}.{name}".lstrip(".")
            for module_name, module in modules.items()
            for name, tensor in own_tensors(module)
            if tensor.dtype == torch.float64
        }
        # The site that widens the most values, and the model's own float64 tensor that it met.
        self.origin: Site | None = None
        self.source = ""
        self._widened = 0
        # Each site that reads or writes float64.
        self.sites: set[Site] = set()

    def see(self, call: OperatorCall, computes: bool) -> None:
        wide = [t for t in (*call.inputs, *call.outputs) if t.dtype == torch.float64 and t.dim()]
        if not computes or not wide:
            return
        self.sites.add(call.site)
        narrow = [t for t in call.inputs if t.is_floating_point() and t.dtype != torch.float64]
        widened = max((tensor.numel() for tensor in narrow), default=0)
        # Twice as many, so that of several sites alike the first is named: it causes the others.
        if call.outputs[0].dtype == torch.float64 and widened > 2 * self._widened:
            self.origin, self._widened = call.site, widened
            names = [self._names.get(id(owner(tensor)), "") for tensor in wide]
            self.source = max(names)
