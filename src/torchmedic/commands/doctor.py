"""`torchmedic.doctor`: its arguments, checked before anything runs."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torchmedic.catalog.recipe import check_replaceable
from torchmedic.commands.doctor_cluster import tune_each_kind
from torchmedic.commands.doctor_program import tune_program
from torchmedic.commands.loss import parse_loss, require_own_file, require_something_to_score
from torchmedic.commands.outputs import open_session
from torchmedic.commands.program import refuse_flags
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.units import parse_size, parse_time
from torchmedic.engine.brackets import settle_brackets
from torchmedic.engine.program.command import Command, checked_words, is_command
from torchmedic.engine.settings import (
    Options,
    PathLike,
    check_outputs,
    parse_settings,
    require_in_range,
)
from torchmedic.engine.workloads import user_workload
from torchmedic.records.goal import Goal
from torchmedic.records.run import Run
from torchmedic.records.scores import DEFAULT_TOLERANCE
from torchmedic.workloads.workload import Workload

GOALS = ("latency", "memory", "throughput")
PERMISSIONS = ("lossy", "pad", "runtime")
_MOST_WORKERS = 1024


def doctor(
    target: str | Command,
    inputs: Sequence[str] = (),
    *,
    goal: str = "latency",
    max_memory: str | int | None = None,
    max_latency: str | float | None = None,
    workers: int | None = None,
    allow: Collection[str] = (),
    tolerance: float = DEFAULT_TOLERANCE,
    metric: str | None = None,
    min_score: float | None = None,
    train: bool = False,
    rerun: bool | None = None,
    recipe: PathLike = "torchmedic.toml",
    trace: PathLike | None = None,
    **options: Unpack[Options],
) -> Run:
    """Find settings that make `target` faster or leaner, check them, and write them to `recipe`.

    A list of words is a command. The arguments are the flags of `torchmedic doctor`.
    """
    settings = parse_settings(**options)
    subject: Workload | list[str]
    if is_command(target):
        subject = sources = checked_words(target)
        refuse_flags(settings, input=inputs, train=train)
    else:
        subject = replace(user_workload(target, inputs, settings), train=train)
        sources = [subject.target.rpartition(":")[0]]
        if rerun:
            raise TorchmedicError(
                "--rerun times a whole command, and this target is none",
                "write it like: torchmedic doctor --rerun -- python predict.py",
            )
    if goal not in GOALS:
        raise unknown("--goal", goal, GOALS)
    words = ",".join([allow] if isinstance(allow, str) else allow).replace(",", " ").split()
    for word in set(words) - set(PERMISSIONS):
        raise unknown("--allow", word, PERMISSIONS)
    least = parse_loss(tolerance, metric, min_score)
    if least:
        require_something_to_score(least, words, settings.cluster)
        require_own_file(least, sources if isinstance(subject, list) else ())
    cap = None if max_memory is None else parse_size(max_memory, "--max-memory")
    if isinstance(max_latency, str) and max_latency.strip()[-1:].isdigit():
        raise TorchmedicError(f"--max-latency {max_latency!r} has no unit", "write 50ms or 2s")
    slowest = None if max_latency is None else parse_time(max_latency, "--max-latency")
    if workers is not None:
        require_in_range("--workers", workers, 1, _MOST_WORKERS)
    workers = workers or (1 if goal == "throughput" else None)
    if train and (workers or (settings.callers or 1) > 1):
        raise TorchmedicError(
            "--train times one training loop, and not a server",
            "leave out --workers, --callers and --goal throughput",
        )
    trace_path = None if trace is None else Path(trace)
    given = DoctorOptions(
        Goal(goal, cap, slowest), words, tolerance, Path(recipe), workers, trace_path, least
    )
    outputs = {"--recipe": given.recipe, "--trace": given.trace}
    check_outputs(settings.outputs | outputs, tuple(sources))
    check_replaceable(Path(recipe))
    with open_session("doctor", settings, outputs) as session:
        if isinstance(subject, list):
            tune_program(session, subject, given, rerun)
        elif settings.cluster:
            tune_each_kind(session, settle_brackets(session, subject), given)
        else:
            tune(session, settle_brackets(session, subject), given)
    return session.run
