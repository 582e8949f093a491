"""Has workers try, on a model's recorded calls, what could be changed in the program around it."""

import re
from dataclasses import replace

from torchmedic.catalog.rules import diagnose
from torchmedic.catalog.rules.unbatched_calls import LEAST_CALLS
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.program.usage import is_independent, optimizer_steps, program_of
from torchmedic.engine.session import Session
from torchmedic.records.evidence import Evidence
from torchmedic.records.program import Mixing, Replays
from torchmedic.records.protocol.profile import FindMixing, TryCures
from torchmedic.records.recording import Births, RecordedModel, Recording
from torchmedic.records.run import Variant
from torchmedic.workloads.workload import Workload

# For each cure. Few programs have more than two to try.
_SECONDS = 1.0
_NOT_SHOWN = "Its calls do not show whether they are independent samples"
_LIBRARY = re.compile(r"-packages/((transformers|sentence_transformers|timm|torchvision)/.*)\.py")


def cures_to_try(recording: Recording, model: RecordedModel) -> TryCures:
    return TryCures(
        _SECONDS,
        model.count if model.count >= LEAST_CALLS and is_independent(recording, model) else 0,
        sorted({tool for call in model.calls for tool in call.tools}),
        next((step.class_name for step in optimizer_steps(recording, model)), ""),
    )


def replay(
    session: Session, recording: Recording, model: RecordedModel, workload: Workload
) -> Replays:
    """If that fails, a note says so, and the doctor goes on without it."""
    session.progress.stage(f"trying changes to how {model.name} is called")
    request = cures_to_try(recording, model)
    session.launcher.preload(_libraries(recording))
    try:
        with session.worker_with(workload, Variant(session.settings.fixed_knobs)) as process:
            mixing = None if model.trains else session.call(process, FindMixing())
            if mixing and not mixing.shown:
                _note_mixing(session, model.name, mixing, _NOT_SHOWN)
            return replace(session.call(process, request), mixing=mixing)
    except Failure as failure:
        _note_failure(session, model.name, failure)
        return Replays()


def _libraries(recording: Recording) -> list[str]:
    """The modules that built the program's models, which each worker would import anew."""
    stacks = {stack for births in recording.all(Births) for stack in births.stacks.values()}
    found = (_LIBRARY.search(frame.file) for stack in stacks for frame in recording.stacks[stack])
    return sorted({match[1].replace("/", ".") for match in found if match})


def check_samples(
    session: Session, recording: Recording, workload: Workload, recipe: Variant | None
) -> None:
    """Add a batch-dependent finding, or a note where that is in doubt or not the recipe's fault."""
    run, found = session.run, _find_mixing(session, workload, Variant())
    if found and (recipe or not found.shown):
        doubt = "The model as it is does that too" if recipe else _NOT_SHOWN
        _note_mixing(session, workload.name, found, doubt)
        return
    if recipe:
        found = _find_mixing(session, workload, recipe)
    evidence = Evidence(program=program_of(recording, {workload.name: Replays(mixing=found)}))
    for finding in diagnose(evidence):
        if finding.rule == "batch-dependent":
            finding.message = f"under the recipe, {finding.message}" if recipe else finding.message
            finding.evidence |= {"result": run.results[0].id} if recipe else {}
            run.findings.append(finding)


def _find_mixing(session: Session, workload: Workload, variant: Variant) -> Mixing | None:
    session.progress.stage("checking that samples do not affect each other")
    try:
        return session.ask(workload, variant.plus(session.settings.fixed_knobs), FindMixing())
    except Failure as failure:
        _note_failure(session, workload.name, failure)
        return None


def _note_mixing(session: Session, name: str, found: Mixing, doubt: str) -> None:
    session.run.notes.append(
        f"In a batch, a row of the output of {name} changes by {found.error:.2%} with its "
        f"{found.cause}. {doubt}, so that is no finding."
    )


def _note_failure(session: Session, name: str, failure: Failure) -> None:
    session.run.notes.append(f"Not probed: how the program calls {name} ({failure.reason}).")
