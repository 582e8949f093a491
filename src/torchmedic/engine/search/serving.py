"""The doctor for a service: which split of the cores into workers and threads serves best."""

import math
from dataclasses import replace

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.records import Knobs, Result, Variant
from torchmedic.core.units import format_size
from torchmedic.core.workload import Workload
from torchmedic.engine.measure.interleave import MIN_ROUNDS, Schedule, race
from torchmedic.engine.measure.load_test import LoadTest, Setup
from torchmedic.engine.search.goal import Goal
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport

_MOST_SPLITS = 5


def splits(cores: int) -> list[tuple[int, int]]:
    """Workers and threads that fill the cores, from the most workers to one."""
    exact = [threads for threads in range(1, cores + 1) if cores % threads == 0]
    counts = exact if len(exact) > 2 or cores < 4 else [1, 2, cores]
    counts = [*counts[:-1][: _MOST_SPLITS - 1], cores]
    return [(cores // threads, threads) for threads in counts]


class Service:
    """`workers` is the user's set-up. Only the goal `throughput` may change it."""

    def __init__(
        self, session: Session, workload: Workload, info: ModelInfo, goal: Goal, workers: int
    ) -> None:
        self.session, self.workload, self.info = session, workload, info
        self.goal, self.workers = goal, workers
        machine, fixed = session.run.machine, session.settings.threads
        self.cores = max(1, int(min(machine["affinity"], machine["cpu_quota"] or math.inf)))
        self.fair = max(1, self.cores // workers)
        # The workers that fit in memory side by side.
        limit = session.settings.kill_memory or 2**62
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
            if goal.max_memory or goal.max_latency:
                self.splits += [] if (1, fixed or self.cores) in self.splits else [(1, fixed or 1)]
        self.chosen = workers
        session.run.summary["workers"] = workers
        budget, most = session.settings.budget or 0, max(count for count, _ in self.splits)
        window = 2 * MIN_ROUNDS * max(0.3, 6 * info.latency)
        self._seconds = max(budget / 40, window)
        swept = 2 * workers + sum(count for count, _ in self.splits)
        sweep = self._loading(swept) + self._seconds * (len(self.splits) + 1) / 2
        launch = self._loading(workers + most) + self._seconds
        self._launches = min(5, max(2, int(0.25 * budget / launch)))
        # The seconds to keep for `choose` and `confirm`, apart from the memory replay.
        self.reserve = sweep + self._launches * launch + session.launch_time
        if session.elapsed + sweep + launch > budget:
            raise TorchmedicError(
                f"--budget {budget:g}s is too small to start and compare {swept} workers",
                f"give at least --budget {math.ceil((session.elapsed + self.reserve) / 5) * 10}s",
            )

    def _loading(self, processes: int) -> float:
        return self.session.launch_time * max(1.0, processes / self.cores)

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
        schedule = Schedule("serve", self._seconds * len(setups) / 2)
        results = LoadTest(session, self.workload, self.info, schedule).run(setups)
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

    def confirm(self, memory: Schedule, variants: list[Variant]) -> list[Result]:
        """Fresh figures for the user's set-up and the chosen one, and one worker's memory."""
        session = self.session
        session.progress.stage("measuring memory in fresh processes")
        seconds = max(0.0, min(memory.seconds, session.left / 5))
        replays = race(
            session, self.workload, self.info, variants, replace(memory, seconds=seconds)
        )
        session.progress.stage("confirming with fresh workers side by side")
        setups = list(map(Setup, variants, (self.workers, self.chosen)))
        schedule = Schedule("confirm", self._seconds, self._launches if setups[1:] else 1)
        results = LoadTest(session, self.workload, self.info, schedule).run(setups)
        for result, replay in zip(results, replays, strict=True):
            result.metrics |= {name: m for name, m in replay.metrics.items() if m.unit == "B"}
            result.details["memory_result"] = replay.id
        return results
