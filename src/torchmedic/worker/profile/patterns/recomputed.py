"""Weights that each call computes from other weights, with no part of the request in them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.records.observation import RecomputedWeights
from torchmedic.runtime.parametrizations import describe
from torchmedic.worker.profile import flops
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.timer import Timings
from torchmedic.worker.profile.tracing import OperatorCall, Site


class _Constant(NamedTuple):
    """Memory that owes nothing to the request, and the operators that filled it."""

    sites: frozenset[Site]
    from_weights: bool


class RecomputedFinder:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._constants = WeakIdKeyDictionary()
        for weight in weights:
            self._constants[owner(weight)] = _Constant(frozenset(), from_weights=True)
        # For each site that uses such a weight, the sites that computed it.
        self._users: defaultdict[Site, set[Site]] = defaultdict(set)

    def see(self, call: OperatorCall, computes: bool) -> None:
        if not computes:
            return
        # `type_as` and its like read nothing but the type of their second argument.
        inputs = call.inputs[:1] if call.name.endswith("_as") else call.inputs
        labels = [self._constants.get(owner(tensor)) for tensor in inputs]
        known: list[_Constant] = [label for label in labels if label]
        if len(known) == len(labels) and not call.has_tag(torch.Tag.nondeterministic_seeded):
            sites = frozenset({call.site}.union(*(label.sites for label in known)))
            for output in call.outputs:
                from_weights = any(label.from_weights for label in known)
                self._constants[owner(output)] = _Constant(sites, from_weights)
            return
        self._constants.pop(owner(call.outputs[0]), None)  # It may have been written in place.
        if flops.takes_weights(call.name):
            for label in known:
                if label.from_weights and label.sites:
                    self._users[call.site] |= label.sites

    def found(self, timings: Timings, modules: Mapping[str, nn.Module]) -> list[RecomputedWeights]:
        """One entry for each of torch's methods, and one for the model's own code."""
        groups: defaultdict[str, list[Site]] = defaultdict(list)
        for user in self._users:
            groups[_method(user.module, modules)].append(user)
        found = []
        for method, users in groups.items():
            user = max(users, key=lambda user: timings.of(self._users[user]))
            worst = max(self._users[user], key=lambda site: timings.of({site}))
            sites = set().union(*(self._users[each] for each in users))
            names = {each.module for each in users}
            # torch runs a parametrization through modules of its own, whose Python is lost too.
            inside = tuple(f"{name}.parametrizations.".lstrip(".") for name in names)
            sites |= {site for site in timings.costs if site.module.startswith(inside)}
            if seconds := timings.of(sites):
                found.append(
                    RecomputedWeights(user.module, worst.line, seconds, len(names), method)
                )
        return found


def _method(name: str, modules: Mapping[str, nn.Module]) -> str:
    return describe(modules[name]) if name in modules else ""
