"""Attention that is written out: a product, a softmax of it, and a product with the result."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.records.observation import Attention
from torchmedic.worker.profile.timer import Timings
from torchmedic.worker.profile.tracing import OperatorCall, Site

_PRODUCTS = {"matmul", "bmm", "mm", "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "special_softmax"}
# What may come between the products, besides views and pointwise operators.
_STEPS = {"to", "_to_copy", "type_as", "contiguous", "clone", "reshape", "flatten", "where"}
_STEPS |= {"masked_fill", "amax", "max", "sum", "nan_to_num", "exp", "div"} | _SOFTMAXES


class _Stage(IntEnum):
    SCORES = 0
    # A softmax by hand takes two steps: exp, and a division by the sum.
    EXPONENTIALS = 1
    WEIGHTS = 2


@dataclass(eq=False)
class AttentionSteps:
    """The operators from the first product to the second."""

    first: Site
    size: int
    sites: set[Site]
    softmax: Site | None = None
    # The calls themselves, with all their tensors, where they are being recorded.
    calls: list[OperatorCall] = field(default_factory=list)


class AttentionFinder:
    """With `record`, it keeps the calls of the chains that start at that site."""

    def __init__(self, record: Site | None = None) -> None:
        self.found: list[AttentionSteps] = []
        self._record = record
        # For each tensor between the products, its chain and its stage.
        self._labels = WeakIdKeyDictionary()

    def see(self, call: OperatorCall, computes: bool) -> None:
        if not call.is_plain:
            return
        marked: list[Any]
        marked = [(t, *self._labels[t]) for t in call.inputs if t in self._labels]
        if call.name in _PRODUCTS:
            for tensor, chain, stage in marked:
                if stage == _Stage.WEIGHTS and tensor.numel() == chain.size:
                    self._extend(chain, call)
                    if chain not in self.found[-1:]:
                        self.found.append(chain)
                    return
            chain = AttentionSteps(call.site, call.outputs[0].numel(), set())
            self._extend(chain, call)
            self._labels[call.outputs[0]] = chain, _Stage.SCORES
        elif marked and (not computes or _is_step(call)):
            _, chain, stage = max(marked, key=lambda entry: entry[2])
            name = call.name.removesuffix("_")
            if name == "exp" and stage == _Stage.SCORES:
                stage = _Stage.EXPONENTIALS
            elif name in _SOFTMAXES or (
                name == "div" and stage == _Stage.EXPONENTIALS and len(marked) == 2
            ):
                stage, chain.softmax = _Stage.WEIGHTS, call.site
            self._extend(chain, call)
            self._labels[call.outputs[0]] = chain, stage

    def _extend(self, chain: AttentionSteps, call: OperatorCall) -> None:
        chain.sites.add(call.site)
        if chain.first == self._record:
            chain.calls.append(call)

    def forget_returned(self, outputs: list[torch.Tensor]) -> None:
        """A fused kernel gives no weights, so it is no cure where the model returns them."""
        returned = {self._labels[tensor][0] for tensor in outputs if tensor in self._labels}
        self.found = [chain for chain in self.found if chain not in returned]

    def by_line(self, timings: Timings) -> list[list[AttentionSteps]]:
        """The chains that share the line of their softmax, with the costliest of each first."""
        groups: defaultdict[str, list[AttentionSteps]] = defaultdict(list)
        for chain in sorted(self.found, key=lambda chain: -timings.of(chain.sites)):
            assert chain.softmax
            groups[chain.softmax.line].append(chain)
        return list(groups.values())


def _is_step(call: OperatorCall) -> bool:
    return call.name.removesuffix("_") in _STEPS or call.has_tag(torch.Tag.pointwise)


def describe(
    chains: list[AttentionSteps], timings: Timings, modules: Mapping[str, nn.Module]
) -> Attention:
    assert chains[0].softmax
    module, _, line = chains[0].softmax
    seconds = timings.of({site for chain in chains for site in chain.sites})
    count = len({chain.first.module for chain in chains})
    builtin = isinstance(modules.get(module), nn.MultiheadAttention)
    return Attention(module, line, seconds, count, builtin)
