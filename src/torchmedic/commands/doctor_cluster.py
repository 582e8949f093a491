"""`doctor --cluster`: the whole doctor on one host of each kind of CPU."""

import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchmedic.catalog.recipe import Recipe, check_replaceable, load_recipe
from torchmedic.commands.outputs import holding, write_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster.dispatch import Task, open_cluster
from torchmedic.engine.cluster.uploads import portable
from torchmedic.engine.session import Session
from torchmedic.engine.settings import check_outputs
from torchmedic.workloads.workload import Workload


def _tune(workload: Workload, options: DoctorOptions, session: Session) -> Recipe:
    path = session.folder / "recipe.toml"
    tune(session, workload, replace(options, recipe=path))
    return load_recipe(path)


def recipe_paths(path: Path, cpus: list[str]) -> list[Path]:
    """`path` itself for one kind of CPU. For several, each has its CPU's name before the suffix."""
    if len(cpus) == 1:
        return [path]
    filler = r"\((?:r|tm)\)|\b(?:cpu|processor|\d+-core)\b|@ *[\d.]+ *ghz"
    names = [re.sub(filler, "", cpu.lower()) for cpu in cpus]
    slugs = ["-".join(re.findall(r"\w+", name)) for name in names]
    short = ["-".join(re.findall(r"\w+", name.partition("(")[0])) for name in names]
    unique = next(
        (option for option in (short, slugs) if len(set(option)) == len(cpus)),
        [f"{slug}-{number}" for number, slug in enumerate(slugs, 1)],
    )
    return [path.with_name(f"{path.stem}.{slug}{path.suffix}") for slug in unique]


def tune_each_kind(session: Session, workload: Workload, options: DoctorOptions) -> None:
    run, settings = session.run, session.settings
    run.summary["target"] = workload.name
    if options.trace:
        raise TorchmedicError("--trace does not work with --cluster", "trace on the host itself")
    with open_cluster(session, [workload]) as cluster, ExitStack() as held:
        cpus = sorted({host.cpu for host in cluster.hosts().values()})
        paths = recipe_paths(options.recipe, cpus)
        for path in paths:
            check_outputs(settings.outputs | {"--recipe": path}, settings.input_files)
            check_replaceable(path)
            if path != options.recipe:
                held.enter_context(holding({"--recipe": path}))
        work = partial(_tune, portable(workload), options)
        tasks = [Task(f"the doctor for {cpu}", work, cpu, settings.budget) for cpu in cpus]
        kinds: list[dict[str, Any]] = [{"cpu": cpu, "error": "not finished"} for cpu in cpus]
        run.summary["kinds"] = kinds
        errors = []
        for index, outcome in cluster.run(tasks):
            theirs, host = outcome.run, outcome.run.machine["host"]
            kinds[index] = {"cpu": cpus[index], "host": host}
            if outcome.error:
                errors.append(outcome.failure())
                kinds[index]["error"] = outcome.error[0]
                continue
            write_recipe(session, outcome.value, paths[index])
            summary = theirs.summary | {"recipe": str(paths[index])}
            if len(cpus) == 1:
                run.recipe, run.summary = theirs.recipe, summary | {"hosts": run.summary["hosts"]}
                run.notes.append(f"Measured on {host}, which has {cpus[index]}.")
            else:
                outcome.name_the_host()
                kinds[index] |= {"recipe": theirs.recipe, "summary": summary}
    if len(errors) == len(cpus):
        raise errors[0]
