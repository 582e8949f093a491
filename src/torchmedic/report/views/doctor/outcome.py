"""The two sides that the doctor confirmed, which every part of its report speaks of."""

from typing import NamedTuple

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.records.run import Comparison, Result, Run
from torchmedic.report import phrases


class Outcome(NamedTuple):
    """With an empty recipe, `after` is `before` and there is no `timing`."""

    before: Result
    after: Result
    timing: Comparison | None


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
