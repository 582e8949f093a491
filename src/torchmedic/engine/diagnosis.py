"""Why the model is slow or fat: profile it before and after, and apply the rules."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchmedic.catalog.knobs import all_knobs, environment
from torchmedic.catalog.rules import diagnose
from torchmedic.core.errors import Unavailable
from torchmedic.core.files import write_text
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.evidence import Evidence, observations, split_memory
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.profile import Observe
from torchmedic.records.run import Finding, Knobs, Variant, format_knobs
from torchmedic.workloads.workload import Workload

# The share of the budget that each side may take, and the most seconds that are of any use.
_ALLOWANCE = {"before": (0.04, 8.0), "after": (0.02, 3.0)}
# A slow model is called twice whatever the allowance, and the first call is the slower.
_LEAST_CALLS = 2.5


class Diagnosis:
    """Writes `observed`, `layers` and `memory` into the run's summary, each by side."""

    def __init__(self, session: Session, workload: Workload, info: ModelInfo) -> None:
        self.session, self.workload, self.info = session, workload, info
        self.spans: dict[str, list[tuple[str, float, float]]] = {}
        self.summary = session.run.summary
        self.summary |= {"observed": {}, "layers": {"before": [], "after": []}}
        self.summary["needs_permission"] = [
            {"knob": name, "value": value, "allow": word}
            for name, knob in all_knobs().items()
            for value in knob.propose(info)
            if (word := knob.permission(value, info)) and not info.train
        ]
        self._findings: list[Finding] = []

    def _seconds(self, side: str) -> float:
        share, most = _ALLOWANCE[side]
        return min(most, share * (self.session.settings.budget or 0))

    @property
    def reserve(self) -> float:
        """The seconds to keep for profiling the winner."""
        return self.info.build_time + max(self._seconds("after"), _LEAST_CALLS * self.info.latency)

    def observe(self, side: str, variant: Variant) -> None:
        """In a worker that is never timed. If that fails, the doctor goes on without it."""
        session, baseline = self.session, side == "before"
        what = "the model as it is" if baseline else "the best variant"
        session.progress.stage(f"profiling {what}")
        request = Observe(self._seconds(side), baseline, self.info.latency, self._builds_its_own())
        try:
            profile = session.ask(self.workload, variant, request)
        except Failure as failure:
            session.run.notes.append(f"Profiling {what} failed: {failure.reason}.")
            return
        seen = asdict(profile.observation)
        self.spans[side], self.summary["layers"][side] = profile.spans, seen.pop("layers")
        self.summary["observed"][side] = seen
        if not baseline:
            self._count_native_arithmetic()

    def _count_native_arithmetic(self) -> None:
        """torch cannot see into a native kernel, but it does the work of the layer as written."""
        layers = self.summary["layers"]
        work = {row["module"]: (row["gflops"] or 0) * row["seconds"] for row in layers["before"]}
        for row in layers["after"]:
            if row["kernel"].startswith("native ") and work.get(row["module"]):
                row["gflops"] = work[row["module"]] / row["seconds"]

    def _builds_its_own(self) -> bool:
        """The mode of a hub's model, or of a saved one, says nothing of the user's code."""
        source, _, _ = self.workload.target.rpartition(":")
        return bool(source) and source.partition(":")[0] not in ("torchvision", "timm", "hf")

    def hints(self) -> list[Knobs]:
        """The findings' proposals, costliest first. A run that is cut short keeps the findings."""
        self.judge()
        return [fix for finding in self._findings for fix in finding.evidence["proposed"]]

    def conclude(self) -> None:
        """Judge again, now that memory and the costs have been measured."""
        run = self.session.run
        assert run.recipe
        results = {"before": run.recipe["baseline"], "after": run.recipe["candidate"]}
        if results["after"] == results["before"]:
            self.summary["observed"].pop("after", None)
            self.summary["layers"]["after"] = []
            self.spans.pop("after", None)
        self.summary["memory"] = {}
        for side, seen in observations(run).items():
            replay = run.result(run.result(results[side]).details["memory_result"])
            if replay.status == "ok":
                self.summary["memory"][side] = asdict(split_memory(replay, seen))
        self.judge()
        self.summary["idle"] = _find_idle_knobs(self.session, self._findings)
        self.judge()

    def judge(self) -> None:
        """Wrong results and crashes, which the accuracy check found, stay ahead of any cost."""
        run = self.session.run
        others = [finding for finding in run.findings if finding not in self._findings]
        self._findings = diagnose(Evidence.of(run))
        run.findings[:] = others + self._findings

    def write_trace(self, path: Path) -> None:
        """One request of each side in Chrome's trace format, which counts in microseconds."""
        events: list[dict[str, Any]] = []
        for pid, (side, spans) in enumerate(self.spans.items(), 1):
            where = {"pid": pid, "tid": 1}
            events.append({"name": "process_name", "ph": "M", "args": {"name": side}} | where)
            rows = {row["module"]: row for row in self.summary["layers"][side]}
            for module, start, seconds in sorted(spans, key=lambda span: span[1]):
                row = rows[module]
                event = {"name": module or row["type"], "cat": row["type"], "ph": "X"}
                event |= {"ts": start * 1e6, "dur": seconds * 1e6}
                events.append(event | where | {"args": {k: row[k] for k in ("kernel", "gflops")}})
        write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n")


def _find_idle_knobs(session: Session, findings: Sequence[Finding]) -> dict[str, str]:
    """Why a knob value that findings advise would do nothing to this model, by its text."""
    idle, results = {}, session.run.results
    working = {setting for r in results if r.status == "ok" for setting in r.knobs.items()}
    for result in results:
        name = result.details.get("knob")
        if name in result.knobs and (name, result.knobs[name]) not in working:
            text = format_knobs({name: result.knobs[name]})
            idle[text] = (result.reason or "").removeprefix(f"{text} has no effect: ")
    for fix in (fix for finding in findings for fix in finding.evidence["proposed"]):
        for name, value in fix.items():
            try:
                environment({name: value}, session.launcher.base_environment)
            except Unavailable as error:
                idle[format_knobs({name: value})] = error.message
    return idle
