"""How the rules word a cause that lies in the program around the models."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchmedic.catalog.rules import Symptom
from torchmedic.core.units import format_time
from torchmedic.records.observation import Cure
from torchmedic.records.program import Place, Program


def total(places: Iterable[Place]) -> float:
    return sum(place.seconds for place in places)


def costliest(places: Iterable[Place], key: Callable[[Place], str]) -> str:
    """The value of `key` that has the most time, leaving out the empty one."""
    seconds: Counter[str] = Counter()
    for place in places:
        seconds[key(place)] += place.seconds  # type: ignore[assignment]
    return next((name for name, _ in seconds.most_common() if name), "")


def at(line: str) -> str:
    return f" at {line}" if line else ""


def costing(
    program: Program,
    what: str,
    line: str,
    seconds: float,
    fix: str,
    code: Sequence[str],
    *,
    cure: Cure | None = None,
    spared: float = 1.0,
    **details: Any,
) -> Symptom:
    """`what` takes `seconds`, of which `fix` spares what its timed `cure` says, or `spared`."""
    share = seconds / program.seconds
    message = f"{what}: {format_time(seconds)}, {share:.0%} of the program's time"
    if cure:
        spared = 1 - 1 / cure.speedup
        fix += (
            f". On the recorded calls that is {cure.speedup:.1f}x as fast; an estimated "
            f"{1 / (1 - min(share * spared, 0.99)):.2f}x for the whole program"
        )
    details |= {"line": line, "cure": cure and vars(cure), "code": list(code)}
    return Symptom(None, message, details, share, edit=f"Fix: {fix}.", gain=share * spared)
