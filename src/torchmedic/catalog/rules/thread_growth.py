"""Memory grows with each thread that calls the model.

glibc gives each thread a heap arena of its own, and what a thread frees stays there. So every
thread of a server's pool keeps a request's worth of memory, even while it is idle. It looks like a
leak that stops once each thread has served a large request.

Evidence: the same requests in fresh processes, from one thread and from all the calling threads,
which are those that were recorded or --callers. It fires where the threads add 32 MiB, unless the
calls that run at once need that much.

Cost: the bytes that the threads add.

Fix: `arenas=1`, which is MALLOC_ARENA_MAX=1. Both glibc values of `allocator` include it. It does
not help with calls that run at once, so also let in no more of them than there are cores.
"""

from dataclasses import asdict

from torchmedic.catalog.knobs import get_knob
from torchmedic.catalog.rules import Symptom, Symptoms
from torchmedic.catalog.rules._heap import LEAST_BYTES
from torchmedic.core.units import format_size
from torchmedic.records.evidence import Evidence, ThreadGrowth
from torchmedic.records.noise import memory_noise
from torchmedic.records.run import Knobs, format_knobs

# The doctor measures it beside the model as it is.
CURE: Knobs = {"arenas": 1}


def saves(growth: float, cured: float | None) -> bool:
    return cured is not None and growth - cured >= max(LEAST_BYTES, memory_noise(growth))


def _is_avoidable(found: ThreadGrowth) -> bool:
    in_use = found.at_once * found.one_thread
    return any(saves(found.growth, less) for less in (in_use, found.cured, found.limited))


def added_bytes(evidence: Evidence) -> float:
    """The growth that the calling threads explain, which the other rules must leave aside."""
    found = evidence.thread_growth
    return max(0.0, found.growth - found.one_thread) if found else 0.0


def _cures_in_recipe(evidence: Evidence) -> Knobs:
    """The recipe's heap settings, if the final replay shows that they cure most of it."""
    replays = [trial for trial in evidence.trials if trial.new.stage == "memory"]
    if not any(trial.in_recipe and trial.saved > added_bytes(evidence) / 2 for trial in replays):
        return {}
    return {k: v for k, v in evidence.recipe.items() if get_knob(k).group == "memory"}


def check(evidence: Evidence) -> Symptoms:
    found = evidence.thread_growth
    if found is None or added_bytes(evidence) < LEAST_BYTES or not _is_avoidable(found):
        return
    threads = min(found.callers, found.requests)  # A slow model may not have reached them all.
    message = (
        f"{found.requests} requests grow memory by {format_size(found.growth)} from "
        f"{threads} threads, and by {format_size(found.one_thread)} from one"
    )
    if found.cured is not None:
        message += f"; with {format_knobs(CURE)} the threads grow it by {format_size(found.cured)}"
    edit = ""
    if found.limited is not None and saves(found.cured or found.growth, found.limited):
        edit = (
            f"{found.at_once} calls run at once. With threading.Semaphore({found.limit}) around "
            f"the model, and {format_knobs(CURE)}, memory grows by {format_size(found.limited)}."
        )
    fixes = [fix for fix in (CURE, _cures_in_recipe(evidence)) if fix]
    yield Symptom(None, message, asdict(found), size=added_bytes(evidence), fixes=fixes, edit=edit)
