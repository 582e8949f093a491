"""`doctor -- COMMAND`: the whole doctor on each model of a recording, and one recipe for all."""

from collections.abc import Sequence
from dataclasses import replace

from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import ModelRecipe, Recipe, load_recipe
from torchmedic.commands import program
from torchmedic.commands.outputs import write_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program.estimate import estimate
from torchmedic.engine.program.rerun import Rerun, launch_seconds
from torchmedic.engine.search.budget import check_budget
from torchmedic.engine.session import Session
from torchmedic.records.recording import RecordedModel
from torchmedic.records.run import Knobs, Variant
from torchmedic.workloads.workload import Workload

# What a recipe says once for all of its models.
_MACHINE = ("cpu", "torch")


def tune_program(
    session: Session, words: Sequence[str], options: DoctorOptions, rerun: bool | None = None
) -> None:
    """With `rerun` None, the user is asked whether the command may run again."""
    check_budget(session.settings.budget)
    tuner, again = _Tuner(session, options), Rerun(session, words)
    with program.recorded(session, words) as recording:
        models = program.worth_measuring(session, recording)
        program.measure_each(session, recording, models, tuner.tune_model)
        recipe = tuner.recipe()
        summary = session.run.summary["program"]
        summary["estimate"] = estimate(session.run, launch_seconds(options.recipe))
        if recipe.variant.knobs or any(part.variant.knobs for part in recipe.models.values()):
            summary["rerun"] = again.measure(recording, options.recipe, rerun)
        elif rerun:
            summary["rerun"] = {"problem": "the recipe changes nothing"}


class _Tuner:
    """The costliest model chooses the settings of the process. The others are tuned under them."""

    def __init__(self, session: Session, options: DoctorOptions) -> None:
        self._session, self._options = session, options
        self._process: Knobs | None = None
        self._machine: dict[str, str] = {}
        self._parts: dict[str, ModelRecipe] = {}

    def tune_model(self, session: Session, model: RecordedModel, workload: Workload) -> None:
        path = session.folder / f"{session.prefix}.toml"
        options = replace(self._options, recipe=path, process_knobs=self._process)
        if self._process is not None:
            options = replace(options, trace=None)
        if workload.train and options.workers:
            raise TorchmedicError(
                f"the program trains {model.name}, and so is no server",
                "leave out --workers and --goal throughput",
            )
        tune(session, workload, options)
        session.run.summary["recipe"] = str(self._options.recipe)
        recipe = load_recipe(path)
        knobs, verified = recipe.variant.knobs, recipe.verified
        if self._process is None:
            self._process = active(knobs, process=True)
            if model.threads and not self._session.settings.threads:
                self._process.pop("threads", None)  # The program sets them itself.
        self._machine |= {key: verified[key] for key in _MACHINE if key in verified}
        if verified:
            variant = Variant(active(knobs, process=False), recipe.variant.layers)
            own = {key: value for key, value in verified.items() if key not in _MACHINE}
            self._parts[model.name] = ModelRecipe(
                model.class_name, tuple(model.methods), variant, own
            )
        # Saved after each model, so that an interrupt loses no part that is confirmed.
        write_recipe(session, self.recipe(), self._options.recipe)

    def recipe(self) -> Recipe:
        return Recipe(Variant(self._process or {}), self._machine, models=self._parts)
