"""Where float64 creeps into a model that works in a narrower type."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from torchmedic.kernels.sparse import own_tensors
from torchmedic.records.observation import Promotion
from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.timer import Timings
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

    def found(self, timings: Timings) -> Promotion | None:
        if self.origin is None:
            return None
        module, operator, line = self.origin
        return Promotion(module, line, timings.of(self.sites), operator, self.source)


def in_float32(call: OperatorCall) -> Iterator[Candidate]:
    narrowed = {id(t): t.float() for t in call.inputs if t.dtype == torch.float64}

    def cured() -> object:
        return call.repeat(lambda tensor: narrowed.get(id(tensor), tensor))

    if narrowed and not call.in_place:
        yield Candidate(f"{call.name} in float32", call.repeat, cured)
