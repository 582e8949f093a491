"""Chooses the gate's probes, and has their references computed once."""

import uuid
from dataclasses import dataclass

from torchmedic.core.machine import usable_cores
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.protocol.load import Build
from torchmedic.core.protocol.verify import CountElements, SaveReference
from torchmedic.core.workload import Workload
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session

# float64 with oneDNN off, and the plain path after it, take about this many times the baseline.
_REFERENCE_COST = 8
# A reference is not timed, so for a model this slow it is worth a launch to use every core.
_SLOW = 0.5


@dataclass(frozen=True)
class Probe:
    kind: str
    size: str
    path: str
    float64: bool
    plain_error: float
    allowed: float
    # What the plain path took, which is about what checking the layers takes.
    seconds: float
    # Whether its layers are checked even if the whole output is right.
    layers: bool
    random: bool = False

    @property
    def name(self) -> str:
        values = "your data" if self.kind == "data" else f"{self.kind} input"
        return values if self.size == "small" else f"{values} of {self.size} size"


def make_probes(
    session: Session, workload: Workload, info: ModelInfo, seconds: float
) -> list[Probe]:
    """Probes whose references take about `seconds` in all. Empty, if none can judge anything."""
    session.progress.stage("computing references")
    knobs, start = session.settings.fixed_knobs, session.clock()
    if info.mean_latency > _SLOW:
        knobs = knobs | {"threads": max(info.threads, usable_cores())}
    probes: list[Probe] = []
    left_out: list[str] = []
    process: Process | None = None

    def worker() -> Process:
        nonlocal process
        if process is None or not process.alive:
            process = session.start(knobs)
            session.call(process, Build(workload))
        return process

    try:
        plan = session.call(worker(), CountElements(["small", "odd", "typical", "large"]))
    except Failure as failure:
        session.run.notes.append(f"No reference could be computed: {failure.reason}.")
        return []
    own = "data" if plan["has_data"] else "random"
    wanted = list(dict.fromkeys((kind, "small") for kind in (own, "flat", "random", "offset")))
    if info.varying:
        wanted += [(own, "odd"), (own, "large")]
    for number, (kind, size) in enumerate(wanted):
        share = plan["elements"][size] / max(1, plan["elements"]["typical"])
        cost, left = _REFERENCE_COST * info.latency * share, seconds - (session.clock() - start)
        essential = not probes or kind == "flat" or size in ("odd", "large")
        if cost / 3 > left and not essential:
            left_out.append(f"{kind} input ({size}), for lack of time")
            continue
        unfolded = 8 * info.largest_unfolded * share
        float64 = cost <= left / min(2, len(wanted) - number) and not info.random
        float64 &= unfolded + 4 * info.rss < (session.settings.kill_memory or float("inf")) / 2
        path = str(session.folder / f"{uuid.uuid4().hex}.pt")
        try:
            found = session.call(worker(), SaveReference(kind, size, float64, path))
        except Failure as failure:
            left_out.append(f"{kind} input ({size}), where the plain path fails ({failure.reason})")
            continue
        if found.pop("useful"):
            layers = not probes or found["seconds"] <= seconds / 6
            probes.append(Probe(kind, size, path, layers=layers, **found))
        else:
            left_out.append(
                f"{kind} input ({size}), where rounding alone gives {found['plain_error']:.0e}"
            )
    if process:
        process.close()
    if stand_ins := [probe.name for probe in probes if not probe.float64]:
        random = any(probe.random for probe in probes)
        why = "The model draws random numbers" if random else "float64 did not run or fit"
        session.run.notes.append(
            f"{why}, so the plain path is the reference for {', '.join(stand_ins)}."
        )
    if left_out:
        session.run.notes.append(f"Not probed: {'; '.join(left_out)}.")
    return probes
