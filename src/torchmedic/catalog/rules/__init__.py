"""What a rule is. Each file beside this one is one, and its docstring is the rule's page."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torchmedic.catalog import modules
from torchmedic.catalog.knobs import suits_training
from torchmedic.core.errors import unknown
from torchmedic.core.units import MIB
from torchmedic.records.evidence import Evidence as Evidence
from torchmedic.records.run import Finding, Knobs, format_knobs


@dataclass(frozen=True)
class Symptom:
    """What a rule saw, and what that costs: a `share` of the time, or `size` bytes."""

    module: str | None
    message: str
    evidence: dict[str, Any]
    share: float = 0.0
    size: float = 0.0
    # Knob values that may cure it, likeliest first.
    fixes: list[Knobs] = field(default_factory=list)
    # A short sentence to follow the message.
    advice: str = ""
    # The change to make in the user's code, which gets a line of its own.
    edit: str = ""
    # The share of the time that its cure spares, where that is neither `share` nor a timed cure's.
    gain: float | None = None
    # Whether it changes answers, and so comes before any cost.
    wrong: bool = False


Symptoms = Iterator[Symptom]


class Rule:
    """The accuracy check and `scan` raise the rules whose file has no `check`."""

    def __init__(self, file: ModuleType) -> None:
        self.name = file.__name__.rpartition(".")[2].replace("_", "-")
        self.page = file.__doc__ or ""
        self.summary = self.page.partition("\n")[0]
        # A pure function.
        self.check: Callable[[Evidence], Symptoms] | None = getattr(file, "check", None)
        # True where the evidence or the advice would be wrong for a model that trains.
        self.inference_only: bool = getattr(file, "INFERENCE_ONLY", False)


@functools.cache
def all_rules() -> dict[str, Rule]:
    return {rule.name: rule for rule in map(Rule, modules(__name__))}


def get_rule(name: str) -> Rule:
    key = name.strip().lower().replace("_", "-")
    if key not in all_rules():
        raise unknown("rule", name, all_rules())
    return all_rules()[key]


def place(module: str) -> str:
    return f"module {module}" if module else "the root module"


def diagnose(evidence: Evidence) -> list[Finding]:
    """The costliest first. Time and memory rank alike, each as a share of its total."""
    return sorted(_findings(evidence), key=lambda finding: -finding.evidence["cost"]["share"])


def _findings(evidence: Evidence) -> Iterator[Finding]:
    peak = evidence.memory.peak if evidence.memory else evidence.program.peak
    seconds = evidence.before.seconds or evidence.program.seconds
    for rule in all_rules().values():
        if not rule.check or (evidence.train and rule.inference_only):
            continue
        for symptom in rule.check(evidence):
            fixes, refusal = _usable(evidence, symptom.fixes)
            knobs, remedy = _remedy(evidence, fixes, for_memory=symptom.size > 0)
            cost = {
                "seconds": symptom.share * seconds,
                "bytes": symptom.size,
                "share": max(symptom.share, symptom.size / peak if peak else 0),
            }
            message = " ".join(
                filter(None, [f"{symptom.message}.", symptom.advice, remedy or refusal])
            )
            message += f"\n{symptom.edit}" if symptom.edit else ""
            details = symptom.evidence | {"cost": cost, "proposed": fixes}
            details |= {"time_share": symptom.share, "gain": _gain(evidence, symptom, fixes)}
            details["wrong"] = symptom.wrong
            yield Finding(rule.name, symptom.module, knobs, message, details)


def _gain(evidence: Evidence, symptom: Symptom, fixes: list[Knobs]) -> float:
    """The share of the time that the cure spares, as far as it was timed. Else all of the cost."""
    if symptom.gain is not None:
        return symptom.gain
    if (cure := symptom.evidence.get("cure")) and cure["equal"]:
        return float(symptom.share * max(0.0, 1 - 1 / cure["speedup"]))
    tried = [trial.lost_share for trial in map(evidence.trial, fixes) if trial]
    return min(symptom.share, max(tried, default=1.0))


def _usable(evidence: Evidence, fixes: list[Knobs]) -> tuple[list[Knobs], str]:
    """The fixes without the values that would do nothing here, and why the first of those would."""
    usable: list[Knobs] = []
    refusals = []
    for fix in fixes:
        kept = {}
        for name, value in fix.items():
            setting = format_knobs({name: value})
            if setting in evidence.idle:
                refusals.append(f"{setting} cannot help: {evidence.idle[setting]}.")
            elif not evidence.train or suits_training({name: value}):
                kept[name] = value
        if kept and kept not in usable:
            usable.append(kept)
    return usable, refusals[0] if refusals else ""


def _remedy(evidence: Evidence, fixes: list[Knobs], for_memory: bool) -> tuple[Knobs, str]:
    """Only what the recipe holds is called a fix, for nothing else was checked for accuracy."""
    if not fixes:
        return {}, ""
    names = {name for fix in fixes for name in fix if for_memory}
    taken = {
        name: value
        for name, value in evidence.recipe.items()
        if name in names or any(fix.get(name) == value for fix in fixes)
    }
    if taken:
        return taken, f"Fix: {format_knobs(taken)}, in the recipe."
    tried = [trial for trial in map(evidence.trial, fixes) if trial]
    for trial in tried:
        if trial.lost_share or (for_memory and trial.saved > 16 * MIB):
            return trial.change, f"{format_knobs(trial.change)} helps, but is not in the recipe."
    untried = [fix for fix in fixes if not evidence.trial(fix)]
    if tried:
        return (untried or fixes)[0], f"{format_knobs(tried[0].change)} gave no gain here."
    return fixes[0], f"Try {format_knobs(fixes[0])}."
