"""What the rules judge: one model's part of a run, or else a recorded program as a whole."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from torchmedic.records.noise import BEYOND_LUCK, levels_off
from torchmedic.records.observation import Observation
from torchmedic.records.program import Program
from torchmedic.records.run import Comparison, Knobs, Result, Run


@dataclass(frozen=True)
class Trial:
    """Two results of one benchmark, of which `new` has `change` on top of `old`."""

    change: Knobs
    old: Result
    new: Result
    timing: Comparison
    in_recipe: bool = False

    @property
    def lost_share(self) -> float:
        """The part of the time that the change measurably takes away."""
        timing = self.timing
        sure = self.new.stage != "search" or self.in_recipe or (timing.low or 0) > BEYOND_LUCK
        return 1 - 1 / timing.speedup if sure and timing.verdict == "faster" else 0.0

    @property
    def saved(self) -> float:
        """Only a replay in fresh processes, which has a curve, speaks for memory."""
        if "rss" not in self.new.samples:
            return 0.0
        return (self.old.value("rss_growth") or 0) - (self.new.value("rss_growth") or 0)


def trials(run: Run) -> list[Trial]:
    found, recipe = [], run.recipe["knobs"] if run.recipe else {}
    for timing in run.comparisons:
        old, new = run.result(timing.baseline), run.result(timing.candidate)
        if new.knobs.keys() < old.knobs.keys():
            old, new, timing = new, old, timing.reversed()
        change = {name: value for name, value in new.knobs.items() if old.knobs.get(name) != value}
        if change and old.params == new.params:
            found.append(Trial(change, old, new, timing, change.items() <= recipe.items()))
    return found


@dataclass(frozen=True)
class Memory:
    """Where one process's memory is, in bytes, after a replay of `requests`.

    `caches` and `free` are None under an allocator that does not tell live memory from free.
    """

    requests: int = 0
    growth: float = 0
    peak: float = 0
    weights: int = 0
    activations: int = 0
    activation_module: str = ""
    kept: float = 0
    caches: float | None = None
    free: float | None = None
    levels_off: bool | None = None
    # How many sizes the requests had, and the largest over the size that was observed.
    sizes: int = 1
    largest: float = 1.0


def split_memory(replay: Result, seen: Observation) -> Memory:
    """Totals come from the replay, which was not profiled; `seen` only names their parts."""
    initial, requests = replay.value("rss_initial") or 0, int(replay.value("requests") or 0)
    held = max(0.0, (replay.value("rss_end") or 0) - initial)
    live = replay.value("live_growth")
    # The heap counts bytes that were never touched, and so are not resident.
    live = None if live is None else min(max(live, 0.0), held)
    kept = min(seen.kept.per_request * requests, held if live is None else live) if seen.kept else 0
    sizes = replay.samples.get("elements") or [seen.elements]
    return Memory(
        requests=requests,
        growth=replay.value("rss_growth") or 0,
        peak=replay.value("rss_peak") or 0,
        weights=seen.weight_bytes,
        activations=seen.activation_bytes,
        activation_module=seen.activation_module,
        kept=kept,
        caches=None if live is None else max(0.0, live - kept),
        free=None if live is None else held - live,
        levels_off=levels_off(replay.samples.get("rss", []), initial),
        sizes=len(set(sizes)),
        largest=max(sizes) / max(1, seen.elements),
    )


@dataclass(frozen=True)
class ThreadGrowth:
    """The bytes by which the same requests grew a fresh process, in several set-ups."""

    callers: int
    at_once: int
    requests: int
    # From all the calling threads, and from one.
    growth: float
    one_thread: float
    # From all of them with one heap arena; None where that cannot be set.
    cured: float | None = None
    # The same with no more than `limit` calls at once; None if there never were more.
    limit: int = 1
    limited: float | None = None


def observations(run: Run) -> dict[str, Observation]:
    """Each side that was profiled. A run keeps the layers apart from the rest."""
    reader, summary = TypeAdapter(Observation), run.summary
    return {
        side: reader.validate_python(data | {"layers": summary["layers"][side]})
        for side, data in summary.get("observed", {}).items()
    }


@dataclass(frozen=True)
class Evidence:
    """Before the search it has neither `after`, `memory`, `trials` nor a `recipe`."""

    before: Observation = field(default_factory=Observation)
    after: Observation | None = None
    memory: Memory | None = None
    trials: list[Trial] = field(default_factory=list)
    recipe: Knobs = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    workers: int = 1
    # For each knob value that would do nothing to this model here, such as `fuse=on`, the reason.
    idle: dict[str, str] = field(default_factory=dict)
    # The calls that run at the same time in each worker.
    at_once: int = 1
    thread_growth: ThreadGrowth | None = None
    train: bool = False
    program: Program = field(default_factory=Program)

    @classmethod
    def of(cls, run: Run) -> "Evidence":
        summary = run.summary
        sides = observations(run)
        memory = summary.get("memory", {}).get("before")
        threads = summary.get("thread_growth")
        return cls(
            sides.get("before") or Observation(threads=summary["threads"]),
            sides.get("after"),
            Memory(**memory) if memory else None,
            trials(run),
            run.recipe["knobs"] if run.recipe else {},
            run.machine,
            summary.get("workers") or 1,
            summary.get("idle", {}),
            at_once=summary.get("at_once", 1),
            thread_growth=ThreadGrowth(**threads) if threads else None,
            train=summary.get("train", False),
        )

    def trial(self, change: Knobs) -> Trial | None:
        """The trial of just this change that says most.

        That is its confirmation; else its first trial, nearest the baseline, if the recipe has it;
        else its last, which decided against it. A combination of knobs also matches one that the
        search has added to.
        """
        exact = [trial for trial in self.trials if trial.change == change]
        if exact and not exact[0].in_recipe:
            exact.reverse()
        exact.sort(key=lambda trial: trial.new.stage != "confirm")
        wider = (t for t in self.trials if len(change) > 1 and change.items() <= t.change.items())
        return exact[0] if exact else next(wider, None)
