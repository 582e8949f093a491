"""One matrix of the sparse study, in each backend and storage type."""

import re
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import format_size
from torchmedic.engine.measure.contenders import SparseProduct
from torchmedic.engine.measure.interleave import interleave
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol import Request
from torchmedic.records.protocol.sparse import (
    InspectProduct,
    LoadProduct,
    PrepareMatrices,
    ProductInfo,
    WarmUpProduct,
)
from torchmedic.records.run import Knobs, Metric, Result, Variant
from torchmedic.workloads.workload import Workload


def measure_sparse(session: Session, case: BenchCase, deadline: float) -> list[Result]:
    session.launcher.preload(["scipy.sparse", "memray"])
    session.launcher.prepare(case.variants)
    with tempfile.TemporaryDirectory(dir=session.folder) as folder:
        sizes = _prepare(session, case, folder)
        workload = replace(case.workload, params=case.workload.params | sizes | {"folder": folder})
        session.progress.stage(f"measuring the memory of {case.label}")
        found = [_inspect(session, case, workload, knobs) for knobs in case.variants]
        runnable = [
            k for k, f in zip(case.variants, found, strict=True) if isinstance(f, ProductInfo)
        ]
        timed = iter(_time(session, case, workload, runnable, deadline))
        results = []
        for knobs, inspected in zip(case.variants, found, strict=True):
            if isinstance(inspected, Failure):
                results.append(session.add_result(workload, knobs, "bench"))
                session.finish(results[-1], inspected)
            else:
                results.append(next(timed))
                _record(session, results[-1], inspected)
            del results[-1].params["folder"]
    return results


def _prepare(session: Session, case: BenchCase, folder: str) -> dict[str, Any]:
    session.progress.stage(f"making the matrices: {case.label}")
    workload = case.workload
    request = PrepareMatrices(workload.params, workload.seed, folder, session.settings.kill_memory)
    try:
        with session.worker(session.settings.fixed_knobs) as process:
            return session.call(process, request)
    except Failure as failure:
        raise failure.as_error("the matrices cannot be made: ") from failure


def _dense_bytes(params: dict[str, Any], knobs: Knobs) -> int:
    """Of the part of the left side that this variant holds dense, or makes dense to multiply."""
    rows: int = params["lhs_row_dim"]
    falls_back = knobs["backend"] == "mxnet" and not params["only_storage"]
    if knobs["lhs"] == "row_sparse" and not falls_back:
        rows = params["filled_rows"]
    return 4 * rows * int(params["lhs_col_dim"]) if knobs["lhs"] in ("default", "row_sparse") else 0


def _inspect(
    session: Session, case: BenchCase, workload: Workload, knobs: Knobs
) -> ProductInfo | Failure:
    size = _dense_bytes(workload.params, knobs)
    # All variants are alive together in a benchmark, and building may take a second copy.
    room = session.settings.kill_memory // (1 + len(case.variants))
    if size > room:
        reason = f"its dense form needs {format_size(size)}; there is room for {format_size(room)}"
        return Failure("skipped", reason, {"dense_bytes": size})
    try:
        with session.worker(knobs) as process:
            found = session.call(process, InspectProduct(workload.params, knobs))
        if workload.params["massif"]:
            session.progress.stage(f"running {knobs['backend']} {knobs['lhs']} under Massif")
            calls: list[Request[Any]] = [LoadProduct(workload.params, knobs)]
            if not workload.params["only_storage"]:
                calls.append(WarmUpProduct())
            folder = Path(workload.params["folder"])
            found.sizes["massif_peak"] = _massif_peak(session, knobs, calls, folder)
    except Failure as failure:
        return failure
    return found


def _time(
    session: Session, case: BenchCase, workload: Workload, variants: list[Knobs], deadline: float
) -> list[Result]:
    if workload.params["only_storage"] or not variants:
        results = [session.add_result(workload, knobs, "bench") for knobs in variants]
        for result in results:
            session.finish(result)
        return results
    session.progress.stage(f"timing {case.label}")
    launches = case.launches_within(deadline - session.clock(), 1.0)
    schedule = Schedule("bench", case.seconds * len(variants), launches)
    product = partial(SparseProduct, session, workload, ModelInfo())
    return interleave([product(Variant(knobs), schedule) for knobs in variants])


def _record(session: Session, result: Result, found: ProductInfo) -> None:
    sizes = found.sizes.items()
    result.metrics |= {name: Metric(size, "B") for name, size in sizes if size is not None}
    result.metrics["build_time"] = Metric(found.build_time, "s")
    result.details |= found.details
    if found.error is not None:
        error, allowed = found.error, result.params["allowed_error"]
        result.metrics["error"] = Metric(error, "")
        if not error <= allowed:
            result.details["mismatch"] = (
                f"the product is off by {error:.2g}, where {allowed:.2g} is allowed"
            )


def require_valgrind() -> str:
    if path := shutil.which("valgrind"):
        return path
    raise TorchmedicError("--massif needs valgrind, which is not on the PATH", "install valgrind")


def _read_peak(text: str) -> int | None:
    """The most bytes asked for in any snapshot, without the allocator's own overhead."""
    return max(map(int, re.findall(r"^mem_heap_B=(\d+)", text, re.MULTILINE)), default=None)


def _massif_peak(
    session: Session, knobs: Knobs, calls: Sequence[Request[Any]], folder: Path
) -> int:
    """The heap peak of a fresh worker that answers `calls`, its imports included."""
    script, output = folder / "massif", folder / "massif.out"
    output.unlink(missing_ok=True)
    python = str(knobs.get("python", sys.executable))
    options = ["--tool=massif", "--depth=1", "--peak-inaccuracy=0.1", f"--massif-out-file={output}"]
    script.write_text(
        f'#!/bin/sh\nexec {shlex.join([require_valgrind(), *options, python])} "$@"\n'
    )
    script.chmod(0o700)
    with session.worker(knobs | {"python": str(script)}, fresh=True) as process:
        for request in calls:
            session.call(process, request)
        # Massif writes its file only if the worker ends by itself.
        process.channel.connection.shutdown(socket.SHUT_WR)
        with suppress(Failure):
            process.receive(session.patience)
    found = _read_peak(output.read_text(errors="replace")) if output.exists() else None
    if found is None:
        raise Failure("failed", "Massif wrote no snapshot")
    return found
