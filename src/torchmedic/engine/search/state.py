"""The search's state: the best variant so far, the time left, and what was decided."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.engine.measure.early_stopping import PATIENCE
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.search.budget import LATER_SETUPS, Costs
from torchmedic.engine.search.space import setup_time
from torchmedic.records import noise, stats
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

    def reversed(self) -> "Step":
        return Step(self.new, self.old, self.timing.reversed())

    @property
    def uncached(self) -> float:
        """The bytes that a memory setting keeps from piling up in the heap, if it is most.

        Cached kernels fragment the heap only over more requests than a slow model's benchmark has
        time for, but they are counted exactly after a few.
        """
        before, after = self.old.value("live_growth"), self.new.value("live_growth")
        differing = {name for name, _ in self.old.knobs.items() ^ self.new.knobs.items()}
        knobs = [get_knob(name) for name in differing]
        if any(knob.changes_numbers or knob.group != "memory" for knob in knobs):
            return 0
        if before is None or after is None or before - after <= max(noise.HEAP_NOISE, before / 2):
            return 0
        return before - after

    def figures(self) -> dict[str, Any]:
        return vars(self.timing) | {"saved": saving(self.old, self.new), "uncached": self.uncached}


class SearchState:
    def __init__(self, costs: Costs, workload: Workload, start: Variant, deadline: float) -> None:
        self.session, self.info, self.goal = costs.session, costs.info, costs.goal
        self.costs, self.workload, self.deadline = costs, workload, deadline
        self.start = self.best = start
        # The speed-up of `best` so far: only an estimate, and never reported.
        self.speedup = 1.0
        self.rejected: list[Rejection] = []
        # What each knob of `best` adds to the others.
        self.contributions: list[dict[str, Any]] = []
        # Set where --min-score judges the lossy variants.
        self.precision_search: PrecisionSearch | None = None

    def left(self) -> float:
        return self.deadline - self.session.clock() - LATER_SETUPS * setup_time(self.best.knobs)

    def cost(self, change: Knobs) -> float:
        """Of timing `change` on top of the best so far."""
        return self.costs.trial(change, self.speedup) + setup_time(self.best.knobs)

    def chosen(self) -> Knobs:
        return self.best.without(*self.start.knobs).knobs

    def move_to(self, variant: Variant, speedup: float) -> None:
        self.best, self.speedup = variant, self.speedup * speedup
        self.contributions = []

    def measure(
        self, variants: Sequence[Variant], effort: float = 1
    ) -> tuple[Result, list[Result]]:
        """Interleave the best so far with `variants`, for `effort` times the usual time."""
        session, workers = self.session, len(variants) + 1
        each = max(self.costs.timing, _SHARE_OF_A_WORKER * self.left())
        seconds = effort * min(each * workers, _SHARE_OF_A_BENCHMARK * self.left() / PATIENCE)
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
        self.costs.fork = min(self.costs.fork, (session.clock() - began - timed) / workers)
        return best, others

    def step(self, old: Result, new: Result) -> Step | None:
        """None if either failed."""
        if old.status != "ok" or new.status != "ok":
            return None
        blocks = list(zip(old.samples["blocks"][0], new.samples["blocks"][0], strict=False))
        return Step(old, new, stats.estimate(old.id, new.id, blocks, self.info.varying))

    def improves(self, step: Step, faster: Callable[[Comparison], bool], headroom: float) -> bool:
        """As `Goal.prefers`, but a heap that stops growing for free counts too."""
        if self.goal.prefers(step.old, step.new, step.timing, faster(step.timing), headroom):
            return True
        return step.uncached > 0 and self.goal.fits(step.new) and not noise.costs_time(step.timing)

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

    def was_rejected(self, change: Knobs) -> bool:
        return any(entry["knobs"] == active(change) for entry in self.rejected)
