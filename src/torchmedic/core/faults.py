"""What the accuracy check finds: how two outputs differ, and which module is to blame."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Difference:
    """How far an output is from its reference."""

    # The worst float, relative to the largest value of its tensor, and that tensor's RMS error.
    error: float = 0.0
    rms: float = 0.0
    # Integers and booleans have no error: they agree or they do not.
    integers: int = 0
    mismatched: int = 0
    # Elements that differ only by a subnormal amount.
    flushed: int = 0
    # The tensor that is worst off: its path, its wrong and all its elements, and the worst one.
    output: str = ""
    count: int = 0
    total: int = 0
    index: list[int] = field(default_factory=list)
    got: float | None = None
    expected: float | None = None
    # Set where the outputs differ in more than their values.
    problem: str | None = None
    # Whether the outputs differ only at positions that the input marks as padding.
    masked: bool = False
    # The error at such positions, where it was not counted.
    masked_error: float = 0.0
    # Whether the outputs agree only after rows with tied scores are put in the same order.
    reordered: bool = False

    def exceeds(self, allowed: float) -> bool:
        return bool(self.problem or self.error > allowed or self.mismatched)

    @property
    def mismatched_share(self) -> float:
        return self.mismatched / self.integers if self.integers else 0.0

    @property
    def size(self) -> float:
        """One figure for floats and integers alike."""
        return max(self.error, self.mismatched_share)

    @property
    def position(self) -> str:
        place = f"output{self.output}{self.index or ''}"
        return f"{place}, a masked position" if self.masked else place


@dataclass(frozen=True)
class Fault:
    """A module that is wrong when it is checked alone, or that varies between calls."""

    module: str
    type: str
    difference: Difference
    allowed: float
    wrong: bool = True
    # How far two calls on one input are apart, if that is more than rounding.
    varies: float = 0.0
    # Which of the module's calls within one request it was, from 1.
    call: int = 1
    # Set where a gradient is wrong: what it is the gradient of.
    gradient: str | None = None
    kernel: str | None = None
    # The user's line, where one is to blame.
    line: str | None = None
    # The input, in words.
    probe: str = ""
    # Set where a quantised layer differs from exact arithmetic on its own rounded numbers.
    quantized: bool = False

    @property
    def where(self) -> str:
        return f"module {self.module} ({self.type})" if self.module else "the model"

    def describe(self) -> str:
        if not self.wrong:
            return self.describe_variation()
        found = self.difference
        where = self.where
        if self.gradient:
            where = f"the gradient of the {self.gradient} of {where}"
        if self.quantized:
            return (
                f"the {self.kernel} kernel of {where} is faulty: on {self.probe} it is off by "
                f"{found.error:.2g} from exact arithmetic on its own rounded numbers"
            )
        if found.problem:
            return f"{where} differs on {self.probe}: {found.problem}"
        if found.error <= self.allowed:
            return (
                f"{where} gives {found.mismatched:,} of {found.integers:,} integers differently "
                f"on {self.probe}, the first at {found.position}"
            )
        position = "" if self.gradient else f" at {found.position},"
        return (
            f"{where} is off by {found.error:.2g} on {self.probe},{position} "
            f"where {self.allowed:.2g} is allowed"
        )

    def describe_variation(self) -> str:
        return f"{self.where} differs by {self.varies:.2g} between two calls on {self.probe}"

    def evidence(self) -> dict[str, Any]:
        """As a run file holds it."""
        own = asdict(self)
        difference: dict[str, Any] = own.pop("difference")
        return own | difference
