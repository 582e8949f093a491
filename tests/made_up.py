"""The whole doctor, on a made-up machine."""

import math
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.tuning import DoctorOptions, tune
from torchmedic.records.goal import Goal
from torchmedic.workloads.workload import Workload


def machine(base=0.01, **gains):
    """A latency for each set of knobs. Each gain is `knob=(value, factor)`."""
    return lambda knobs: base / math.prod(f for k, (v, f) in gains.items() if knobs.get(k) == v)


@contextmanager
def installed():
    """Two cores, jemalloc and both runtimes. The search space would else be the real machine's."""
    with (
        patch("torchmedic.core.machine.affinity", lambda: 2),
        patch("torchmedic.core.machine.cpu_quota", lambda: None),
        patch("torchmedic.catalog.knobs.heap._find", {"jemalloc": "libjemalloc.so.2"}.get),
        patch("torchmedic.catalog.knobs.heap.hugepage_mode", lambda: "madvise"),
        patch("torchmedic.catalog.knobs.runtime.find_spec", lambda name: True),
    ):
        yield


def doctor(launcher, goal=None, allow=(), budget=180):
    """The run, the recipe's variant without its threads, and what the recipe says was verified."""
    options = DoctorOptions(goal or Goal(), allow, 2e-2, Path("recipe.toml"))
    with installed(), launcher.session(budget=budget, threads=1) as session:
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
