"""`bench` and `check --sweep` as tasks for the hosts of a cluster."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import write_text
from torchmedic.engine.bench.cases import try_case
from torchmedic.engine.cluster.dispatch import Task, open_cluster
from torchmedic.engine.cluster.uploads import portable
from torchmedic.engine.session import Session
from torchmedic.engine.verify.repro import free_name
from torchmedic.engine.verify.sweep import Sweeper
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.run import Result


def on_hosts(
    session: Session, cases: Sequence[BenchCase]
) -> list[tuple[list[Result], TorchmedicError | None]]:
    """Each case is a task, so that a comparison stays whole on one host."""
    travelling = [replace(case, workload=portable(case.workload)) for case in cases]
    tasks = [Task(case.label, partial(try_case, case)) for case in travelling]
    with open_cluster(session, [case.workload for case in cases]) as cluster:
        outcomes = [outcome for _, outcome in sorted(cluster.run(tasks), key=lambda pair: pair[0])]
    run, labels = session.run, dict[str, list[str]]()
    # In the order of the cases, and not as they ended.
    run.results = [result for outcome in outcomes for result in outcome.run.results]
    for case, outcome in zip(cases, outcomes, strict=True):
        machine = outcome.run.machine
        labels.setdefault(f"{machine['host']}, which has {machine['cpu']}", []).append(case.label)
    for host, own in labels.items():
        run.notes.append(f"Measured on {host}{': ' + '; '.join(own) if len(labels) > 1 else ''}.")
    return [outcome.value for outcome in outcomes]


def _sweep(
    sweeper: Sweeper, repro: bool, part: tuple[int, int], session: Session
) -> dict[str, bytes]:
    """The files of the repro scripts, by name."""
    folder = session.folder / "repro"
    sweeper.run(session, folder if repro else None, part)
    return {path.name: path.read_bytes() for path in folder.glob("*")}


def sweep_on_hosts(sweeper: Sweeper, session: Session, repro: Path | None) -> None:
    """Each host sweeps seeds of its own, and shrinks what it finds.

    A kernel's fault may show on one kind of CPU only, so no other host could shrink it.
    """
    work = partial(_sweep, sweeper, bool(repro))
    with open_cluster(session) as cluster:
        count = len({host.identity for host in cluster.hosts().values()})
        tasks = [
            Task(f"part {index + 1} of {count} of the sweep", partial(work, (index, count)))
            for index in range(count)
        ]
        for _, outcome in cluster.run(tasks):
            if outcome.error:
                raise outcome.failure()
            if count > 1:
                outcome.name_the_host()
            for evidence in (finding.evidence for finding in outcome.run.findings):
                if repro and "repro" in evidence:
                    theirs = Path(evidence["repro"])
                    path = free_name(repro, theirs.stem)
                    write_text(path, outcome.value[theirs.name].decode())
                    if data := outcome.value.get(f"{theirs.stem}.pt"):
                        path.with_suffix(".pt").write_bytes(data)
                    evidence["repro"] = str(path)
