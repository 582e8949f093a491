"""The two sides that the doctor confirmed, which every part of its report speaks of."""

from typing import NamedTuple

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


def server_setup(run: Run, result: Result) -> str:
    threads = int(result.knobs.get("threads", run.summary["threads"]))
    workers = phrases.count(result.params["workers"], "worker")
    return f"{workers} of {phrases.count(threads, 'thread')}"
