"""How the rules word a cause that lies in the user's own code."""

from torchmedic.catalog.rules import place
from torchmedic.core.units import format_time
from torchmedic.records.observation import Cure, Observation

# A cure is timed a few times in one process, so a smaller gain than this is not worth an edit.
LEAST_GAIN = 1.3
# A cause that takes less time than this is not worth one either, whatever its share.
LEAST_SECONDS = 5e-4


def where(module: str, line: str, modules: int = 1) -> str:
    """Such as `at net.py:12 (module blocks.0 and 3 more)`."""
    owner = place(module) + (f" and {modules - 1} more" if modules > 1 else "")
    if not line:
        return f"in {owner}"
    return f"at {line} ({owner})" if module else f"at {line}"


def cost(seconds: float, seen: Observation) -> str:
    return f"{format_time(seconds)}, {seconds / seen.seconds:.0%} of the time"


def costs_enough(seconds: float, seen: Observation, share: float) -> bool:
    return seconds >= max(LEAST_SECONDS, share * seen.seconds)


def pays(cure: Cure | None) -> bool:
    return cure is not None and cure.equal and cure.speedup >= LEAST_GAIN


def sameness(cure: Cure) -> str:
    return f"equal to {cure.error:.0e}" if cure.error else "exactly equal"


def timed_fix(cure: Cure, seconds: float, seen: Observation) -> str:
    """The gain for the request is worked out from the `seconds` that the cure would shorten."""
    whole = seen.seconds / (seen.seconds - seconds + seconds / cure.speedup)
    return (
        f"Fix: {cure.change}. On the recorded tensors that is {cure.speedup:.1f}x as fast and "
        f"{sameness(cure)}; an estimated {whole:.1f}x for the request."
    )
