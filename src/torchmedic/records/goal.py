"""What makes one variant better than another."""

from dataclasses import dataclass

from torchmedic.records import noise
from torchmedic.records.run import Comparison, Result


def peak(result: Result) -> float:
    """The most that a process needs, while it is set up or afterwards.

    For workers that ran side by side, it is their total.
    """
    return max(result.value(name) or 0 for name in ("rss_peak", "rss_setup_peak", "pss_total"))


def tail(result: Result) -> float:
    """The 99th percentile of latency or, with too few requests for one, the slowest."""
    slowest = result.value("latency_max") or max(result.samples.get("latency", []), default=0.0)
    return result.value("latency_p99") or slowest


def saving(old: Result, new: Result) -> float:
    """The bytes of peak memory that `new` saves. Peaks compare only after the same requests."""
    before, after = old.value("rss_peak"), new.value("rss_peak")
    if before is None or after is None:
        return 0
    rounds = [list(map(len, result.samples.get("blocks", []))) for result in (old, new)]
    if rounds[0] != rounds[1]:  # One was stopped early.
        return 0
    return before - after


@dataclass(frozen=True)
class Goal:
    name: str = "latency"
    max_memory: int | None = None
    max_latency: float | None = None

    @property
    def weighs_memory(self) -> bool:
        return self.name == "memory" or self.max_memory is not None

    def _usage(self, result: Result) -> dict[str, float]:
        """How much of each limit `result` takes."""
        return {
            "--max-memory": peak(result) / self.max_memory if self.max_memory else 0,
            "--max-latency": tail(result) / self.max_latency if self.max_latency else 0,
        }

    def excess(self, result: Result) -> float:
        """The most by which `result` multiplies a limit, or 1 if it fits."""
        return max(1.0, *self._usage(result).values())

    def fits(self, result: Result) -> bool:
        return self.excess(result) == 1

    def breach(self, result: Result) -> str:
        """Why `result` does not fit."""
        return "over " + " and ".join(
            flag for flag, used in self._usage(result).items() if used > 1
        )

    def objects_to(self, old: Result, new: Result, timing: Comparison) -> bool:
        """Whether `new` is seen to be worse than `old`, and not only no better."""
        if self.prefers(old, new, timing, faster=not noise.costs_time(timing)):
            return False
        return self.fits(old) or self.excess(new) > self.excess(old)

    def prefers(
        self, old: Result, new: Result, timing: Comparison, faster: bool, headroom: float = 1.0
    ) -> bool:
        """Whether `new` is better than `old`.

        `faster` says whether `timing` shows a gain on the evidence that the caller asks for.
        `headroom` is the speed-up that `old` already has over the baseline.
        """
        if not self.fits(old):
            return self.fits(new) or self.excess(new) < self.excess(old) * (1 - noise.MARGIN)
        if not self.fits(new):
            return False
        saved = saving(old, new)
        by_chance = noise.memory_noise(old.value("rss_growth") or 0)
        if self.name == "memory":
            if saved > by_chance:
                return timing.speedup * headroom * noise.TOLERATED_SLOWDOWN >= 1
            return faster and saved > -by_chance / 2
        # Memory that costs no time is worth having under any goal.
        worthwhile = saved > max(noise.WORTHWHILE_SAVING, by_chance)
        return faster or (worthwhile and not noise.costs_time(timing))
