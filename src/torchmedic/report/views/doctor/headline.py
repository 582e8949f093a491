"""The two sides that the doctor confirmed, and the first lines of its report on them."""

from typing import Any, NamedTuple

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.core.units import format_size, format_time
from torchmedic.records import noise
from torchmedic.records.goal import Goal, saving
from torchmedic.records.run import Comparison, Result, Run, format_knobs
from torchmedic.report import phrases
from torchmedic.report.coverage import summarise_coverage
from torchmedic.report.generation import refused_for_its_text, same_tokens
from torchmedic.report.scores import score_sentence

_AS_IT_IS = "the recipe changes nothing"


class Outcome(NamedTuple):
    """With an empty recipe, `after` is `before` and there is no `timing`."""

    before: Result
    after: Result
    timing: Comparison | None

    @property
    def sides(self) -> dict[str, Result]:
        return {"before": self.before} | (
            {} if self.after is self.before else {"after": self.after}
        )


def outcome_of(run: Run) -> Outcome:
    assert run.recipe is not None
    before, after = run.result(run.recipe["baseline"]), run.result(run.recipe["candidate"])
    return Outcome(before, after, None if after is before else run.comparison(after.id))


def adds_nothing(run: Run) -> bool:
    """Whether the recipe is what `torchmedic run` does without one, at the threads it was given."""
    recipe = run.recipe or {"knobs": {}}
    given = {"threads": run.options.get("threads")}
    knobs = dict(recipe["knobs"].items() - given.items())
    return knobs == DEFAULTS and not recipe["layers"]


def server_setup(run: Run, result: Result) -> str:
    threads = int(result.knobs.get("threads", run.summary["threads"]))
    workers = phrases.count(result.params["workers"], "worker")
    return f"{workers} of {phrases.count(threads, 'thread')}"


def conclusion(run: Run) -> str:
    summary = run.summary
    before, after, timing = outcome_of(run)
    if timing is None:
        return _why_empty(run, before)
    cured = "The model as it is gives wrong results, so the recipe changes its answers."
    opening = f"{cured} " if summary["outcome"] == "cured" else ""
    serves = "workers" in summary
    subject = "Plain torchmedic run" if adds_nothing(run) else "The recipe"
    if serves:
        subject = f"With {server_setup(run, after)}, the recipe"
    saved = 0 if serves else saving(before, after)
    memory = f"needs {format_size(abs(saved))} {'less' if saved > 0 else 'more'} memory"
    noticeable = abs(saved) > max(
        noise.MEMORY_NOISE, noise.MARGIN * (before.value("rss_peak") or 0)
    )
    if timing.verdict == "inconclusive":
        effect = f"effect on speed is inconclusive: {_open_figure(vars(timing))}."
        if summary["outcome"] == "inconclusive":
            effect += f" {_way_to_settle(summary['inconclusive'])}"
        if noticeable:
            return f"{opening}{subject} {memory}. Its {effect}"
        return f"{opening}{subject}'s {effect}"
    ratio = f"{timing.speedup:.2f}x"
    speed = f"serves {ratio} the requests a second" if serves else f"is {ratio} as fast"
    interval = f"95% interval: {phrases.interval(vars(timing))}"
    memory = f", {'and' if saved > 0 else 'but'} {memory}" if noticeable else ""
    return f"{opening}{subject} {speed} ({interval}){memory}."


def assurance(run: Run) -> str:
    """With what could not be probed, since that is left unverified too."""
    unprobed = [note for note in run.notes if note.startswith("Not probed")]
    gate = run.summary.get("gate")
    tokens = same_tokens(run.result(gate)) if gate else ""
    return " ".join(filter(None, [score_sentence(run), summarise_coverage(run), tokens, *unprobed]))


def _open_figure(timing: dict[str, Any]) -> str:
    measured = f"it measured {timing['speedup']:.2f}x"
    if timing["low"] is None:
        return f"{measured}, from too few requests for an interval"
    return f"{measured}, but its 95% interval runs from {phrases.interval(timing)}"


def _way_to_settle(open_answer: dict[str, Any]) -> str:
    return f"--budget {open_answer['budget'] // 60}m would probably settle it."


def _why_empty(run: Run, before: Result) -> str:
    summary = run.summary
    goal = Goal(summary["goal"], summary.get("max_memory"), summary.get("max_latency"))
    if summary["outcome"] == "unverifiable":
        return f"This model is not verified: no change could be checked on it, so {_AS_IT_IS}."
    if open_answer := summary.get("inconclusive"):
        return (
            f"The gain of {format_knobs(open_answer['knobs'])} is inconclusive: "
            f"{_open_figure(open_answer)}. {_AS_IT_IS.capitalize()}. {_way_to_settle(open_answer)}"
        )
    if not goal.fits(before):
        limits = [f"--max-memory {format_size(goal.max_memory)}"] if goal.max_memory else []
        limits += [f"--max-latency {format_time(goal.max_latency)}"] if goal.max_latency else []
        return f"Nothing fits in {' and '.join(limits)}, so {_AS_IT_IS}."
    if refused_for_its_text(run):
        return f"No change that keeps the generated text was faster, so {_AS_IT_IS}."
    nothing = "Nothing that the budget had room for" if summary.get("untried") else "Nothing"
    return f"{nothing} was measurably better than the model as it is, so {_AS_IT_IS}."
