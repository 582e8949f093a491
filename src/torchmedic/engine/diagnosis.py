"""Why the model is slow or fat: watch it before and after, and apply the rules."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchmedic.catalog.rules import diagnose
from torchmedic.core.evidence import Evidence, split_memory
from torchmedic.core.files import write_text
from torchmedic.core.goal import Goal
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.protocol.profile import Observe
from torchmedic.core.records import Finding, Knobs, Variant
from torchmedic.core.workload import Workload
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session

# The share of the budget that each side may take, and the most seconds that are of any use.
_ALLOWANCE = {"before": (0.04, 8.0), "after": (0.02, 3.0)}
# The search opens with these, in combinations of its own.
_OPENING_KNOBS = {"layout", "prepack", "fuse", "onednn"}


class Diagnosis:
    """Writes `observed`, `layers` and `memory` into the run's summary, each by side."""

    def __init__(self, session: Session, workload: Workload, info: ModelInfo) -> None:
        self.session, self.workload, self.info = session, workload, info
        self.spans: dict[str, list[Any]] = {}
        self.summary = session.run.summary
        self.summary |= {"observed": {}, "layers": {"before": [], "after": []}}
        self._findings: list[Finding] = []

    def _seconds(self, side: str) -> float:
        share, most = _ALLOWANCE[side]
        return min(most, share * (self.session.settings.budget or 0))

    @property
    def reserve(self) -> float:
        """The seconds to keep for watching the winner."""
        return self.info.build_time + max(self._seconds("after"), 4 * self.info.latency)

    def observe(self, side: str, variant: Variant) -> None:
        """In a worker that is never timed. If that fails, the doctor goes on without it."""
        session = self.session
        what = "the model as it is" if side == "before" else "the best variant"
        session.progress.stage(f"watching {what}")
        try:
            with session.worker_with(self.workload, variant) as process:
                profile = session.call(process, Observe(self._seconds(side), side == "before"))
        except Failure as failure:
            session.run.notes.append(f"Watching {what} failed, layer by layer: {failure.reason}.")
            return
        seen = asdict(profile.observation)
        if not self._builds_its_own():
            seen["training"] = None
        self.spans[side], self.summary["layers"][side] = profile.spans, seen.pop("layers")
        self.summary["observed"][side] = seen

    def _builds_its_own(self) -> bool:
        """The mode of a hub's model, or of a saved one, says nothing of the user's code."""
        source, _, _ = self.workload.target.rpartition(":")
        return bool(source) and source.partition(":")[0] not in ("torchvision", "timm", "hf")

    def hints(self, fixed: Knobs, goal: Goal) -> list[Knobs]:
        """The findings' proposals, costliest first. A run that is cut short keeps the findings."""
        self._judge()
        proposed = [fix for finding in self._findings for fix in finding.evidence["proposed"]]
        if goal.name == "memory":  # Growth is not yet measured, so it has no part in the ranking.
            proposed.sort(key=lambda fix: not fix.keys() & {"cache", "bucket"})
        return [
            fix
            for fix in proposed
            if not (fix.keys() <= _OPENING_KNOBS or fix.keys() & fixed.keys())
        ]

    @property
    def urgent(self) -> list[Knobs]:
        """The likeliest cure of each finding that takes most of the time. No kernel gives more."""
        found = (finding.evidence for finding in self._findings)
        return [fix for e in found if e["cost"]["share"] > 0.5 for fix in e["proposed"][:1]]

    def conclude(self) -> None:
        """Judge again, now that memory and the costs have been measured."""
        run = self.session.run
        assert run.recipe
        results = {"before": run.recipe["baseline"], "after": run.recipe["candidate"]}
        if results["after"] == results["before"]:
            self.summary["observed"].pop("after", None)
            self.summary["layers"]["after"] = []
            self.spans.pop("after", None)
        evidence, self.summary["memory"] = Evidence.of(run), {}
        for side in self.summary["observed"]:
            replay = run.result(run.result(results[side]).details["memory_result"])
            if replay.status == "ok":
                memory = split_memory(replay, getattr(evidence, side))
                self.summary["memory"][side] = asdict(memory)
        self._judge()

    def _judge(self) -> None:
        """Wrong results and crashes, which the gate found, stay ahead of any cost."""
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
