"""One comparison of `bench`: check each variant, look at its output, and time them all."""

import math
import statistics
from dataclasses import replace

from torchmedic.catalog.operators import get_operator
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import format_duration
from torchmedic.engine.bench.sparse import measure_sparse
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.engine.verify.probes import make_probes
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.load import Build, InspectTorch, Rewrite
from torchmedic.records.protocol.measure import InspectOutput
from torchmedic.records.run import Metric, Result, Variant

# The memory pass may take this many times as long as a variant is timed in one launch.
_MEMORY_SHARE = 60


def try_case(
    case: BenchCase, session: Session, turns: int = 1
) -> tuple[list[Result], TorchmedicError | None]:
    """Add one result of the stage `bench` for each variant, in one of `turns` of the time left.

    Its details name the `case` and the `method`, and hold a `mismatch` if it failed its check.
    A case that cannot run gets one result that says so, and its error is returned.
    """
    fixed = session.settings.fixed_knobs
    measure = measure_sparse if case.method == "sparse" else _measure_model
    own = replace(case, variants=[fixed | knobs for knobs in case.variants])
    try:
        results = measure(session, own, session.clock() + session.left / turns)
    except TorchmedicError as error:
        result = session.add_result(case.workload, case.variants[0], "bench")
        result.details |= {"case": case.label, "method": case.method}
        late = Failure("skipped", "the budget ran out")
        session.finish(result, Failure("failed", error.message) if session.patience > 0 else late)
        return [], error
    for place, result in enumerate(results):
        result.details |= {"case": case.label, "method": case.method, "place": place}
    session.save()
    return results, None


def _describe(session: Session, case: BenchCase) -> ModelInfo:
    try:
        return session.describe(case.workload)
    except TorchmedicError as error:
        if "operator" not in case.workload.params or session.patience <= 0:
            raise
        # torch's own words come last, after ours about a target that the user never wrote.
        cause = error.message.partition("Error: ")[2] or error.message
        raise TorchmedicError(
            f"{case.workload.name} cannot run on {case.label}: {cause}",
            "torchmedic list operators shows each parameter's default",
        ) from error


def _measure_model(session: Session, case: BenchCase, deadline: float) -> list[Result]:
    workload, backward = case.workload, case.grad or case.workload.train
    info = _describe(session, case)
    # Each fork would import these for itself: the second takes a second, on the first backward.
    slow = ["memray", *["torch.fx.experimental.symbolic_shapes"] * backward]
    session.launcher.preload(info.preload + slow)
    if case.method == "replay":
        session.progress.stage(f"first checking, then {_outlook(case, info, session.left)}")
    variants = [Variant(knobs, info.layers) for knobs in case.variants]
    session.launcher.prepare(case.variants)
    references = min(case.reference_seconds, (deadline - session.clock()) / 8)
    probes = make_probes(session, workload, info, references)
    accuracy = AccuracyCheck(session, workload, info, probes, grad=backward)
    session.progress.stage(f"checking {case.label}")
    reports = [accuracy.judge(variant) for variant in variants]
    if case.method == "replay":
        results = _replay(session, case, info, variants, deadline)
    else:
        results = _time(session, case, info, variants, deadline)
    for result, checked in zip(results, reports, strict=True):
        _add_check(accuracy, result, checked, case.strict)
        if result.status == "ok":
            _inspect(session, case, result, checked.variant)
        if result.status == "ok" and "operator" in workload.params and not workload.train:
            _add_rate(result)
    return results


def _outlook(case: BenchCase, info: ModelInfo, seconds: float) -> str:
    """How long a replay will be, if time follows size. The latency is that of the median."""
    sizes = [sum(map(math.prod, shapes)) for shapes in case.workload.log]
    needed = len(case.variants) * info.latency * sum(sizes) / statistics.median_high(sizes)
    plan = f"replaying {len(sizes)} requests in each of {len(case.variants)} variants"
    cut = f", which --budget cuts to {format_duration(seconds)}" if seconds < needed else ""
    return f"{plan}: about {format_duration(needed)}{cut}"


