"""A `cat` that extends its own earlier result, and so copies all of it again at each step."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.cures.recording import Experiment
from torchmedic.worker.profile.timer import Cost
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


class GrowingCat(Experiment):
    """Follows one tensor as it grows, and writes the same pieces into room that is made once."""

    def __init__(self, site: Site, cost: Cost) -> None:
        self._site, self._cost, self._dim = site, cost, 0
        self._steps: list[list[Tensor]] = []
        self._last: Tensor | None = None

    def see_operator(self, call: OperatorCall) -> None:
        if call.site != self._site:
            return
        if self._last is None:
            self._dim = call.args[1] if call.args[1:] else 0
            self._steps.append(call.inputs)
        elif call.inputs[0] is self._last:
            self._steps.append(call.inputs[1:])
        else:
            return
        self._last = call.outputs[0]
        self.in_model = self._cost.seconds * len(self._steps) / self._cost.calls

    def candidates(self) -> Iterator[Candidate]:
        assert self._last is not None
        last, dim, steps = self._last, self._dim, self._steps

        def original() -> Tensor:
            grown = torch.cat(steps[0], dim)
            for pieces in steps[1:]:
                grown = torch.cat([grown, *pieces], dim)
            return grown

        def cured() -> Tensor:
            room, end = torch.empty_like(last), 0
            for piece in (piece for pieces in steps for piece in pieces if piece.numel()):
                room.narrow(dim, end, piece.shape[dim]).copy_(piece)
                end += piece.shape[dim]
            return room

        change = "allocate the full length once, and write each step into its slice"
        yield Candidate(change, original, cured)
