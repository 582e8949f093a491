"""`check -- COMMAND`: each model of a recording, or each that a recipe has a part for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchmedic.catalog.recipe import Recipe
from torchmedic.commands import program
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program.replays import check_samples
from torchmedic.engine.session import Session
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.recording import RecordedModel, Recording
from torchmedic.workloads.workload import Workload

CheckModel = Callable[[Session, Workload, Recipe | None], None]


def check_program(
    session: Session, words: Sequence[str], recipe: Recipe | None, check_model: CheckModel
) -> None:
    def measure(own: Session, model: RecordedModel, workload: Workload) -> None:
        part = recipe and _part_for(recipe, model)
        check_model(own, workload, part)
        if not model.trains:
            check_samples(own, recording, workload, part.variant if part else None)

    with program.recorded(session, words) as recording:
        if recipe is None:
            models = program.worth_measuring(session, recording)
            program.measure_each(session, recording, models, measure)
            return
        models = _named_by(recipe, session, recording)
        # A recipe holds only if all of it does.
        if errors := program.measure_each(session, recording, models, measure):
            raise errors[0]
        found = {recipe.find(model.class_name, model.structure) for model in models}
        if unused := [name for name in recipe.models if name not in found]:
            raise TorchmedicError(
                f"[models.{unused[0]}] of the recipe was not checked, since {recording.name} "
                "called no model of that class and structure",
                "give a command that calls it, or run torchmedic doctor on this one",
            )


def is_written_for(recipe: Recipe, model: ModelInfo | RecordedModel) -> bool:
    structure = model.structure_without_dtypes if recipe.format == 1 else model.structure
    return recipe.verified.get("structure") in (None, structure)


def _part_for(recipe: Recipe, model: RecordedModel) -> Recipe | None:
    """Without the inputs that it was verified on: the recorded calls take their place."""
    if name := recipe.find(model.class_name, model.structure):
        recipe = recipe.of_model(name)
    elif recipe.models or not is_written_for(recipe, model):
        return None
    verified = {key: value for key, value in recipe.verified.items() if key != "inputs"}
    return replace(recipe, verified=verified)


def _named_by(recipe: Recipe, session: Session, recording: Recording) -> list[RecordedModel]:
    named = []
    for model in recording.models:
        if _part_for(recipe, model):
            named.append(model)
        else:
            program.leave_out(session, model, "the recipe has no part for it")
    if not named:
        raise TorchmedicError(
            f"the recipe was verified on no model that {recording.name} calls: they have other "
            "classes, modules or parameter shapes",
            "give the command that it was written for, or run torchmedic doctor on this one",
        )
    return named
