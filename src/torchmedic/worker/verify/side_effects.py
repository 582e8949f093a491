"""What a variant does besides returning: it must not write to its inputs or earlier outputs."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from torchmedic.calls.difference import Flat, difference, flatten
from torchmedic.worker.call import Call
from torchmedic.worker.repeatable import buffers_kept, run_once

# This many outputs are kept: enough to see a variant that takes turns between a few buffers.
_KEPT = 3


def _changed(now: Any, before: Flat) -> str | None:
    """The path of a tensor that has changed."""
    found = difference(flatten(now), before, allowed=0)
    return found.output if found.exceeds(0) else None


@dataclass
class SideEffects:
    """Holds on to a variant's outputs, as a caller who collects them in a list does.

    What the user's own model does too is part of its meaning, and no fault.
    """

    original: nn.Module
    # Each with its call and its values at the time.
    _kept: deque[tuple[Call, Any, Flat]] = field(default_factory=lambda: deque(maxlen=_KEPT))

    def check(self, call: Call, used: Call, output: Any, values: Flat) -> str | None:
        """What is wrong after the variant was given `used`, a copy of `call`, if anything."""
        problem = self._overwritten_output(call) or self._overwritten_input(call, used)
        self._kept.append((call, output, values))
        return problem

    def _overwritten_output(self, call: Call) -> str | None:
        for earlier_call, output, values in self._kept:
            if (path := _changed(output, values)) is None:
                continue
            theirs, their_values = run_once(self.original, earlier_call)
            run_once(self.original, call)
            if _changed(theirs, their_values) is None:
                return f"this call overwrote output{path} of an earlier call"
        return None

    def _overwritten_input(self, call: Call, used: Call) -> str | None:
        if _changed(used, flatten(call)) is None:
            return None
        theirs = call.copy()
        with buffers_kept(self.original):
            theirs.to(self.original)
        return "it writes to its input" if _changed(theirs, flatten(call)) is None else None
