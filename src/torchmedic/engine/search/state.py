"""Where the doctor's search stands: the best variant so far, and the time left to beat it."""

from dataclasses import replace
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.core.records import Comparison, Knobs, Result, Variant, format_knobs
from torchmedic.core.units import MIB
from torchmedic.engine.measure.interleave import PATIENCE, Schedule, least_seconds, race, steering
from torchmedic.engine.search.goal import Goal, costs_time, saving
from torchmedic.engine.search.space import setup_time
from torchmedic.engine.verify.accuracy import AccuracyCheck

BATCH = 5
# After the search, a winner is set up for the last gate, the memory pass and five launch pairs.
LATER_SETUPS = 7


def hopeful(timing: Comparison, least: float) -> Comparison:
    """`timing`, called faster on weaker evidence. It only steers: the confirmation decides."""
    # With a few requests of very different sizes, even a large gain has a wide interval.
    likely = timing.speedup > 1.15 or (timing.speedup > 1.03 and (timing.low or 0) > least)
    return replace(timing, verdict="faster") if likely else timing


def _uncached(old: Result, new: Result) -> float:
    """The bytes of kernels that a smaller cache no longer keeps, where that is most of them.

    They fragment the heap only over more requests than a slow model's race has time for, but are
    counted exactly after a few.
    """
    before, after = old.value("live_growth"), new.value("live_growth")
    if before is None or after is None or old.knobs.get("cache") == new.knobs.get("cache"):
        return 0
    return before - after if before - after > max(2 * MIB, before / 2) else 0


class Standing:
    def __init__(
        self, accuracy: AccuracyCheck, goal: Goal, start: Variant, deadline: float
    ) -> None:
        self.accuracy, self.session, self.info = accuracy, accuracy.session, accuracy.info
        self.goal, self.deadline = goal, deadline
        self.start = self.best = start
        # The speed-up of `best` so far: only an estimate, and never reported.
        self.speedup = 1.0
        self.rejected: list[dict[str, Any]] = []
        self.gains: dict[str, dict[str, Any]] = {}
        # Each variant that was once the best, latest first: fall-backs for the last gate.
        self.earlier: list[Variant] = []
        self._admitted = [start]
        # The seconds that one more worker adds to a race, apart from its blocks.
        self._overhead = min(self.session.launch_time / 2, self.info.build_time + 1)

    def left(self) -> float:
        return self.deadline - self.session.clock() - LATER_SETUPS * setup_time(self.best.knobs)

    def cost(self) -> float:
        """The least time that one worker in a race takes."""
        timing = max(0.5, 1.25 * least_seconds(self.info) / self.speedup)
        return self._overhead + setup_time(self.best.knobs) + timing

    def affordable(self, reserve: float = 0) -> int:
        """How many candidates one more race has the time and the memory for."""
        room = (self.session.settings.kill_memory or 2**62) // max(1, self.info.rss)
        return min(BATCH, max(1, room - 1), int((self.left() - reserve) / self.cost()) - 1)

    def chosen(self) -> Knobs:
        return self.best.without(*self.start.knobs).knobs

    def race(
        self, variants: list[Variant], share: float = 0.3, least: float = 0
    ) -> list[tuple[Result, Result, Comparison | None]]:
        """Each of `variants` against the best so far, in at most `share` of the time left."""
        session, count = self.session, len(variants) + 1
        seconds = min((session.settings.budget or 0) / 180 * count, share * self.left() / PATIENCE)
        seconds = max(seconds, least)
        schedule = Schedule("search", seconds, screen=True)
        if self.goal.weighs_memory:
            # A fork's resident memory is not a real process's, and growth needs many requests.
            requests, capped = session.settings.requests, self.goal.max_memory is not None
            schedule = Schedule("search", PATIENCE * seconds, 1, True, requests, True, capped)
        start = session.clock()
        old, *new = race(
            session, self.accuracy.workload, self.info, [self.best, *variants], schedule
        )
        if schedule.fresh:
            timed = sum(sum(map(sum, result.samples.get("blocks", []))) for result in (old, *new))
            self._overhead = (session.clock() - start - timed) / count
        return [(old, result, steering(self.info, old, result)) for result in new]

    def gain(self, old: Result, new: Result, timing: Comparison, headroom: float) -> float:
        """As `Goal.gain`, but a cache that stops growing for free counts a little too."""
        free = _uncached(old, new) and self.goal.fits(new) and not costs_time(timing)
        return self.goal.gain(old, new, timing, headroom) or (0.01 if free else 0)

    def credit(self, name: str, old: Result, new: Result, timing: Comparison) -> None:
        memory = {"saved": saving(old, new), "uncached": _uncached(old, new)}
        self.gains[name] = {"knob": name} | memory | vars(timing)

    def prepare(self, changes: list[Knobs]) -> None:
        """Start the imports that these will need, on a spare core while the gate runs."""
        self.session.launcher.prepare([self.best.plus(change).knobs for change in changes])

    def reject(self, change: Knobs, reason: str) -> None:
        if all(active(change) != entry["knobs"] for entry in self.rejected):
            self.rejected.append({"knobs": active(change), "reason": reason})

    def admit(self, change: Knobs, variant: Variant) -> Variant | None:
        """`variant` as the gate lets it pass on the first probes, or None."""
        rewrites = active(variant.knobs, process=False), variant.layers
        if any(rewrites == (active(v.knobs, process=False), v.layers) for v in self._admitted):
            return variant
        self.session.progress.stage(f"checking {format_knobs(active(change))}")
        checked = self.accuracy.admit(variant, self.accuracy.probes[:2])
        if not checked.passed:
            self.reject(change, checked.reason)
            return None
        self._admitted.append(checked.variant)
        return checked.variant

    def why_not(self, result: Result, timing: Comparison) -> str:
        if not self.goal.fits(result):
            return self.goal.breach(result)
        if timing.verdict == "faster":
            return "needs more memory"
        slower = timing.verdict == "slower" or timing.speedup < 0.5
        return f"slower ({timing.speedup:.2f}x)" if slower else "no measurable gain"

    @property
    def contributions(self) -> list[dict[str, Any]]:
        return [entry for name, entry in self.gains.items() if name in self.best.knobs]
