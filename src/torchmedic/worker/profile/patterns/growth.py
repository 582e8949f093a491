"""A `cat` that extends its own earlier result, and so copies all of it again at each step."""

from collections import Counter

from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.worker.profile.tracing import OperatorCall, Site

_CATS = {"cat", "concat", "concatenate"}
# A few rounds are a design, as in a dense block. More are a loop that grows a tensor.
_LEAST_STEPS = 6


class GrowthFinder:
    def __init__(self) -> None:
        self._steps: Counter[Site] = Counter()
        self._made_at = WeakIdKeyDictionary()

    def see(self, call: OperatorCall, computes: bool) -> None:
        if call.name in _CATS:
            if self._made_at.get(call.inputs[0]) == call.site:
                self._steps[call.site] += 1
            self._made_at[call.outputs[0]] = call.site

    def grows(self, site: Site) -> bool:
        return self._steps[site] >= _LEAST_STEPS
