"""What became of a model's calls."""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType

_MAX_REASONS = 32


@dataclass(frozen=True)
class Stats:
    """`fast` calls were served by graphs, `whole` of them by a single one.

    `fallback` calls ran on plain torch, for `reasons`. `checked` counts the comparisons of a graph
    with the Python, and `error` is the worst that passed. `score` is the mean under `quantize`.
    """

    fast: int
    fallback: int
    reasons: dict[str, int]
    whole: int = field(default=0, compare=False)
    checked: int = field(default=0, compare=False)
    error: float = field(default=0.0, compare=False)
    score: float | None = field(default=None, compare=False)


@dataclass
class Counts:
    """It outlives its model, for the summary at exit. It has no lock that could be left held."""

    name: str
    whole: int = 0
    in_parts: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    checked: int = 0
    error: float = 0.0
    metric: str = "cosine"
    scored: int = 0
    score_sum: float = 0.0
    # Whether it used enough time for a graph to be considered.
    was_looked_at: bool = False

    def reset(self) -> None:
        vars(self).update(vars(Counts(self.name, was_looked_at=self.was_looked_at)))

    def note_fallback(self, reason: str) -> None:
        is_listed = reason in self.reasons or len(self.reasons) < _MAX_REASONS
        self.reasons[reason if is_listed else "other reasons"] += 1

    def stats(self) -> Stats:
        reasons, score = dict(self.reasons), self.score_sum / self.scored if self.scored else None
        fast = self.whole + self.in_parts
        return Stats(
            fast, sum(reasons.values()), reasons, self.whole, self.checked, self.error, score
        )

    def summary(self) -> str:
        stats = self.stats()
        served = f"{stats.fast} of {stats.fast + stats.fallback} calls served"
        parts = [served + (f" ({self.in_parts} in parts)" if self.in_parts else "")]
        for reason, _ in self.reasons.most_common(1):
            parts.append(f"{stats.fallback} left to torch, mainly because {reason}")
        if stats.checked:
            parts.append(f"{stats.checked} checked, worst error {stats.error:.1e}")
        if stats.score is not None:
            parts.append(f"{self.metric} {stats.score:.4f} on {self.scored} samples")
        return f"{self.name}: {'; '.join(parts)}"


# Those of the models that `run` has met.
summarised: list[Counts] = []


def warn(message: str) -> None:
    """Warn at the nearest line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "torch").split(".")[0] in (
        "torch",
        "torchmedic",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"torchmedic: {message}", stacklevel=level)
