"""Count the subnormal, NaN and infinite values in a checkpoint, and write a flushed copy."""

import re
import shutil
import tempfile
from pathlib import Path

from torchmedic.checkpoints import reading
from torchmedic.checkpoints.contents import named_tensors
from torchmedic.checkpoints.floats import KINDS, NARROW
from torchmedic.checkpoints.shards import Checkpoint, find_checkpoint
from torchmedic.checkpoints.stored import Stored
from torchmedic.commands.outputs import open_session
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.extras import require_doctor_extra
from torchmedic.engine.session import Session
from torchmedic.engine.settings import check_outputs, parse_settings
from torchmedic.records.run import Finding, Metric, Result, Run

# Dtypes that may hold floats which cannot be read: six-bit ones, NumPy's records and raw bytes.
_OPAQUE = re.compile(r"b?float|complex|void|[FC]\d")


def scan(
    path: Path, flush: Path | None = None, json: Path | None = None, html: Path | None = None
) -> Run:
    require_doctor_extra()
    settings, checkpoint = parse_settings(json=json, html=html), find_checkpoint(path)
    inputs = tuple(map(str, checkpoint.files + checkpoint.companions + checkpoint.passed_over))
    if flush:
        _check_destination(flush, checkpoint)
    copy = None if flush and flush.is_dir() else flush
    check_outputs(settings.outputs | {"--flush": copy}, inputs)
    listed = {
        shard: list(named_tensors(reading.read_contents(shard))) for shard in checkpoint.shards
    }
    with open_session("scan", settings, {"--flush": flush}) as session:
        run = session.run
        run.summary |= {"file": str(path), "shards": len(listed), "flushed": None}
        subnormal = {shard: _count(session, shard, tensors) for shard, tensors in listed.items()}
        _conclude(run, checkpoint, flush is not None)
        if flush:
            session.progress.stage(f"writing {flush}")
            _write_copy(checkpoint, flush, subnormal)
            run.summary["flushed"] = str(flush)
    return run


def _check_destination(flush: Path, checkpoint: Checkpoint) -> None:
    if flush.exists():
        if any(flush.samefile(path) for path in (*checkpoint.shards, checkpoint.folder) if path):
            raise TorchmedicError(
                f"--flush '{flush}' is the input, which scan never changes", "give another name"
            )
        if not (checkpoint.folder and flush.is_dir() and not any(flush.iterdir())):
            raise TorchmedicError(
                f"--flush '{flush}' exists and would be lost", "remove it, or give a new name"
            )
    if checkpoint.folder and flush.suffix in (".json", ".safetensors"):
        raise TorchmedicError(
            f"--flush '{flush}' names a file, and a copy of this checkpoint is a folder",
            f"write it like --flush {flush.parent / flush.name.partition('.')[0]}",
        )


def _count(session: Session, shard: Path, tensors: list[Stored]) -> list[Stored]:
    """Record a result for each float tensor, and return those with subnormal values."""
    session.progress.stage(f"scanning {shard}")
    results, found = session.run.results, []

    def add(tensor: Stored) -> Result:
        params = {"file": shard.name, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        results.append(Result(f"r{len(results)}", tensor.name, params, stage="scan"))
        return results[-1]

    for tensor, counts in reading.count(shard, [tensor for tensor in tensors if tensor.format]):
        counts["values"] = tensor.values
        add(tensor).metrics = {name: Metric(number, "") for name, number in counts.items()}
        found += [tensor] if counts["subnormal"] else []
        session.progress.tick(session.left)
        session.save()
    for tensor in tensors:
        if not tensor.format and _OPAQUE.match(tensor.dtype):
            result = add(tensor)
            result.status, result.reason = "skipped", f"{tensor.dtype} is not a known float format"
    return found


def _conclude(run: Run, checkpoint: Checkpoint, flushing: bool) -> None:
    run.summary["values"] = sum(result.value("values") or 0 for result in run.results)
    for kind in KINDS:
        run.summary[kind] = sum(result.value(kind) or 0 for result in run.results)
    for result in run.results:
        name, counts = result.workload, {k: int(result.value(k) or 0) for k in (*KINDS, "values")}
        for rule, kinds in [("denormal-weights", KINDS[:1]), ("non-finite-weights", KINDS[1:])]:
            what = [f"{counts[k]} {k.replace('nan', 'NaN')}" for k in kinds if counts[k]]
            if what:
                message = f"{name} holds {' and '.join(what)} among {counts['values']} values"
                run.findings.append(Finding(rule, None, {}, message, {"tensor": name} | counts))
    dtypes = {result.params["dtype"] for result in run.results if result.value("subnormal")}
    if narrow := sorted(dtype for dtype in dtypes if dtype.startswith(NARROW)):
        advice = "check the copy's accuracy" if flushing else "leave them as they are"
        run.notes.append(
            f"Subnormal values of {' and '.join(narrow)} are normal in float32, so they cost a CPU "
            f"no time there, and they are large enough to matter to a model: {advice}."
        )
    if checkpoint.passed_over:
        names = ", ".join(path.name for path in checkpoint.passed_over)
        run.notes.append(f"Also in the folder, and neither read nor copied: {names}.")


def _write_copy(checkpoint: Checkpoint, flush: Path, subnormal: dict[Path, list[Stored]]) -> None:
    """The copy takes its name in one step, so a failure or an interrupt leaves no half of it."""
    for shard, tensors in subnormal.items():
        if inline := [tensor.name for tensor in tensors if tensor.storage.inline is not None]:
            raise TorchmedicError(
                f"--flush cannot zero the subnormal values of {inline[0]!r} in '{shard}': "
                "it is a NumPy array within the pickle",
                "save it as a tensor, or with numpy.savez",
            )
    real = flush.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".torchmedic-", dir=real.parent) as scratch:
            copy = Path(scratch, "copy")
            for source in checkpoint.files + checkpoint.companions:
                target = copy / source.relative_to(checkpoint.folder or source)
                target.parent.mkdir(parents=True, exist_ok=True)
                if source in subnormal:
                    reading.write_flushed(source, target, subnormal[source])
                else:
                    shutil.copyfile(source, target)
            copy.replace(real)
    except OSError as error:
        raise TorchmedicError(
            f"cannot write --flush '{flush}': {error.strerror}", "choose another place"
        ) from None
