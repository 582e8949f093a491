"""`check --sweep --cluster`: each host sweeps seeds of its own, and shrinks what it finds.

A kernel's fault may show on one kind of CPU only, so no other host could shrink it.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchmedic.core.files import write_text
from torchmedic.engine.cluster.dispatch import Task, open_cluster
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.repro import free_name
from torchmedic.engine.verify.sweep import sweep
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Knobs
from torchmedic.workloads.workload import Workload


def _sweep(
    workload: Workload,
    tolerance: float,
    grad: bool,
    variants: Sequence[Knobs],
    hang: float,
    repro: bool,
    part: tuple[int, int],
    session: Session,
) -> dict[str, bytes]:
    """The files of the repro scripts, by name."""
    folder = session.folder / "repro"
    accuracy = AccuracyCheck(session, workload, ModelInfo(), [], tolerance, grad)
    sweep(accuracy, variants, hang, folder if repro else None, part)
    return {path.name: path.read_bytes() for path in folder.glob("*")}


def sweep_on_hosts(
    accuracy: AccuracyCheck, variants: Sequence[Knobs], hang: float, repro: Path | None
) -> None:
    work = partial(
        _sweep, accuracy.workload, accuracy.tolerance, accuracy.grad, variants, hang, bool(repro)
    )
    with open_cluster(accuracy.session) as cluster:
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
