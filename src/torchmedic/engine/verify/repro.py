"""From a finding to a script for a bug report: one operator, the smallest shape, confirmed."""

import copy
import itertools
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from torchmedic.catalog.knobs import environment, get_knob
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import check_writable, write_text
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.engine.verify.shrink import shrink
from torchmedic.records.case import Case, describe, script, tensors_of
from torchmedic.records.protocol.verify import AttemptCase, CaptureCase, ProbeInput
from torchmedic.records.run import Finding, Variant
from torchmedic.workloads.workload import Workload

# The mean and spread of the first tensor, in the order in which they replace the user's values.
_VALUES = ([0, 1], [1, 0.01], [1, 0.001], [4, 1])
# A fault must stay this far beyond the allowed error, or another CPU's rounding may hide it.
_MARGIN = 4
_ENDS = ("crashed", "timeout")
# Seconds for a script to import torch, on a busy machine.
_STARTUP = 60


def check_folder(folder: Path) -> None:
    """Fail before the run. The folder itself is made only when there is a script for it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise TorchmedicError(f"--repro '{folder}': '{existing}' is a file", "name a folder")
    check_writable(existing / "repro.py", "--repro")


@dataclass
class Reducer:
    """Reduces one finding. `patience` is the silence after which one operator has hung."""

    session: Session
    workload: Workload
    variant: Variant
    finding: Finding
    patience: float
    # Failing cases, from the one that the model ran to the smallest.
    steps: list[Case] = field(default_factory=list)
    _process: Process | None = None

    def __post_init__(self) -> None:
        self._data = self.session.folder / f"{uuid.uuid4().hex}.pt"

    def reduce(self, deadline: float) -> bool:
        """Whether one operator shows the fault alone. It is shrunk until the clock's `deadline`."""
        try:
            if captured := self._capture():
                self.steps = [captured]
                self._generalise(captured, deadline)
                self.finding.evidence["smallest"] = describe(self.steps[-1])
        finally:
            self._retire()
        return bool(self.steps)

    def _capture(self) -> Case | None:
        evidence = self.finding.evidence
        probe = ProbeInput(**evidence.get("input", {"kind": "random"}))
        backward = bool(evidence.get("backward") or evidence.get("gradient"))
        request = CaptureCase(probe, self.finding.module or "", backward, str(self._data))
        try:
            return self.session.ask(self.workload, self.variant, request)
        except Failure as failure:
            tested = failure.status in _ENDS and failure.details.get("testing")
            return failure.details.get("case") if tested else None

    def _generalise(self, captured: Case, deadline: float) -> None:
        for values in _VALUES:
            case = copy.deepcopy(captured) | {"data": False}
            for first in [spec for spec in tensors_of(case) if "float" in spec["dtype"]][:1]:
                first["values"] = values
            if (ratio := self._attempt(case)) > 1:
                least = min(_MARGIN, (ratio + 1) / 2)
                self.steps += shrink(
                    case,
                    lambda smaller: self._attempt(smaller) > least,  # noqa: B023
                    lambda: self.session.clock() < deadline,
                )
                return

    def _retire(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def _attempt(self, case: Case) -> float:
        """The error over the allowed error, where a crash counts as a large one."""
        used, crash = self._process is not None, self.finding.rule == "kernel-crash"
        try:
            self._process = self._process or self.session.start(self.variant.knobs)
            pending = self._process.send(AttemptCase(case, str(self._data)))
            ratio = pending.result(min(self.patience, self.session.patience))
        except Failure as failure:
            self._retire()
            if failure.status not in _ENDS or self.session.patience <= 0:
                return 0.0
            if used:  # An earlier case may have corrupted the heap.
                return self._attempt(case)
            return 1e9 if crash and failure.details.get("testing") else 0.0
        return 0.0 if crash and not self.finding.evidence.get("backward") else ratio

    def write(self, folder: Path) -> None:
        """Write the smallest script that fails in a process of its own, and tell the finding."""
        evidence, drawn = self.finding.evidence, [s for s in self.steps if not s["data"]]
        # What overran a buffer in a worker may go unnoticed in a new process, unless it is larger.
        order = [*drawn[-1:], *drawn[len(drawn) // 2 :][:1], *drawn[:1], *self.steps[:1]]
        for case in {id(case): case for case in order}.values():
            text = self._script(case)
            if outcome := self._confirm(text):
                operator = case["function"].rpartition(".")[2].strip("_")
                stem = f"{self.finding.rule}_{operator}".replace("-", "_").lower()
                path = free_name(folder, stem)
                write_text(path, text)
                if case["data"]:
                    shutil.copyfile(self._data, path.with_suffix(".pt"))
                evidence |= {"repro": str(path), "repro_outcome": outcome}
                evidence |= {"repro_holds_data": case["data"], "smallest": describe(case)}
                return
        if self.session.patience <= 0:
            evidence["no_repro"] = "the budget ran out"
        elif self.steps:
            evidence["no_repro"] = "the operator did not fail in a script of its own"
        else:
            evidence["no_repro"] = "no single torch operator fails alone"

    def _script(self, case: Case) -> str:
        machine, knobs = self.session.run.machine, self.variant.knobs
        what = "crashes or hangs" if self.finding.rule == "kernel-crash" else "is wrong"
        title = f"{'The backward pass of ' if case['backward'] else ''}{describe(case)} {what}."
        origin = (
            f"Found by torchmedic {machine['torchmedic']} with {case['versions']}.\n"
            f"CPU: {machine['cpu']}. System: {machine['system']}.\n"
        )
        if case["data"]:
            origin += (
                "Random values did not show the fault, so the .pt file beside this script holds "
                "REAL WEIGHTS AND DATA of this operator. Check that you may share them."
            )
        else:
            origin += "All values are random: none of a model's weights or data are here."
        isa = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
        settings = {k: v for k, v in machine["environment"].items() if k in isa}
        settings |= environment({k: v for k, v in knobs.items() if get_knob(k).changes_numbers}, {})
        return script(case, title, origin, settings, min(_STARTUP, 2 * self.patience))

    def _confirm(self, text: str) -> str | None:
        """How the script fails, if it does. An exception in it is not the fault."""
        path, python = self._data.with_suffix(".py"), self.variant.knobs.get("python")
        path.write_text(text)
        try:
            done = subprocess.run(
                [str(python or sys.executable), str(path)],
                cwd=path.parent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(0, min(_STARTUP + 2 * self.patience, self.session.patience)),
            )
        except subprocess.TimeoutExpired:
            return None
        if done.returncode < 0:
            return "crashes"
        if "Timeout (" in done.stderr:
            return "hangs"
        return "is wrong" if "WRONG:" in done.stderr else None


def free_name(folder: Path, stem: str) -> Path:
    """No earlier file is replaced."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TorchmedicError(f"cannot make --repro '{folder}': {error.strerror}") from None
    paths = (folder / f"{stem}{f'_{n}' if n > 1 else ''}.py" for n in itertools.count(1))
    return next(p for p in paths if not (p.exists() or p.with_suffix(".pt").exists()))
