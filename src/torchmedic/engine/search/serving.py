"""The doctor for a service: which split of the cores into workers and threads serves best."""

import math
from dataclasses import dataclass, replace
from functools import partial

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import format_size
from torchmedic.engine.measure.contenders import WorkerGroup
from torchmedic.engine.measure.interleave import interleave
from torchmedic.engine.measure.schedule import MIN_ROUNDS, Schedule
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records.run import Knobs, Variant
from torchmedic.workloads.workload import Workload

_MOST_SPLITS = 5


@dataclass(frozen=True)
class Setup:
    variant: Variant
    workers: int


def splits(cores: int) -> list[tuple[int, int]]:
    """Workers and threads that fill the cores, from the most workers to one."""
    exact = [threads for threads in range(1, cores + 1) if cores % threads == 0]
    counts = exact if len(exact) > 2 or cores < 4 else [1, 2, cores]
    counts = [*counts[:-1][: _MOST_SPLITS - 1], cores]
    return [(cores // threads, threads) for threads in counts]


class Service:
    """`workers` is the user's set-up. Only the goal `throughput` may change it."""

    def __init__(self, costs: Costs, workload: Workload, workers: int) -> None:
        session, info, goal = costs.session, costs.info, costs.goal
        self.session, self.workload, self.info = session, workload, info
        self.costs, self.goal, self.workers = costs, goal, workers
        machine, fixed = session.run.machine, session.settings.threads
        self.cores = max(1, int(min(machine["affinity"], machine["cpu_quota"] or math.inf)))
        self.fair = max(1, self.cores // workers)
        # The workers that fit in memory side by side.
        limit = session.settings.kill_memory
        self.room = limit // max(1, info.rss)
        if 2 * workers > self.room:
            raise TorchmedicError(
                f"--workers {workers} needs about {format_size(2 * workers * info.rss)} to be "
                f"compared, more than --kill-memory {format_size(limit)}",
                "give fewer workers",
            )
        self.splits = [(workers, fixed or self.fair)]
        if goal.name == "throughput":
            self.splits = [(max(1, self.cores // fixed), fixed)] if fixed else splits(self.cores)
            limited = goal.max_memory or goal.max_latency
            if limited and (1, fixed or self.cores) not in self.splits:
                self.splits.append((1, fixed or 1))
        self.chosen = workers
        session.run.summary["workers"] = workers
        # For each set-up: the fewest windows, each with a few requests for every worker.
        self._seconds = max(2.0, MIN_ROUNDS * 6 * info.latency)
        # The seconds to keep for `choose`.
        started = 2 * workers + sum(count for count, _ in self.splits)
        self.reserve = costs.starting(started) + self._seconds * (len(self.splits) + 1)

    def least_budget(self) -> float:
        most = max(count for count, _ in self.splits)
        launch = self.costs.starting(self.workers + most) + 2 * self._seconds
        return self.costs.least_budget() + self.reserve + launch

    @property
    def search_knobs(self) -> Knobs:
        """A lone worker is searched with the threads that it is likeliest to get."""
        return {"threads": self.splits[0][1]}

    def choose(
        self, accuracy: AccuracyCheck, baseline: Variant, winner: AccuracyReport | None
    ) -> AccuracyReport | None:
        """Run `winner` in each split beside the user's set-up, and return the best, if another."""
        session, given = self.session, Setup(baseline, self.workers)
        model = winner.variant if winner else baseline
        candidates = [Setup(self._with(model, threads), count) for count, threads in self.splits]
        setups = [given]
        # What oversubscription alone costs, even where --threads rules the cure out.
        crowded = self.fair < self.info.threads
        alone = [Setup(self._with(baseline, self.fair), self.workers)] if crowded else []
        for setup in (*candidates, *alone):
            if setup.workers + sum(other.workers for other in setups) > self.room:
                session.run.notes.append(f"{setup.workers} more workers did not fit in memory.")
            elif setup not in setups:
                setups.append(setup)
        session.progress.stage("running workers side by side")
        schedule = Schedule("serve", self._seconds * len(setups), fresh=True)
        group = partial(WorkerGroup, session, self.workload, self.info)
        results = interleave([group(setup.variant, schedule, setup.workers) for setup in setups])
        session.run.summary["splits"] = [result.id for result in results]
        ranked = [
            (self.goal.excess(result), -(result.value("throughput") or 0), number)
            for number, (setup, result) in enumerate(zip(setups, results, strict=True))
            if result.status == "ok" and setup in candidates and setup != given
        ]
        if not ranked:
            return None
        best = setups[min(ranked)[2]]
        self.chosen = best.workers
        if winner and best.variant.without("threads") == winner.variant.without("threads"):
            threads = best.variant.knobs.get("threads", self.info.threads)
            if threads == winner.variant.knobs.get("threads"):
                return replace(winner, variant=best.variant)
        # torch picks some kernels by the thread count.
        checked = accuracy.admit(best.variant)
        return checked if checked.passed else None

    def _with(self, variant: Variant, threads: int) -> Variant:
        usual = threads == self.info.threads and not self.session.settings.threads
        bare = variant.without("threads")
        return bare if usual and not bare.knobs else bare.plus({"threads": threads})
