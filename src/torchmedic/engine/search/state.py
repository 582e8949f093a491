"""The search's state: the best variant so far, the time left, and what was decided."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.engine.measure.early_stopping import PATIENCE
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.search.budget import LATER_SETUPS, Costs
from torchmedic.engine.search.space import setup_time
from torchmedic.records import stats
from torchmedic.records.goal import saving
from torchmedic.records.run import Comparison, Knobs, Result, Variant, format_knobs
from torchmedic.records.summary import Rejection, RejectionCode
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# The most of the search's remaining time that one benchmark may take.
_SHARE_OF_A_BENCHMARK = 0.25
# Time to spare buys each worker more timing, and so tells smaller gains from noise.
_SHARE_OF_A_WORKER = 0.015


def rejection(
    knobs: Knobs, code: RejectionCode, reason: str, timing: Comparison | None = None
) -> Rejection:
    entry = Rejection(knobs=knobs, reason_code=code, reason=reason)
    if timing:
        entry |= {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
    return entry


@dataclass(frozen=True)
class Step:
    """From one result of a benchmark to another."""

    old: Result
    new: Result
    timing: Comparison

    def figures(self) -> dict[str, Any]:
        return vars(self.timing) | {"saved": saving(self.old, self.new)}


class SearchState:
    def __init__(self, costs: Costs, workload: Workload, start: Variant, deadline: float) -> None:
        self.session, self.info, self.goal = costs.session, costs.info, costs.goal
        self.costs, self.workload, self.deadline = costs, workload, deadline
        self.start = start
        # Each variant that has beaten the best of its time. The last is the best.
        self.history = [start]
        # The speed-up of `best` so far: only an estimate, and never reported.
        self.speedup = 1.0
        self.rejected: list[Rejection] = []
        self.untried: list[Knobs] = []
        # What each accepted change added to those before it.
        self.contributions: list[dict[str, Any]] = []
        # Set where --min-score judges the lossy variants.
        self.scores: PrecisionSearch | None = None

    @property
    def best(self) -> Variant:
        return self.history[-1]

    def left(self) -> float:
        return self.deadline - self.session.clock() - LATER_SETUPS * setup_time(self.best.knobs)

    def cost(self, change: Knobs) -> float:
        """Of timing `change` on top of the best so far."""
        return self.costs.trial(change, self.speedup) + setup_time(self.best.knobs)

    def move_to(self, variant: Variant, change: Knobs, step: Step | None) -> None:
        logger.info("accepted %s: %s", format_knobs(change), step.timing if step else "untimed")
        self.history.append(variant)
        if step:
            self.speedup *= step.timing.speedup
            self.contributions += [{"knob": name} | step.figures() for name in active(change)]

    def measure(self, variants: Sequence[Variant]) -> tuple[Result, list[Result]]:
        """Interleave the best so far with `variants`."""
        session, workers = self.session, len(variants) + 1
        each = max(self.costs.timing, _SHARE_OF_A_WORKER * self.left())
        seconds = min(each * workers, _SHARE_OF_A_BENCHMARK * self.left() / PATIENCE)
        schedule = Schedule("search", seconds, early_stopping=True)
        if self.goal.weighs_memory:
            # A fork's resident memory is not a real process's, and growth needs many requests.
            schedule = Schedule(
                "search",
                PATIENCE * seconds,
                fresh=True,
                requests=session.settings.requests,
                early_stopping=True,
                largest=self.goal.max_memory is not None,
            )
        began = session.clock()
        best, *others = benchmark(
            session, self.workload, self.info, [self.best, *variants], schedule
        )
        timed = sum(sum(map(sum, result.samples.get("blocks", []))) for result in (best, *others))
        each = (session.clock() - began - timed) / workers
        # Else torch's import or a runtime's set-up may be part of it.
        is_plain = not schedule.fresh and all(map(self._starts_like_the_first, variants))
        self.costs.fork = each if is_plain else min(self.costs.fork, each)
        return best, others

    def _starts_like_the_first(self, variant: Variant) -> bool:
        return self.costs.trial(variant.without(*self.start.knobs).knobs) == self.costs.trial({})

    def step(self, old: Result, new: Result) -> Step | None:
        """None if either failed."""
        if old.status != "ok" or new.status != "ok":
            return None
        blocks = list(zip(old.samples["blocks"][0], new.samples["blocks"][0], strict=False))
        return Step(old, new, stats.estimate(old.id, new.id, blocks, self.info.varying))

    def improves(self, step: Step, faster: bool, lead: float = 1.0) -> bool:
        """`lead` is the speed-up that the step's old side has over the best so far."""
        return self.goal.prefers(step.old, step.new, step.timing, faster, self.speedup * lead)

    def reject(
        self, change: Knobs, code: RejectionCode, reason: str, timing: Comparison | None = None
    ) -> None:
        """The latest reason for a change is the one that stands."""
        knobs = active(change)
        logger.info(
            "rejected %s: %s%s", format_knobs(knobs), reason, f"; {timing}" if timing else ""
        )
        self.rejected[:] = [entry for entry in self.rejected if entry["knobs"] != knobs]
        self.rejected.append(rejection(knobs, code, reason, timing))

    def reject_failed(self, change: Knobs, result: Result) -> None:
        if result.reason_code == "out-of-budget":
            self.untried.append(active(change))
        else:
            code: RejectionCode = "no-effect" if result.details.get("knob") else "failed"
            self.reject(change, code, result.reason or "")

    def was_rejected(self, change: Knobs) -> bool:
        return any(entry["knobs"] == active(change) for entry in self.rejected)
