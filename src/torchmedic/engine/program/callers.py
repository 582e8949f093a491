"""From how many threads and processes a recorded program calls a model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torchmedic.engine.program.timeline import covered
from torchmedic.engine.settings import MAX_CALLERS
from torchmedic.records.recording import RecordedCall, RecordedModel


class Load(NamedTuple):
    # Within one process.
    callers: int
    at_once: int
    # The processes that are in the model at the same time.
    workers: int


def _busy(calls: Sequence[RecordedCall]) -> float:
    return covered((call.start, call.seconds + call.overhead) for call in calls)


def _callers(calls: Sequence[RecordedCall]) -> int:
    """A server may start a thread for each request. Only those that live together count."""
    return min(len({call.thread for call in calls}), max(call.live_threads for call in calls))


def load_of(model: RecordedModel) -> Load:
    """`at_once` and `workers` are means over the time in which any call ran."""
    by_process = defaultdict(list)
    for call in model.calls:
        by_process[call.process].append(call)
    callers = min(MAX_CALLERS, max(map(_callers, by_process.values())))
    busy = sum(map(_busy, by_process.values()))
    in_calls = sum(call.seconds for call in model.calls)
    at_once = min(callers, max(1, round(in_calls / busy)))
    return Load(callers, at_once, round(busy / _busy(model.calls)))
