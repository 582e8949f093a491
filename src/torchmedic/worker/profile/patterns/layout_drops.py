"""Where a channels-last tensor loses its layout, so that the next conv has to restore it."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.calls import layout
from torchmedic.worker.profile import flops, rates
from torchmedic.worker.profile.tracing import OperatorCall


class LayoutDrops:
    def __init__(self) -> None:
        # For each module that dropped channels-last, the shapes that convs then got.
        self._shapes: defaultdict[str, list[torch.Size]] = defaultdict(list)
        # For each tensor, the module in which it or its ancestors last were channels-last.
        self._dropped_by = WeakIdKeyDictionary()

    def see(self, call: OperatorCall, computes: bool) -> None:
        output, inputs = call.outputs[0], call.inputs
        if not call.is_plain:
            return
        if flops.is_conv(call.name) and (pair := flops.operands(call.name, call.args)):
            x = pair[0]
            if x in self._dropped_by and _is_plainly_contiguous(x):
                self._shapes[self._dropped_by[x]].append(x.shape)
        elif layout.is_channels_last(output):
            return
        elif any(layout.is_channels_last(t) and not t.requires_grad for t in inputs):
            self._dropped_by[output] = call.site.module
        elif earlier := [self._dropped_by[t] for t in inputs if t in self._dropped_by]:
            self._dropped_by[output] = earlier[0]

    def seconds(self) -> dict[str, float]:
        """For each module that drops the layout, the time that restoring it takes."""
        return {name: sum(map(_time_to_restore, shapes)) for name, shapes in self._shapes.items()}


def _is_plainly_contiguous(x: Tensor) -> bool:
    return x.dim() in layout.FORMATS and x.is_contiguous() and not x.movedim(1, -1).is_contiguous()


def _time_to_restore(shape: torch.Size) -> float:
    tensor, form = torch.zeros(shape), layout.FORMATS[len(shape)]
    return min(rates.once(lambda: tensor.contiguous(memory_format=form)) for _ in range(2))
