"""`bench --cluster`: each case is a task, so that a comparison stays whole on one host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torchmedic.engine.cluster.dispatch import Task, open_cluster
from torchmedic.engine.cluster.uploads import portable
from torchmedic.engine.session import Session
from torchmedic.records.bench_case import BenchCase

_T = TypeVar("_T")


def _measure(
    measure: Callable[[Session, BenchCase, float], _T], case: BenchCase, session: Session
) -> _T:
    return measure(session, case, session.left)


def on_hosts(
    session: Session, cases: Sequence[BenchCase], measure: Callable[[Session, BenchCase, float], _T]
) -> list[_T]:
    """What `measure` gives for each case. The run lists their results in the cases' order."""
    tasks = [
        Task(
            case.label, partial(_measure, measure, replace(case, workload=portable(case.workload)))
        )
        for case in cases
    ]
    with open_cluster(session, [case.workload for case in cases]) as cluster:
        outcomes = [outcome for _, outcome in sorted(cluster.run(tasks), key=lambda pair: pair[0])]
    run, labels = session.run, dict[str, list[str]]()
    run.results = [result for outcome in outcomes for result in outcome.run.results]
    for case, outcome in zip(cases, outcomes, strict=True):
        machine = outcome.run.machine
        labels.setdefault(f"{machine['host']}, which has {machine['cpu']}", []).append(case.label)
    for host, own in labels.items():
        run.notes.append(f"Measured on {host}{': ' + '; '.join(own) if len(labels) > 1 else ''}.")
    return [outcome.value for outcome in outcomes]
