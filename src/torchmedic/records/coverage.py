"""What the accuracy check covered. A run holds it as `summary["coverage"]`."""

from dataclasses import dataclass, field
from typing import Literal

# Why nothing is verified: the outputs are empty, they never change, or no input gave any.
Unverified = Literal["empty", "constant", "no-reference"]


@dataclass(frozen=True)
class Coverage:
    # The user's own requests, and how many of them are checked.
    real_calls: int = 0
    real_calls_checked: int = 0
    # The generated inputs that are checked besides.
    probes: int = 0
    # Of all checked inputs: those with padding, with ranges at opposite ends, with a float64
    # reference, with each layer checked alone, and with an output that holds nothing.
    padded: int = 0
    unequal: int = 0
    float64: int = 0
    layers: int = 0
    empty: int = 0
    # Groups of [input, dimension] that have the same range, and one size in every checked input.
    tied: list[list[list[int]]] = field(default_factory=list)
    # Whether the model refused unequal sizes, which is why those are tied.
    refused_unequal: bool = False
    # Whether timed requests give equal ranges one size.
    timed_tied: bool = False
    # Whether the outputs hardly depend on the input, so that the inner layers are what is judged.
    by_layers: bool = False
    unverified: Unverified | None = None

    def explain_unverified(self) -> str:
        """Why nothing is verified, and what would help."""
        if self.unverified == "no-reference":
            return "no input gave an output to compare with; give real inputs with --data"
        what = "empty" if self.unverified == "empty" else "all but the same"
        inputs = "other inputs" if self.real_calls else "real inputs with --data"
        return (
            f"the model's output is {what} on every input that was tried, so any change would "
            f"pass; give {inputs} on which it returns something, or name the model before its "
            "post-processing"
        )
