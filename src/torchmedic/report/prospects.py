"""What the recipe did not reach, and what else would probably pay."""

from collections import defaultdict
from collections.abc import Iterator

from torchmedic.catalog.rules import place
from torchmedic.core.units import format_time
from torchmedic.records.evidence import observations
from torchmedic.records.observation import Observation
from torchmedic.records.run import Run

# Good runtimes reach about two thirds of the peak in products, and hide the rest behind them.
_RUNTIME_SLOWNESS = 1.5
# A smaller expected gain is not worth another run.
_LEAST_GAIN = 1.2
# Layers that share a reason, and less of the recipe's time than this, are not worth a line.
_LEAST_SHARE = 0.1
_MOST_REASONS = 2
_LEAST_PRODUCTS = 0.3


def confirmed_speedup(run: Run) -> float | None:
    """None for several workers, whose speed-up is not that of one request."""
    if run.recipe is None or "workers" in run.summary:
        return None
    timing = run.comparison(run.recipe["candidate"])
    return timing.speedup if timing else None


def prospects(run: Run) -> list[str]:
    """The flags that were not given, and that a forecast from the profile says would pay."""
    before = observations(run).get("before")
    # No flag helps where nothing can be verified, or where the time is not in convs and products.
    if before is None or run.summary.get("outcome") == "unverifiable":
        return []
    if _product_share(before) < _LEAST_PRODUCTS:
        return []
    return [*_runtimes(run, before, confirmed_speedup(run) or 1.0), *_narrow_types(run, before)]


def _product_share(seen: Observation) -> float:
    return sum(row.seconds for row in seen.operators if row.kind == "product") / (seen.seconds or 1)


def unreached(sides: dict[str, Observation]) -> Iterator[str]:
    if "after" not in sides:
        return
    before, after = sides["before"], sides["after"]
    # A layer that became part of its block's graph has no time of its own after, but is unchanged.
    seconds = {row.module: row.seconds for row in (*before.layers, *after.layers)}
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(after.unreached, key=lambda name: -seconds.get(name, 0)):
        groups[after.unreached[name]].append(name)
    totals = {why: sum(seconds.get(name, 0) for name in names) for why, names in groups.items()}
    for reason in sorted(totals, key=lambda reason: -totals[reason])[:_MOST_REASONS]:
        if totals[reason] >= _LEAST_SHARE * after.seconds:
            first, *others = groups[reason]
            names = place(first) + (f" and {len(others)} more" if others else "")
            yield f"The recipe does not speed up {names} ({format_time(totals[reason])}): {reason}."


def _untried(run: Run, permission: str) -> list[tuple[str, str]]:
    """The values that need `permission`, if it was not given and no result speaks for them."""
    if permission in run.summary.get("allow", ()):
        return []
    entries = [e for e in run.summary.get("needs_permission", []) if e["allow"] == permission]
    measured = {pair for r in run.results if r.status == "ok" for pair in r.knobs.items()}
    pairs = [(entry["knob"], entry["value"]) for entry in entries]
    return [] if measured & set(pairs) else pairs


def _runtimes(run: Run, before: Observation, speedup: float) -> Iterator[str]:
    """The arithmetic is taken from `before`, since a native kernel hides its own."""
    names = [value for _, value in _untried(run, "runtime")]
    least = sum(before.least_seconds(row) for row in before.operators if row.kind == "product")
    # No runtime shortens a solver, or Python that is doing work of its own.
    beyond_reach = sum(row.seconds for row in before.operators if row.kind in ("unknown", "python"))
    if before.tiny:
        beyond_reach = max(0.0, beyond_reach - before.tiny.seconds)
    seconds = before.seconds / before.contention / speedup
    if names and least and seconds > _LEAST_GAIN * (_RUNTIME_SLOWNESS * least + beyond_reach):
        what = "the model" if speedup == 1 else "the recipe"
        yield (
            f"--allow runtime ({', '.join(names)}) may gain more: {what} takes "
            f"{seconds / least:.1f}x the time that its convs and matrix products need at this "
            "CPU's peak."
        )


def _narrow_types(run: Run, before: Observation) -> Iterator[str]:
    share = _product_share(before)
    # Two knobs may offer the same type: one for the whole model, and one layer by layer.
    for value in dict.fromkeys(value for _, value in _untried(run, "lossy")):
        speedup = before.narrow_speedups.get(value, 1.0)
        if 1 / (1 - share + share / speedup) >= _LEAST_GAIN:
            yield (
                f"--allow lossy may gain more: convs and matrix products take {share:.0%} of the "
                f"time, and on this CPU a large product is {speedup:.1f}x as fast in {value}."
            )
