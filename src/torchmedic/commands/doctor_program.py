"""`doctor -- COMMAND`: the whole doctor on each model of a recording, and one recipe for all."""

from collections.abc import Sequence
from dataclasses import replace

from torchmedic.catalog.knobs import active
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.recipe import ModelRecipe, Recipe, load_recipe
from torchmedic.commands import program
from torchmedic.commands.outputs import write_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program.findings import judge
from torchmedic.engine.program.replays import replay
from torchmedic.engine.program.rerun import Rerun, launch_seconds
from torchmedic.engine.program.timeline import estimate
from torchmedic.engine.program.usage import program_of
from torchmedic.engine.session import Session
from torchmedic.records.program import Replays
from torchmedic.records.recording import RecordedModel, Recording
from torchmedic.records.run import Knobs, Variant
from torchmedic.workloads.workload import Workload

# What a recipe says once for all of its models.
_MACHINE = ("cpu", "torch")


def tune_program(
    session: Session, words: Sequence[str], options: DoctorOptions, rerun: bool | None = None
) -> None:
    """With `rerun` None, the user is asked whether the command may run again."""
    again = Rerun(session, words)
    with program.recorded(session, words) as recording:
        summary = session.run.summary["program"]
        models = program.worth_measuring(session, recording)
        tuner = _Tuner(session, recording, replace(options, share=1 / max(1, len(models))))
        try:
            program.measure_each(session, recording, models, tuner.tune_model)
        finally:
            # The recording shows most causes even where no model could be measured.
            is_growing = (summary["memory"] or {}).get("levels_off") is False
            whole = program_of(recording, tuner.replays)
            session.run.findings[:] = judge(whole, session.run.findings, is_growing)
        recipe = tuner.recipe()
        summary["estimate"] = estimate(session.run, launch_seconds(options.recipe))
        has_process_knobs = bool(active(recipe.variant.knobs, process=True))
        if has_process_knobs or any(part.variant.knobs for part in recipe.models.values()):
            summary["rerun"] = again.measure(recording, options.recipe, rerun)
        elif rerun:
            summary["rerun"] = {"problem": "the recipe changes nothing"}


class _Tuner:
    """The costliest model chooses the settings of the process. The others are tuned under them."""

    def __init__(self, session: Session, recording: Recording, options: DoctorOptions) -> None:
        self._session, self._recording, self._options = session, recording, options
        self.replays: dict[str, Replays] = {}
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
        self.replays[model.name] = replay(session, self._recording, model, workload)
        tune(session, workload, options)
        session.run.summary["recipe"] = str(self._options.recipe)
        recipe = load_recipe(path)
        knobs, verified = recipe.variant.knobs, recipe.verified
        if model.threads and not self._session.settings.threads and session.run.recipe:
            # The program sets them itself, so they are no part of the recipe or of its report.
            knobs = session.run.recipe["knobs"] = recipe.variant.without("threads").knobs
        if self._process is None:
            self._process = active(knobs, process=True)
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
        # Without a table, [knobs] also says what becomes of the models.
        knobs = (self._process or {}) | ({} if self._parts else DEFAULTS)
        return Recipe(Variant(knobs), self._machine, models=self._parts)
