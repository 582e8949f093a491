"""Many tiny operators, the loop that calls them, and whether its rounds need each other."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import TinyOperators
from torchmedic.worker.call import Call
from torchmedic.worker.profile.batches import across
from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.cures.recording import Experiment
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.timer import PYTHON, Timings
from torchmedic.worker.profile.tracing import OperatorCall, Site

# An operator that is over within this many of the cheapest calls spends much of that on set-up.
_TINY_CALLS = 30
# A site that runs this often in one request is in a loop.
LEAST_REPEATS = 8
# A recurrence also has steps that need no earlier round, such as the product of its input.
_MOST_DEPENDENT_SHARE = 0.4


@dataclass(frozen=True)
class Loop:
    tiny: TinyOperators
    # The outermost module that each round calls, if there is one.
    body: str | None


class LoopFinder:
    def __init__(self) -> None:
        self._module_calls: Counter[str] = Counter()
        # For each module, the module that calls it and the line of that call.
        self._callers: dict[str, tuple[str, str]] = {}
        # For each tensor's memory, how many operators in a row it took to compute.
        self._depths = WeakIdKeyDictionary()
        self._last_depths: dict[Site, int] = {}
        # How often a site's result came later in such a row than its result before.
        self._deepened: Counter[Site] = Counter()
        self._seen: Counter[Site] = Counter()

    def enter(self, module: str, caller: str, line: str) -> None:
        self._module_calls[module] += 1
        self._callers[module] = caller, line

    def see(self, call: OperatorCall, computes: bool) -> None:
        if not computes:
            return
        depth = 1 + max((self._depths.get(owner(tensor), 0) for tensor in call.inputs), default=0)
        for output in call.outputs:
            self._depths[owner(output)] = depth
        # One line may call an operator twice in a round, so only a new record counts.
        self._seen[call.site] += 1
        if depth > self._last_depths.get(call.site, 0):
            self._last_depths[call.site] = depth
            self._deepened[call.site] += 1

    def found(self, timings: Timings) -> Loop | None:
        costs, limit = timings.costs, _TINY_CALLS * timings.call_seconds
        python = {site for site in costs if site.operator == PYTHON}
        tiny = {s for s, cost in costs.items() if cost.seconds < limit * cost.calls} - python
        if not tiny:
            return None
        operators = sum(costs[site].calls for site in tiny)
        # Python that takes longer than this is doing work of its own, or waiting.
        seconds = timings.of(tiny) + min(timings.of(python), operators * limit)
        looped = {site for site in tiny if costs[site].calls >= LEAST_REPEATS}
        if 2 * sum(costs[site].calls for site in looped) < operators:
            worst = max(tiny, key=lambda site: costs[site].seconds)
            return Loop(TinyOperators(worst.module, worst.line, seconds, operators), None)

        worst = max(looped, key=lambda site: costs[site].seconds)
        module, line, body = worst.module, worst.line, None
        repeats = min(costs[site].calls for site in looped if site.module == module)
        climbed = set()
        while module and module not in climbed and self._module_calls[module] >= LEAST_REPEATS:
            climbed.add(module)
            body, repeats = module, self._module_calls[module]
            module, line = self._callers[module]
        computing = looped & self._seen.keys()
        dependent = {site for site in computing if self._needs_earlier_rounds(site)}
        independent = timings.of(dependent) <= _MOST_DEPENDENT_SHARE * timings.of(computing)
        return Loop(TinyOperators(module, line, seconds, operators, repeats, independent), body)

    def _needs_earlier_rounds(self, site: Site) -> bool:
        return self._deepened[site] >= min(LEAST_REPEATS, self._seen[site]) - 1 > 0


class Batching(Experiment):
    """Calls a module once on all the inputs that a loop gave it one at a time."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._module = name, module
        self._calls: list[Call] = []

    def see_module(self, name: str, call: Call) -> None:
        if name == self._name:
            self._calls.append(call)

    def candidates(self) -> Iterator[Candidate]:
        # A sample may or may not have a batch dimension of its own.
        yield self._candidate(torch.cat)
        yield self._candidate(torch.stack)

    def _candidate(self, join: Callable[..., Tensor]) -> Candidate:
        def original() -> list[Tensor]:
            outputs = (tensors(call.to(self._module)) for call in self._calls)
            return [join(column) for column in zip(*outputs, strict=True)]

        def cured() -> list[Tensor]:
            batch = across(lambda v: join(v) if isinstance(v[0], Tensor) else v[0], self._calls)
            return tensors(batch.to(self._module))

        change = f"call module {self._name} once, on the torch.{join.__name__} of its inputs"
        return Candidate(change, original, cured)
