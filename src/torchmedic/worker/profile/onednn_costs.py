"""What oneDNN spends besides computing: on reordering tensors, and on building kernels."""

import functools
import statistics
import time
from collections.abc import Iterable, Iterator

from torch import nn

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import KernelBuilds
from torchmedic.worker.call import Call, Requests
from torchmedic.worker.profile import onednn_log, rates
from torchmedic.worker.profile.onednn_log import Event

_MOST_CALLS = 12
_MOST_DRAWS = 100
# A request that is this many times the typical one's size would take too long.
_MOST_GROWTH = 4

# What oneDNN logged during one call, and the seconds of that call.
LoggedCall = tuple[list[Event], float]


def log_calls(model: nn.Module, calls: Iterable[Call], seconds: float) -> list[LoggedCall]:
    logged: list[LoggedCall] = []
    deadline = time.perf_counter() + seconds
    with onednn_log.listening() as events:
        for call in calls:
            took = rates.once(functools.partial(call.copy().to, model))
            logged.append((events(), took))
            if len(logged) == _MOST_CALLS or time.perf_counter() + took > deadline:
                break
    return logged


def reorders(logged: list[LoggedCall]) -> tuple[int, float]:
    """How many reorders a middling call makes, and their share of its time."""
    found = []
    for events, seconds in logged:
        times = [e.seconds for e in events if (e.action, e.primitive) == ("exec", "reorder")]
        found.append((sum(times) / seconds, len(times)))
    share, count = statistics.median_low(found)
    return count, share


def kernel_builds(logged: list[LoggedCall]) -> KernelBuilds | None:
    """Each of the calls must have had a new shape."""
    if not logged:
        return None
    rows = []
    for events, seconds in logged:
        built = [event.seconds for event in events if event.action == "create:cache_miss"]
        rows.append((len(built), sum(built), sum(built) / seconds))
    return KernelBuilds(*map(statistics.median, zip(*rows, strict=True)))


def new_shapes(requests: Requests, typical: Call) -> Iterator[Call]:
    seen = {tuple(tensor.shape for tensor in tensors(typical))}
    most = _MOST_GROWTH * sum(tensor.numel() for tensor in tensors(typical))
    for call in map(requests.get, range(_MOST_DRAWS)):
        shapes = tuple(tensor.shape for tensor in tensors(call))
        if shapes not in seen and sum(shape.numel() for shape in shapes) <= most:
            seen.add(shapes)
            yield call
