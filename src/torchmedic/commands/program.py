"""What `doctor`, `check` and `bench` share when their target is a command."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torchmedic.core.confinement import can_confine, can_count_writes, scratch_environment
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program import timeline
from torchmedic.engine.program.cleanup import removed_afterwards
from torchmedic.engine.program.running import record
from torchmedic.engine.program.timeline import typical_step
from torchmedic.engine.program.usage import load_of, memory_of
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Settings
from torchmedic.engine.workloads import with_callers
from torchmedic.records.recording import BUILD_IT_INSTEAD, RECORDED, RecordedModel, Recording
from torchmedic.workloads.workload import Workload

# Each model takes minutes, which one with less than this share of the models' time cannot repay.
_LEAST_SHARE = 0.01
_MOST_MODELS = 8

Measure = Callable[[Session, RecordedModel, Workload], None]


def refuse_flags(settings: Settings, **own: Any) -> None:
    """A command brings its own model and inputs. `own` are more flags that it cannot take."""
    shared = ("data", "shapes", "weights", "call", "cluster")
    for name, value in (own | {name: getattr(settings, name) for name in shared}).items():
        if value:
            raise TorchmedicError(
                f"--{name} does not go with a command, which is measured here on its own calls",
                f"leave out --{name}, or give it after -- if it is the command's",
            )


@contextmanager
def recorded(session: Session, words: Sequence[str]) -> Iterator[Recording]:
    """Run the command once. `summary["program"]` then says where its time went."""
    with removed_afterwards(session.folder):
        recording = record(session, words)
        session.run.summary["target"] = recording.name
        session.run.summary["program"] = {
            "name": recording.name,
            "has_arguments": len(words) > len(recording.name.split()),
            "stopped": recording.stopped,
            "time": timeline.account(recording)[0],
            "step": typical_step(recording),
            "memory": memory_of(recording),
            "models": {model.name: _facts(model) for model in recording.models},
        }
        yield recording


def _facts(model: RecordedModel) -> dict[str, Any]:
    return {
        "methods": model.methods,
        "calls": model.count,
        "shapes": len({tuple(call.shapes) for call in model.calls}),
        "processes": len({call.process for call in model.calls}),
        "threads": len({(call.process, call.thread) for call in model.calls}),
        "workers": load_of(model).workers,
        "grad": any(call.grad for call in model.calls),
        "trains": model.trains,
    }


def leave_out(session: Session, model: RecordedModel, why: str, hint: str | None = None) -> None:
    session.run.summary["program"]["models"][model.name] |= {"left_out": why, "hint": hint}


def worth_measuring(session: Session, recording: Recording) -> list[RecordedModel]:
    total = sum(model.seconds for model in recording.models)
    chosen: list[RecordedModel] = []
    for model in recording.models:
        if model.seconds < _LEAST_SHARE * total:
            leave_out(session, model, f"it takes less than {_LEAST_SHARE:.0%} of the models' time")
        elif len(chosen) == _MOST_MODELS:
            leave_out(session, model, f"only the {_MOST_MODELS} costliest models are measured")
        else:
            chosen.append(model)
    return chosen


def _obstacle(model: RecordedModel) -> TorchmedicError | None:
    if not (can_confine() or can_count_writes()):
        return TorchmedicError(
            f"{model.name} is not replayed, since this system can neither confine a worker nor "
            "show that a call writes nothing",
            f"use Linux 5.13 or later with Landlock, or {BUILD_IT_INSTEAD}",
        )
    if any(call.compiled for call in model.calls):
        return TorchmedicError(
            f"the program has put {model.name} under torch.compile, which a recipe cannot reach",
            "take torch.compile out, and let doctor --allow runtime try it against other runtimes",
        )
    if model.problem:
        message = f"{model.name} cannot be carried into a worker: {model.problem}"
        return TorchmedicError(message, BUILD_IT_INSTEAD)
    if any(call.autocast for call in model.calls):
        return TorchmedicError(
            f"the program calls {model.name} under autocast, which workers do not replay",
            "take autocast out, and let doctor --allow lossy try bfloat16",
        )
    return None


def _how_it_is_replayed(recording: Recording) -> list[str]:
    notes = [
        f"{way_in.class_name}.{way_in.method} reaches outside its process at {way_in.line}, so "
        "only the model calls within it were replayed, without what that line does."
        for way_in in recording.outside
    ]
    if not can_confine():
        notes.append(
            "This kernel cannot confine the workers, so only calls that wrote and sent nothing "
            "in the recording were replayed. Watching for that slowed the recorded calls."
        )
    return list(dict.fromkeys(notes))


def _workload(model: RecordedModel, settings: Settings) -> Workload:
    """Called as the program calls it, unless --callers says otherwise."""
    workload = Workload(f"{RECORDED}{model.manifest}", seed=settings.seed, label=model.name)
    if model.trains:
        return replace(workload, train=True)
    if settings.callers:
        return with_callers(workload, settings.callers)
    load = load_of(model)
    return replace(workload, callers=load.callers, at_once=load.at_once)


def measure_each(
    session: Session, recording: Recording, models: Sequence[RecordedModel], measure: Measure
) -> list[TorchmedicError]:
    """Give each model a session of its own, and join their runs. Gives the models' errors.

    The run's own summary and recipe are those of the first model that could be measured. If none
    could, the first error is raised.
    """
    errors: list[TorchmedicError] = []
    for number, model in enumerate(models):
        if len(models) > 1:
            session.progress.announce(f"model {number + 1} of {len(models)}: {model.name}")
        # The command takes as long as it takes, so --budget counts from its end.
        seconds = (session.left + recording.seconds) / (len(models) - number)
        try:
            if obstacle := _obstacle(model):
                raise obstacle
            with _session_for(session, model, number, seconds) as own:
                if len(errors) == number:  # Said once, with the first model that is measured.
                    own.run.notes += _how_it_is_replayed(recording)
                measure(own, model, _workload(model, own.settings))
        except TorchmedicError as error:
            if len(models) > 1 and "--budget" in (error.hint or ""):
                error.hint = f"{error.hint} for each of the {len(models)} models"
            leave_out(session, model, error.message, error.hint)
            errors.append(error)
    if len(errors) == len(models):
        errors[0].run = session.run  # Where the time goes is still worth showing.
        raise errors[0]
    return errors


@contextmanager
def _session_for(
    session: Session, model: RecordedModel, number: int, seconds: float
) -> Iterator[Session]:
    settings = replace(session.settings, json=None, html=None)
    settings = replace(settings, threads=settings.threads or model.threads)
    if settings.budget:
        settings = settings.with_budget(max(1, round(seconds)))
    own = Session(session.run.command, settings, clock=session.clock)
    own.prefix, own.launcher.python = f"m{number}r", model.python
    own.disk_limit, own.folder = session.disk_room(), session.folder / own.prefix
    own.folder.mkdir()
    own.launcher.base_environment |= scratch_environment(own.folder)
    try:
        yield own
        own.run.complete = True
    finally:
        own.launcher.close()
        shutil.rmtree(own.folder, ignore_errors=True)
        _join(session, own, model.name)


def _forget_values(data: object) -> None:
    """A difference quotes the output at its worst element, and a traceback may quote an input."""
    if isinstance(data, dict):
        data.update({key: None for key in ("got", "expected", "debug") if key in data})
        data = list(data.values())
    for item in data if isinstance(data, list | tuple) else ():
        _forget_values(item)


def _join(session: Session, own: Session, name: str) -> None:
    run, theirs = session.run, own.run
    for finding in theirs.findings:
        finding.evidence["model"] = name
    _forget_values([[r.details for r in theirs.results], [f.evidence for f in theirs.findings]])
    if covered := theirs.summary.get("coverage"):
        # The workers know only the calls that were saved, which may be a sample.
        covered["real_calls"] = run.summary["program"]["models"][name]["calls"]
    run.results += theirs.results
    run.comparisons += theirs.comparisons
    run.findings += theirs.findings
    run.notes += [note for note in theirs.notes if note not in run.notes]
    if theirs.complete:
        models = run.summary["program"]["models"]
        if not any("run" in facts for facts in models.values()):
            run.summary, run.recipe = theirs.summary | run.summary, theirs.recipe
        kept = ("summary", "recipe", "options", "notes")
        models[name]["run"] = {key: getattr(theirs, key) for key in kept}
    session.save(now=True)
