"""Work for the cluster's tests. It is a module of its own so that a task starts quickly."""

import os
import platform
import time
from pathlib import Path

from fakes import FakeLauncher

from torchmedic.commands.doctor_cluster import _tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.bench.cases import try_case
from torchmedic.engine.cluster import host
from torchmedic.engine.cluster.tasks import _sweep
from torchmedic.engine.verify.repro import free_name
from torchmedic.engine.verify.sweep import Sweeper
from torchmedic.workloads.workload import Workload, target_file


def pose_as(names, dask_worker):
    """Each Dask worker is on the host that its name says."""
    dask_worker.posing = names and host.Host(*[names[dask_worker.name]] * 3)


def posed(dask_worker):
    return getattr(dask_worker, "posing", None) or host.identify()


def alone(marker, session):
    """Fails if another task holds the marker."""
    Path(marker).touch(exist_ok=False)
    session.finish(session.add_result(Workload("w"), {}, "test"))
    time.sleep(0.5)
    Path(marker).unlink()
    return dict(os.environ)


def hang_once(marker, session):
    if Path(marker).exists():
        session.finish(session.add_result(Workload("w"), {}, "test"))
        return "done"
    Path(f"{marker}.new").write_text(f"{os.getpid()} {os.getppid()}")
    Path(f"{marker}.new").rename(marker)
    return time.sleep(120)


def die(session):
    os._exit(3)


def refuse(session):
    raise TorchmedicError("it cannot run", "mend it")


def read(workload, session):
    folder = target_file(workload.target).parent
    files = {path.name for path in folder.parent.rglob("*") if path.is_file()}
    return files, Path(workload.data).read_text()


def fake_sweep(*arguments):
    """The real sweep over workers that find one fault, whose script holds their first seed."""

    def try_seeds(sweeper, session, seeds, seconds):
        sweeper.tallies["baseline"].tried = 10
        failure = {"rule": "wrong-result", "knobs": {}, "seed": seeds[0], "error": 0.5}
        sweeper.failures.append(failure | {"allowed": 1e-4})

    def reduce(sweeper, session, finding, group, seconds, repro):
        (path := free_name(repro, "fault")).write_text(str(group[0]["seed"]))
        finding.evidence["repro"] = str(path)

    Sweeper.try_seeds, Sweeper._reduce = try_seeds, reduce
    return _sweep(*arguments)


def _fake_workers(session):
    """Only a graph or channels-last pays on them."""
    session.launcher = FakeLauncher(
        lambda k: 0.01 if k.get("graph") == "on" or k.get("layout") == "channels_last" else 0.02
    )
    session.clock, session._start = (lambda: session.launcher.now), 0
    return session


def fake_doctor(workload, order, session):
    return _tune(workload, order, _fake_workers(session))


def fake_case(case, session):
    platform.node = lambda: f"worker {os.getppid()}"
    return try_case(case, _fake_workers(session))
