"""The time of each operator and of the Python between them, adding up to the request's."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.worker.call import Call
from torchmedic.worker.profile import rates
from torchmedic.worker.profile.memory_tracker import MemoryTracker
from torchmedic.worker.profile.tracing import OperatorCall, OperatorTracer, Site, Subject

# The operator of a site that stands for a module's time outside torch's operators.
PYTHON = "python"

_MOST_CALLS = 25
_CALIBRATION_OPERATORS = 100
# Tracing an operator with many arguments, deep in a stack, costs up to this many trivial ones.
_MOST_OVERHEAD_FACTOR = 4.0
# However the overhead is estimated, a site keeps this share of the time that it was seen to take.
_LEAST_REAL_SHARE = 0.05
# Below this share of the request, the estimate of the overhead needs no untraced call to check it.
_NEGLIGIBLE_OVERHEAD = 0.03

Span = tuple[str, float, float]


@dataclass
class Cost:
    seconds: float = 0.0
    calls: int = 0
    faults: float = 0


@dataclass(frozen=True)
class Timings:
    """`costs` are in the order in which the sites first ran. `spans` are one middling call's."""

    costs: dict[Site, Cost]
    spans: list[Span]
    # What the cheapest call of an operator from Python takes on this machine.
    call_seconds: float

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs.values())

    def of(self, sites: Iterable[Site]) -> float:
        return sum(self.costs[site].seconds for site in sites if site in self.costs)


class Timer(OperatorTracer):
    """Charges each stretch of one call, and its page faults, to one site.

    It can follow `memory` too, off the clock, which spares a slow model a call for that alone.
    """

    def __init__(self, subject: Subject, memory: MemoryTracker | None = None) -> None:
        super().__init__(subject)
        self._memory = memory
        self.costs: defaultdict[Site, Cost] = defaultdict(Cost)
        self.spans: list[Span] = []
        self._start, self._since, self._faults = 0.0, 0.0, 0

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs.values())

    def _charge(self, site: Site) -> float:
        now, faults, cost = time.perf_counter(), rates.faults(), self.costs[site]
        cost.seconds += now - self._since
        cost.faults += faults - self._faults
        cost.calls += 1
        self._faults, self._since = faults, time.perf_counter()
        return now - self._start

    def on_request(self, request: Call) -> Any:
        self._faults = rates.faults()
        self._start = self._since = time.perf_counter()
        output = request.to(self.subject.model)
        self.spans.append(("", 0.0, self._charge(Site("", PYTHON, ""))))
        return output

    def on_module(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        start = self._charge(Site(self.running[-2], PYTHON, ""))
        try:
            return call.to(forward)
        finally:
            end = self._charge(Site(name, PYTHON, ""))
            if name:
                self.spans.append((name, start, end - start))

    def on_operator(self, site: Site, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._charge(Site(site.module, PYTHON, ""))
        try:
            result = function(*args, **kwargs)
        finally:
            self._charge(site)
        if self._memory:
            self._memory.add(OperatorCall(site, function, args, kwargs, result))
            self._since = time.perf_counter()
        return result


class _TrivialOperators(nn.Module):
    def forward(self, x: Tensor) -> None:
        for _ in range(_CALIBRATION_OPERATORS):
            x.add(x)


def time_once(subject: Subject, memory: MemoryTracker | None = None) -> Timer:
    timer = Timer(subject, memory)
    timer.trace()
    return timer


def _untraced(subject: Subject) -> float:
    request = subject.request.copy()
    return rates.once(lambda: request.to(subject.model))


def _calibrate(timer: Timer) -> tuple[float, dict[Site, float]]:
    """The time of a trivial operator, and what tracing added to each site if it adds as much."""
    trivial = Subject(_TrivialOperators(), Call((torch.zeros(1),), {}))
    traced = min((time_once(trivial) for _ in range(3)), key=lambda timer: timer.seconds)
    between = traced.costs[Site("", PYTHON, "")].seconds
    untraced = min(_untraced(trivial) for _ in range(3))
    within = max(0.0, traced.seconds - between - untraced)
    return untraced / _CALIBRATION_OPERATORS, {
        site: cost.calls * (between if site.operator == PYTHON else within) / _CALIBRATION_OPERATORS
        for site, cost in timer.costs.items()
    }


def time_operators(first: Timer, seconds: float, latency: float) -> Timings:
    """Medians over `first` and the further calls that fit in `seconds`.

    Untraced calls in between give the time of the request. What the traced ones took more is
    overhead, which is taken off each site by how often it ran.
    """
    subject, timers, start = first.subject, [first], time.perf_counter() - first.seconds
    call_seconds, overheads = _calibrate(first)
    untraced = []
    if 2 * latency < seconds or sum(overheads.values()) > _NEGLIGIBLE_OVERHEAD * first.seconds:
        untraced.append(_untraced(subject))
    while untraced and len(timers) < _MOST_CALLS:
        if (time.perf_counter() - start) * (1 + 1 / len(timers)) > seconds:
            break
        timers.append(time_once(subject))
        untraced.append(_untraced(subject))

    costs = _medians(timers)
    factor = 1.0
    if untraced:
        excess = sum(cost.seconds for cost in costs.values()) - statistics.median(untraced)
        factor = min(max(1.0, excess / (sum(overheads.values()) or 1)), _MOST_OVERHEAD_FACTOR)
    for site, cost in costs.items():
        real = cost.seconds - factor * overheads.get(site, 0)
        cost.seconds = max(real, _LEAST_REAL_SHARE * cost.seconds)
    if untraced:
        scale = statistics.median(untraced) / sum(cost.seconds for cost in costs.values())
        for cost in costs.values():
            cost.seconds *= scale
    timers.sort(key=lambda timer: timer.seconds)
    return Timings(costs, timers[len(timers) // 2].spans, call_seconds)


def _medians(timers: list[Timer]) -> dict[Site, Cost]:
    """A median passes over a call that was interrupted."""
    medians = {}
    for site in dict.fromkeys(site for timer in timers for site in timer.costs):
        costs = [timer.costs.get(site, Cost()) for timer in timers]
        if calls := statistics.median_high(cost.calls for cost in costs):
            seconds = statistics.median(cost.seconds for cost in costs)
            medians[site] = Cost(seconds, calls, statistics.median(cost.faults for cost in costs))
    return medians
