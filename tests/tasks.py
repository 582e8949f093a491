"""Work for the cluster's tests. It is a module of its own so that a task starts quickly."""

import os
import platform
import time
from pathlib import Path

from fakes import FakeLauncher

from torchmedic.commands.bench import try_case
from torchmedic.commands.doctor_cluster import _tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster import host
from torchmedic.engine.cluster.sweep import _sweep
from torchmedic.engine.verify import sweep
from torchmedic.engine.verify.repro import free_name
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

    def run_slice(accuracy, seeds, seconds, variants, hang):
        tally = {"knobs": {}, "tried": 10, "raised": {}, "problem": None}
        failure = {"rule": "wrong-result", "knobs": {}, "seed": seeds[0], "error": 0.5}
        failure["allowed"] = 1e-4
        return {"variants": [tally], "failures": [failure]}

    def reduce(session, operator, finding, group, deadline, hang, repro):
        (path := free_name(repro, "fault")).write_text(str(group[0]["seed"]))
        finding.evidence["repro"] = str(path)

    sweep.run_slice, sweep._reduce = run_slice, reduce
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


def fake_case(session, case, seconds):
    platform.node = lambda: f"worker {os.getppid()}"
    return try_case(_fake_workers(session), case, seconds)
