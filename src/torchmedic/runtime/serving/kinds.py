"""The calls of a module whose arguments differ only in sizes and values, and their budget."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchmedic.graph.ir import NoGraph
from torchmedic.runtime.serving.version import Version

# Where the user has asked for graphs, so many are made without waiting for the time to repay them.
FREE_ATTEMPTS = 8
_MAX_VERSIONS = 8
# Roughly what an attempt costs, in calls of the Python.
_CALLS_PER_ATTEMPT = 2.5
# After an attempt that gave no graph, the Python runs for this many times as long before the next.
BACK_OFF = 50
# The share of a module's time that may go into graphs which stop at a failed check.
_MAX_WASTE, _NEGLIGIBLE_SECONDS = 0.25, 0.05


@dataclass
class Kind:
    free_attempts: int
    # The seconds that the Python has used since the last attempt, and must use before the next.
    credit: float
    price: float
    # The one that served last comes first. The list is replaced, since other threads iterate it.
    versions: list[Version] = field(default_factory=list)
    # Why the last attempt gave no graph.
    refusal: str | None = None
    # For a call that initialised something.
    retries: int = 2
    last_call: float = 0.0
    used: float = 0.0
    wasted: float = 0.0
    # The numbers among the arguments, by position. Those that have varied are traced as symbols.
    numbers: dict[int, Any] = field(default_factory=dict)
    varying: set[int] = field(default_factory=set)

    @property
    def may_learn(self) -> bool:
        is_repaid = self.credit >= self.price + _CALLS_PER_ATTEMPT * self.last_call
        return self.free_attempts > 0 or (is_repaid and self.last_call > 0)

    @property
    def is_wasteful(self) -> bool:
        return self.wasted > max(_NEGLIGIBLE_SECONDS, _MAX_WASTE * self.used)

    def note_python(self, seconds: float) -> None:
        self.last_call = seconds
        self.credit += seconds
        self.used += seconds

    def note_attempt(self, leaves: list[Any]) -> None:
        self.free_attempts, self.credit = self.free_attempts - 1, 0.0
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor) and self.numbers.setdefault(position, leaf) != leaf:
                self.varying.add(position)

    def put_first(self, version: Version) -> None:
        others = [each for each in self.versions if each is not version]
        self.versions = [version, *others][:_MAX_VERSIONS]

    def drop(self, version: Version) -> None:
        self.versions = [each for each in self.versions if each is not version]

    def refuse(self, objection: NoGraph, seconds: float) -> None:
        self.refusal, self.credit = objection.reason, 0.0
        self.price = max(2 * self.price, BACK_OFF * seconds)
        self.retries -= 1
        self.free_attempts = int(objection.may_pass and self.retries >= 0)
