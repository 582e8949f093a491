"""How the rules word a cause in the user's code: within a model, or in the program around it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchmedic.catalog.rules import Symptom, place
from torchmedic.core.units import format_time
from torchmedic.records.observation import Cure, Observation
from torchmedic.records.program import Place, Program, Usage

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


def total(places: Iterable[Place]) -> float:
    return sum(place.seconds for place in places)


def costliest(places: Iterable[Place], key: Callable[[Place], str]) -> str:
    """The value of `key` that has the most time, leaving out the empty one."""
    seconds: Counter[str] = Counter()
    for each in places:
        seconds[key(each)] += each.seconds  # type: ignore[assignment]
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


def paying_cures(program: Program, rule: str) -> Iterator[tuple[Usage, Cure]]:
    """Each model on whose recorded calls the cure of `rule` was tried, and paid."""
    for model in program.models:
        if (cure := model.replays.cures.get(rule)) and pays(cure):
            yield model, cure
