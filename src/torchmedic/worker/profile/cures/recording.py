"""Records the tensors that cures need, in one call that stops as soon as they all have them."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from torchmedic.records.observation import Cure
from torchmedic.worker.call import Call, Enough
from torchmedic.worker.profile.cures.compare import Candidate, compare
from torchmedic.worker.profile.tracing import OperatorCall, OperatorTracer, Site, Subject

Offer = Callable[[OperatorCall], Iterable[Candidate]]


class Experiment:
    """One suspected cause. A subclass records what it needs, and then offers its candidates."""

    # Whether it has recorded all that it needs.
    ready = False
    # The fastest candidate that gives the same result; else one that does not, if any ran.
    cure: Cure | None = None
    # What the recorded code takes within the model, where that is known.
    in_model = math.inf

    def see_operator(self, call: OperatorCall) -> None:
        pass

    def see_module(self, name: str, call: Call) -> None:
        pass

    def candidates(self) -> Iterable[Candidate]:
        raise NotImplementedError


class _Recorder(OperatorTracer):
    def __init__(self, subject: Subject, experiments: Sequence[Experiment]) -> None:
        super().__init__(subject)
        self._experiments = experiments

    def _waiting(self) -> list[Experiment]:
        return [experiment for experiment in self._experiments if not experiment.ready]

    def on_module(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        if not self._waiting():
            raise Enough
        for experiment in self._waiting():
            experiment.see_module(name, call)
        return call.to(forward)

    def on_operator(self, site: Site, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = OperatorCall(site, function, args, kwargs, function(*args, **kwargs))
        for experiment in self._waiting() if call.outputs else ():
            experiment.see_operator(call)
        return call.result


def run_experiments(subject: Subject, experiments: Sequence[Experiment], seconds: float) -> None:
    """Set each one's `cure`. The model may be left in the middle of a call, so do this last."""
    if not experiments:
        return
    with suppress(Enough):
        _Recorder(subject, experiments).trace()
    each = seconds / len(experiments) / 2
    for experiment in experiments:
        cures = []
        # A candidate is a guess, and torch or the user's module may refuse it in any way.
        with suppress(Exception):
            for candidate in experiment.candidates():
                with suppress(Exception):
                    cures.append(compare(candidate, each, experiment.in_model))
        experiment.cure = max(cures, key=lambda cure: (cure.equal, cure.speedup), default=None)


class OneOperator(Experiment):
    """Records the first call at `site` that has `size` bytes, and asks `offer` for cures."""

    def __init__(self, site: Site, size: int, in_model: float, offer: Offer) -> None:
        self._site, self._size, self.in_model, self._offer = site, size, in_model, offer
        self._call: OperatorCall | None = None

    def see_operator(self, call: OperatorCall) -> None:
        if call.site == self._site and call.size >= self._size:
            self._call, self.ready = call, True

    def candidates(self) -> Iterable[Candidate]:
        return self._offer(self._call) if self._call else []
