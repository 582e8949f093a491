"""Two saved runs side by side, and the gate on their difference."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchmedic.core.errors import TorchmedicError
from torchmedic.records import noise
from torchmedic.records.run import Result, Run, format_knobs
from torchmedic.records.unpaired import Ratio, latency_ratio, serving_ratio
from torchmedic.report.assemble import machine_facts
from torchmedic.report.entries import entries
from torchmedic.report.view import Entry

_TIMES = {
    "throughput": "time between answers",
    "latency_mean": "mean latency",
    "latency_p50": "p50 latency",
}
_MEMORY = {
    "rss_peak": "peak memory",
    "rss_growth": "memory growth",
    "pss_total": "memory of all workers",
    "heap_peak": "heap peak",
    "storage_bytes": "storage",
}


@dataclass(frozen=True)
class Limits:
    """The increases allowed, as shares. None is no gate."""

    slower: float | None = None
    memory: float | None = None


@dataclass(frozen=True)
class Change:
    """One figure of one result. It is `clear` if noise cannot explain an increase."""

    name: str
    figure: str
    unit: str
    ratio: Ratio
    verdict: str
    clear: bool
    limit: float | None

    @property
    def over(self) -> bool:
        old, new = self.ratio.old, self.ratio.new
        return self.limit is not None and new > old * (1 + self.limit) * (1 + 1e-12)

    @property
    def fails(self) -> bool:
        return self.over and self.clear


@dataclass(frozen=True)
class Outcome:
    limits: Limits
    changes: list[Change]
    # Results that were ok and no longer are, and those that have no counterpart, with the reason.
    broken: dict[str, str]
    unmatched: dict[str, str]
    differences: dict[str, tuple[str, str]]

    @property
    def gated(self) -> bool:
        return self.limits != Limits()

    @property
    def fails(self) -> bool:
        return (self.gated and bool(self.broken)) or any(change.fails for change in self.changes)


def parse_limit(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*(%?)", text.strip())
    if not match:
        raise TorchmedicError(f"{flag} {text!r} is not a percentage", "write it like 5%")
    number = float(match[1])
    if "." in text and not match[2]:
        raise TorchmedicError(
            f"{flag} {text!r} could be a percentage or a ratio", "write it with its sign, like 5%"
        )
    return number / 100


def compare(old: Run, new: Run, limits: Limits) -> Outcome:
    before, after = _by_name(old, new)
    changes: list[Change] = []
    broken, unmatched, seen = {}, {}, set()
    for key, entry in (before | after).items():
        if key not in before or key not in after:
            unmatched[entry.name] = f"only in the {'old' if key in before else 'new'} run"
        elif before[key].result.status != "ok":
            unmatched[entry.name] = f"in the old run, {_status(before[key].result)}"
        elif entry.result.status != "ok":
            broken[entry.name] = _status(entry.result)
        elif (pair := (before[key].result.id, entry.result.id)) not in seen:
            seen.add(pair)  # Where nothing won, the doctor's two sides are one result.
            changes += _latency(entry.name, before[key].result, entry.result, limits.slower)
            changes += _memory(entry.name, before[key].result, entry.result, limits.memory)
    outcome = Outcome(limits, changes, broken, unmatched, _differences(old, new))
    _check_comparable(old, new, outcome)
    return outcome


def _by_name(*runs: Run) -> list[dict[str, Entry]]:
    """Where each run measured one target, it is taken to be the same one under any name."""
    sides = [[entry for entry in entries(run) if entry.reported] for run in runs]
    lone = all(len({entry.result.workload for entry in side}) == 1 for side in sides)
    return [
        {e.name.removeprefix(e.result.workload if lone else ""): e for e in side} for side in sides
    ]


def _status(result: Result) -> str:
    return ": ".join(filter(None, [result.status, result.reason]))


def _latency(name: str, old: Result, new: Result, limit: float | None) -> Iterator[Change]:
    """One figure: the first of these that both have."""
    for metric, figure in _TIMES.items():
        if all(0 < (side.value(metric) or 0) < math.inf for side in (old, new)):
            serving = metric == "throughput"
            ratio = serving_ratio(old, new) if serving else latency_ratio(old, new, metric)
            low, high = ratio.low, ratio.high
            verdict: str = noise.verdict(1 / high, 1 / low) if low and high else "no interval"
            verdict = verdict if ratio.alike else "other requests"
            yield Change(name, figure, "s", ratio, verdict, low is None or low > 1, limit)
            return


def _memory(name: str, old: Result, new: Result, limit: float | None) -> Iterator[Change]:
    resident = noise.memory_noise(old.value("rss_growth") or 0)
    for metric, figure in _MEMORY.items():
        before, after = old.value(metric), new.value(metric)
        if before is not None and after is not None and math.isfinite(before + after):
            by_chance = resident if metric.startswith(("rss", "pss")) else 0
            larger, smaller = after - before > by_chance, before - after > by_chance
            verdict = "larger" if larger else "smaller" if smaller else "same"
            yield Change(name, figure, "B", Ratio(before, after), verdict, larger, limit)


def _setup(run: Run) -> dict[str, str]:
    reported = [entry.result for entry in entries(run) if entry.reported]
    replays = [run.result(r.details.get("memory_result", r.id)) for r in reported]
    hosts = run.summary.get("hosts", {})
    info = {
        "command": run.command,
        **{f"--{key}": run.summary.get(key) for key in ("goal", "workers", "train", "quick")},
        **{f"--{k.replace('_', '-')}": v for k, v in run.summary.get("options", {}).items()},
        **{
            f"--{key}": run.options.get(key)
            for key in ("seed", "data", "shapes", "weights", "call", "callers")
        },
        "cluster": "; ".join(sorted({f"{m['cpu']}, torch {m['torch']}" for m in hosts.values()})),
        "workload": ", ".join(sorted({result.workload for result in reported})[:4]),
        "inputs": " ".join(map(str, run.summary.get("inputs", []))),
        "threads": run.summary.get("threads") or run.options.get("threads") or "default",
        "requests for memory": max((len(r.samples.get("rss", ())) for r in replays), default=0),
        "recipe": run.recipe and format_knobs(run.recipe["knobs"]),
        "findings": ", ".join(sorted({finding.rule for finding in run.findings})) or "none",
        "complete": "yes" if run.complete else "no",
    }
    return machine_facts(run.machine) | {k: str(v) for k, v in info.items() if v not in (None, "")}


def _differences(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    before, after = _setup(old), _setup(new)
    pairs = {key: (before.get(key, "unset"), after.get(key, "unset")) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _check_comparable(old: Run, new: Run, outcome: Outcome) -> None:
    """A gate with nothing to look at must not pass."""
    for side, run in [("old", old), ("new", new)]:
        if not run.complete and (outcome.gated or not outcome.changes):
            raise TorchmedicError(
                f"the {side} run ended early, so it lacks figures to judge", "run it again"
            )
    if outcome.broken:
        return
    if not outcome.changes:
        raise TorchmedicError(
            f"the runs share no timed or measured result: the old one is {_about(old)}, and the "
            f"new one is {_about(new)}",
            "save both from the same doctor or bench command",
        )
    gates = [
        ("--fail-slower", outcome.limits.slower, "s"),
        ("--fail-memory", outcome.limits.memory, "B"),
    ]
    for flag, limit, unit in gates:
        if limit is not None and all(change.unit != unit for change in outcome.changes):
            raise TorchmedicError(
                f"{flag} has nothing to judge: the runs share no such figure", "leave it out"
            )


def _about(run: Run) -> str:
    names = [repr(entry.name) for entry in entries(run) if entry.reported]
    return (
        f"{run.command} with {names[0] if names else 'no result'}{' and more' * (len(names) > 1)}"
    )
