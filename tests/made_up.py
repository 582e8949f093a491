"""The whole doctor, on a made-up machine."""

import math
from pathlib import Path

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.core.goal import Goal
from torchmedic.core.workload import Workload


def machine(base=0.01, **gains):
    """A latency for each set of knobs. Each gain is `knob=(value, factor)`."""
    return lambda knobs: base / math.prod(f for k, (v, f) in gains.items() if knobs.get(k) == v)


def doctor(launcher, goal=None, allow=(), budget=180):
    """The run, the recipe's variant without its threads, and what the recipe says was verified."""
    options = DoctorOptions(goal or Goal(), allow, 2e-2, Path("recipe.toml"))
    with launcher.session(budget=budget, threads=1) as session:
        tune(session, Workload("net"), options)
    recipe = load_recipe(Path("recipe.toml"))
    assert recipe.variant.knobs == session.run.recipe["knobs"]
    return session.run, recipe.variant.without("threads"), recipe.verified


def rejections(run):
    """Each rejected change as text, with its code."""
    return {
        " ".join(f"{name}={value}" for name, value in entry["knobs"].items()): entry["reason_code"]
        for entry in run.summary["rejected"]
    }
