"""The inputs of the accuracy check: the user's own requests, and the probes added to them."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from torchmedic.calls.difference import dense, largest
from torchmedic.calls.trees import tensors
from torchmedic.records.protocol.verify import PlannedProbe, PlanProbes, ProbeInput, ProbePlan
from torchmedic.worker.call import Call, Requests, count_elements
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.padding import find_padding_id, pad, padded_share
from torchmedic.worker.load.requests import Drawn, Given
from torchmedic.worker.state import State
from torchmedic.worker.verify.unequal import unequal_shapes
from torchmedic.workloads.replay import pick

# Each costs a file and two round trips, however quick the model is.
_MOST_REAL_CALLS = 1000


def make_call(requests: Requests, model: nn.Module, probe: ProbeInput) -> Call:
    if probe.request is not None:
        return requests.get(probe.request)
    if probe.shapes is not None:
        assert isinstance(requests, Drawn)
        return requests.at(probe.shapes, probe.kind)
    if probe.kind == "padded":
        call = requests.own(probe.size)
        return pad(model, call, probe.padding_id) or call
    return requests.probe(probe.kind, probe.size)


@handles(PlanProbes)
def plan_probes(state: State) -> ProbePlan:
    """The first two are small, and differ as much as they can: a search checks only those."""
    requests, model = state.requests, state.original
    own = "data" if requests.has_data else "random"
    small, typical = requests.own("small"), requests.own("typical")
    padding_id = find_padding_id(model, small)
    extremes: list[ProbeInput] = [ProbeInput(own)]
    ordinary: list[ProbeInput] = []
    if isinstance(requests, Given) and len(requests.calls) > 1:
        extremes, ordinary = _real_calls(requests, model, padding_id)
    elif isinstance(requests, Drawn) and requests.varying:
        extremes.append(ProbeInput(own, "large"))
        extremes += [ProbeInput(own, "unequal", shapes=s) for s in unequal_shapes(requests)]
        extremes.append(ProbeInput(own, "odd"))

    early = [ProbeInput("padded", "typical")] if pad(model, typical, padding_id) else []
    late = []
    if any(tensor.is_floating_point() for tensor in tensors(small)):
        early.append(ProbeInput("flat"))
        late = [ProbeInput(kind) for kind in ("random", "offset") if kind != own]
    elif not requests.has_data:
        late = [ProbeInput("random", "typical")]

    def planned(probe: ProbeInput, is_ordinary: bool = False) -> PlannedProbe:
        probe = replace(probe, padding_id=padding_id)
        if probe.shapes:
            elements = sum(map(math.prod, probe.shapes))
        elif isinstance(requests, Given) and probe.request is not None:
            elements = count_elements(requests.calls[probe.request])
        else:
            elements = count_elements(make_call(requests, model, probe))
        return PlannedProbe(probe, elements / max(1, count_elements(typical)), is_ordinary)

    probes = [planned(probe) for probe in (extremes[0], *early, *extremes[1:])]
    probes += [planned(probe, is_ordinary=True) for probe in ordinary]
    probes += [planned(probe) for probe in late]
    return ProbePlan(probes, len(requests.calls) if isinstance(requests, Given) else 0)


def _real_calls(
    requests: Given, model: nn.Module, padding_id: int | None
) -> tuple[list[ProbeInput], list[ProbeInput]]:
    """The extremes among the user's requests, and the others in a random order."""
    extremes: dict[int, ProbeInput] = {}
    for index, size in _extremes(requests, model, padding_id):
        extremes.setdefault(index, ProbeInput("data", size, index))
    others = [index for index in range(len(requests.calls)) if index not in extremes]
    random.Random(requests.seed).shuffle(others)
    del others[max(0, _MOST_REAL_CALLS - len(extremes)) :]
    return list(extremes.values()), [ProbeInput("data", "typical", index) for index in others]


def _extremes(
    requests: Given, model: nn.Module, padding_id: int | None
) -> Iterator[tuple[int, str]]:
    """Requests by their index and size: the extremes in size, in padding and in value."""
    calls = requests.calls
    by_size = sorted(range(len(calls)), key=lambda index: count_elements(calls[index]))
    counts = [count_elements(calls[index]) for index in by_size]
    for size in ("small", "large", "odd") if requests.varying else ("small",):
        yield by_size[pick(counts, size)], size

    def padding(call: Call) -> float:
        return padded_share(model, call, padding_id)

    def magnitude(call: Call) -> float:
        floats = [dense(tensor) for tensor in tensors(call) if tensor.is_floating_point()]
        found = max(map(largest, floats), default=0.0)
        return math.inf if math.isnan(found) else found

    for measure in padding, magnitude:
        values = [measure(call) for call in calls]
        if min(values) < max(values):
            yield values.index(max(values)), "typical"
            yield values.index(min(values)), "typical"
