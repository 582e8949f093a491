"""What makes one variant better than another."""

from dataclasses import dataclass

from torchmedic.core.records import Comparison, Result
from torchmedic.core.units import MIB

# The price in latency that a saving of memory may have under the goal `memory`.
MEMORY_SLOWDOWN = 1.1


def peak(result: Result) -> float:
    """The most that a process needs: it holds the old weights too while it rewrites them.

    For workers that ran side by side, it is their total.
    """
    return max(result.value(name) or 0 for name in ("rss_peak", "rss_setup_peak", "pss_total"))


def tail(result: Result) -> float:
    """The 99th percentile of latency or, with too few requests for one, the slowest."""
    slowest = result.value("latency_max") or max(result.samples.get("latency", []), default=0.0)
    return result.value("latency_p99") or slowest


def saving(old: Result, new: Result) -> float:
    return (old.value("rss_peak") or 0) - (new.value("rss_peak") or 0)


def costs_time(timing: Comparison) -> bool:
    """A loss of under a tenth counts only where it is told from noise."""
    least = 0.9 if (timing.high or 0) > 1 else 0.97
    return timing.verdict == "slower" or timing.speedup < least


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

    def gain(self, old: Result, new: Result, timing: Comparison, headroom: float = 1.0) -> float:
        """Above 0 if `new` is measurably better than `old`, and the higher the better.

        `headroom` is the speed-up that `old` already has over the baseline.
        """
        if not self.fits(old):
            lower = 1 - self.excess(new) / self.excess(old)
            return 1 + timing.speedup if self.fits(new) else lower * (lower > 0.02)
        if not self.fits(new):
            return 0
        saved, growth = saving(old, new), old.value("rss_growth") or 0
        # Resident memory differs by a few MiB from launch to launch.
        noise = max(6 * MIB, 0.1 * growth)
        faster = timing.speedup if timing.verdict == "faster" else 0
        if self.name == "memory":
            if saved > noise and timing.speedup * headroom * MEMORY_SLOWDOWN >= 1:
                return 1000 + saved / MIB
            return faster if saved > -noise / 2 else 0
        # Memory that costs no time is worth having under any goal.
        free = saved > max(20 * MIB, noise) and not costs_time(timing)
        return faster or (saved / (saved + growth) if free else 0)
