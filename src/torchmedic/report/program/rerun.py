"""What `--rerun` measured: the whole command, and whether it printed the same."""

import statistics
from typing import Any

from torchmedic.core.units import format_time
from torchmedic.records import noise
from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.program import models
from torchmedic.report.view import Block, Table, Text


def _rerun(run: Run) -> dict[str, Any]:
    return run.summary["program"].get("rerun") or {}


def sentence(run: Run) -> str:
    """For the headline, in place of the estimate. Empty if no pair of runs counted."""
    found = _rerun(run)
    if not found.get("pairs"):
        return ""
    before, after = (format_time(statistics.fmean(s)) for s in zip(*found["pairs"], strict=True))
    speed = f"{found['speedup']:.2f}x as fast"
    if found["low"] is None:
        speed += " in a single pair of runs, which gives no interval"
    else:
        speed += f" ({found['low']:.2f} to {found['high']:.2f})"
    endings = {"inconclusive": ", which noise may explain", "same": ", which is no gain"}
    ending = "" if found["low"] is None else endings.get(found["verdict"], "")
    return (
        f"Measured, the whole program is {speed}: {after} in place of {before}{ending}. "
        f"{_output(found['output'], len(found['pairs']))}"
    )


def _output(found: dict[str, Any], pairs: int) -> str:
    lines, unsteady, different = found["lines"], found["unsteady"], found["different"]
    if not lines:
        return "It prints nothing on standard output that could be compared."
    if unsteady == lines:
        return "Its standard output varies without the recipe too, so it cannot be compared."
    text = "Its standard output is the same"
    if different:
        text = f"Its standard output differs in {different} of {phrases.count(lines, 'line')}"
        if found["largest"] is None:
            text += f", first in line {found['first']}"
        else:
            text += f", only in decimal numbers and by at most {found['largest']:.1g}"
        if pairs == 1:
            text += ", and may vary without the recipe too"
    if unsteady:
        varying = "varies" if unsteady == 1 else "vary"
        text += f", apart from {phrases.count(unsteady, 'line')} that {varying} from run to run"
    return f"{text}."


def speedup(run: Run) -> float:
    """Of the whole program under its recipe: as measured if that is settled, or as estimated."""
    found = _rerun(run)
    if found.get("verdict") not in ("faster", "slower"):
        found = run.summary["program"].get("estimate") or {}
    return float(found.get("speedup", 1.0))


def is_advisable(run: Run) -> bool:
    """Not if it slows the program down, unless it cures a wrong result or memory is the goal."""
    cures = any(part.summary["outcome"] == "cured" for part in models.runs(run).values())
    return speedup(run) >= 1 or cures or run.summary.get("goal") == "memory"


def caution(run: Run) -> list[str]:
    """For the steps, where the models are faster and the whole program is not."""
    estimate = run.summary["program"].get("estimate")
    longer = "The recipe pays only where the models have more to do."
    if not is_advisable(run):
        how = "was measured" if _rerun(run).get("verdict") == "slower" else "is estimated"
        return [
            f"Do not use the recipe for a run like this one, which {how} to be slower with it.",
            longer,
        ]
    if not estimate or run.summary["program"]["stopped"] or speedup(run) > 1 + noise.MARGIN:
        return []
    return [
        "A run like this one gains next to nothing as a whole, since launching and setting up take "
        f"{format_time(estimate['setup'])}. {longer}"
    ]


def blocks(run: Run) -> list[Block]:
    found, program = _rerun(run), run.summary["program"]
    if not found:
        can_rerun = program.get("estimate") and not program["stopped"]
        offer = "--rerun measures the whole program, by running the command several more times."
        return [Text("", [offer] if can_rerun else [])]
    pairs, rows, lines = found.get("pairs", []), [], []
    for side, name in enumerate(("as it is", "under the recipe") if pairs else ()):
        rows.append([name, ", ".join(format_time(pair[side]) for pair in pairs)])
    if found["problem"] and pairs:
        lines.append(f"The reruns ended early: {found['problem']}. That run does not count.")
    elif found["problem"]:
        lines.append(f"The whole program could not be timed: {found['problem']}.")
    lines += [f"torchmedic run said: {message}" for message in found.get("messages", [])]
    return [Table(f"Each rerun of {program['name']}", [], rows), Text("", lines)]
