"""The benchmark's timings as Markdown."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import suite
from suite import EAGER, OURS, WORKS, Work

# By contender: its seconds in each round, its scores and its growth.
Timing = dict[str, dict[str, Any]]
_MIB = 2**20
# One instruction of VNNI does this many times the multiply-adds of one in float32.
_PEAK_MULTIPLES = {"float32": 1, "int8": 4}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def seconds(work: Work, result: dict[str, Any]) -> float:
    """Where each round has other sizes, their median would leave out the large ones."""
    return (statistics.mean if work.once else statistics.median)(result["seconds"])


def speedup(work: Work, timing: Timing, name: str, over: str) -> float:
    if work.once:
        return seconds(work, timing[over]) / seconds(work, timing[name])
    rounds = zip(timing[over]["seconds"], timing[name]["seconds"], strict=True)
    return statistics.median(theirs / ours for theirs, ours in rounds)


def fastest_peer(work: Work, timing: Timing) -> str:
    rivals = [name for name in timing if name not in (OURS, suite.OTHER_CHECKOUT)]
    return min(rivals, key=lambda name: speedup(work, timing, OURS, name))


def _ratio(value: float) -> str:
    """Rounded down, so that a near miss never reads as the target."""
    return f"{math.floor(100 * value) / 100:.2f}x"


def _columns(timings: dict[str, Timing]) -> list[str]:
    names = dict.fromkeys(name for timing in timings.values() for name in timing)
    return sorted(names, key=lambda name: name == OURS)


def _share_of_peak(work: Work, ours: dict[str, Any], threads: int) -> str:
    if "peak" not in ours:
        return ""
    peak = ours["peak"] * threads * _PEAK_MULTIPLES[work.precision]
    return f"{ours['flops'] / seconds(work, ours) / peak:.0%}"


def _speeds(timings: dict[str, Timing], threads: int) -> str:
    names, rows = _columns(timings), []
    for key, timing in timings.items():
        work = WORKS[key]
        times = [f"{seconds(work, timing[n]) * 1e3:.3g}" if n in timing else "" for n in names]
        times = [f"{float(each):g}" if each else "" for each in times]
        peer = fastest_peer(work, timing)
        lead = speedup(work, timing, OURS, peer)
        aim = f"{work.aim}x{'' if lead >= work.aim else ', **missed**'}" if work.aim else ""
        over_eager = _ratio(speedup(work, timing, OURS, EAGER))
        figures = over_eager, _share_of_peak(work, timing[OURS], threads), f"{_ratio(lead)} {peer}"
        rows.append([work.title, work.precision, *times, *figures, aim])
    last = "against eager", "of peak", "fastest peer", "target"
    return table(["ms a request", "type", *names, *last], rows)


def _figures(title: str, timings: dict[str, Timing], cell: Any) -> str:
    names = _columns(timings)
    rows = [
        [WORKS[key].title, *(cell(timing[name]) if name in timing else "" for name in names)]
        for key, timing in timings.items()
    ]
    return table([title, *names], rows)


def page(timings: dict[int, dict[str, Timing]]) -> str:
    parts = []
    for threads, each in timings.items():
        parts += [f"On {threads} thread{'s' * (threads > 1)}:", _speeds(each, threads)]
    first = next(iter(timings.values()), {})
    if peaks := [each[OURS]["peak"] / 1e9 for each in first.values() if "peak" in each[OURS]]:
        parts.append(f"A core's peak in float32 was {min(peaks):.0f} to {max(peaks):.0f} GFLOP/s.")
    lossy = {key: each for key, each in first.items() if WORKS[key].precision != "float32"}
    if lossy:
        lossy = {key: {n: r for n, r in each.items() if n != EAGER} for key, each in lossy.items()}
        parts.append(_figures("cosine in int8", lossy, lambda result: f"{result['cosine']:.4f}"))
    if varying := {key: each for key, each in first.items() if WORKS[key].once}:
        parts.append(_figures("growth, MiB", varying, lambda r: f"{r['growth'] / _MIB:.0f}"))
    if exact := [each for key, each in first.items() if key not in lossy]:
        ours = max(each[OURS]["error"] for each in exact)
        theirs = max(r["error"] for each in exact for name, r in each.items() if name != OURS)
        parts.append(f"The worst error in float32 is {ours:.0e}, and {theirs:.0e} among the peers.")
    return "\n\n".join(parts)