def _replay(
    session: Session, case: BenchCase, info: ModelInfo, variants: list[Variant], deadline: float
) -> list[Result]:
    seconds = 0.9 * (deadline - session.clock()) - session.launch_time * len(variants) / 2
    session.progress.stage(_outlook(case, info, seconds))
    schedule = Schedule("bench", seconds, fresh=True, requests=len(case.workload.log))
    results = benchmark(session, case.workload, info, variants, schedule)
    for result in results:
        served = case.workload.log[: len(result.samples.get("latency", []))]
        result.samples["height"] = [shapes[0][2] for shapes in served]
    return results


def _time(
    session: Session, case: BenchCase, info: ModelInfo, variants: list[Variant], deadline: float
) -> list[Result]:
    workload, fresh = case.workload, case.method == "fresh"
    replays: list[Result] = []
    if fresh:
        session.progress.stage(f"measuring the memory of {case.label}")
        seconds = min(case.seconds * _MEMORY_SHARE, (deadline - session.clock()) / 6)
        memory = Schedule("memory", seconds, fresh=True, requests=session.settings.requests)
        replays = benchmark(session, workload, info, variants, memory)
    session.progress.stage(f"timing {case.label}")
    start = session.launch_time / 2 if fresh else 0.3
    launches = case.launches_within(deadline - session.clock(), start + 9 * info.latency)
    schedule = Schedule("bench", case.seconds * len(variants), launches, fresh)
    results = benchmark(session, workload, info, variants, schedule)
    for result in results:
        # Resident memory counts only from a fresh process that has served the same requests.
        result.metrics = {name: m for name, m in result.metrics.items() if m.unit != "B"}
    for result, replay in zip(results, replays, strict=False):
        result.metrics |= {name: m for name, m in replay.metrics.items() if m.unit == "B"}
        result.details |= {"memory_result": replay.id, "memory_requests": replay.value("requests")}
    return results


def _add_check(
    accuracy: AccuracyCheck, result: Result, checked: AccuracyReport, strict: bool
) -> None:
    """A lossy variant changes outputs by design, so its error is shown but is no mismatch."""
    accuracy.report(checked)
    if checked.faults and not strict:
        result.details["caution"] = checked.reason
        timed = [probe for probe in accuracy.probes if probe.input.kind in ("data", "random")]
        checked = accuracy.judge(checked.variant, timed)
    accuracy_result = checked.result
    result.metrics |= accuracy_result.metrics
    result.details |= {k: v for k, v in accuracy_result.details.items() if k.endswith("strides")}
    crashed = accuracy_result.status in ("crashed", "timeout")
    lossy = result.details["lossy"] = accuracy.is_lossy(result.knobs)
    if crashed or (checked.faults and not lossy):
        result.details["mismatch"] = checked.reason
    elif result.status == "crashed":
        result.details["mismatch"] = f"the worker {result.reason} while it was timed"
    elif accuracy_result.status != "ok":
        result.details["unchecked"] = accuracy_result.reason


def _inspect(session: Session, case: BenchCase, result: Result, variant: Variant) -> None:
    if case.method != "forks" and "python" not in variant.knobs:
        return
    try:
        with session.worker(variant.knobs) as process:
            result.details["torch"] = session.call(process, InspectTorch())["version"]
            if case.method != "forks":
                return
            session.call(process, Build(case.workload))
            session.call(process, Rewrite(variant))
            found = session.call(process, InspectOutput(case.profile))
    except Failure as failure:
        session.run.notes.append(f"An output of {case.label} was not inspected: {failure.reason}.")
        return
    result.details |= found.details
    result.metrics["output_max"] = Metric(found.output_max, "")
    if found.heap_peak is not None:
        result.metrics["heap_peak"] = Metric(found.heap_peak, "B")


def _add_rate(result: Result) -> None:
    """An operator's record counts its forward pass, whose inputs and outputs are float32."""
    work = get_operator(result.params["operator"]).work(result.params)
    nanoseconds = 1e9 * result.metrics["latency_mean"].value
    if work.flops:
        result.metrics["flop_rate"] = Metric(work.flops / nanoseconds, "GFLOP/s")
    else:
        result.metrics["byte_rate"] = Metric(4 * work.elements / nanoseconds, "GB/s")
