"""The workers together have more threads than there are cores to run them.

torch sizes its thread pool for the whole machine, in every process, and takes no notice of a
container's CPU quota. Its idle threads spin, so each operator waits for a thread that another
worker's spinning keeps off its core.

Evidence: --workers, times the calls that run at once in each, times the thread count, against the
least of the cores, the affinity mask and the cgroup quota.

Cost: the same workers, really run at once, with their share of the cores each.

Fix: `threads`, set to the usable cores over the workers. `--goal throughput` finds the best split.
A count that the program sets itself has to be changed there, and the finding names the line.
"""

import math
from dataclasses import replace

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import at, costing, paying_cures
from torchmedic.records.program import Program
from torchmedic.records.run import Knobs

# Of equal limits, the first is named.
_LIMITS = {"cores": "the machine has", "affinity": "the affinity mask has"}
_LIMITS["cpu_quota"] = "the cgroup quota allows"


def _in_program(program: Program) -> Symptoms:
    line, cores = program.settings.get("threads", ""), program.cores
    for model, cure in paying_cures(program, "oversubscription"):
        what = f"{model.name} runs on {model.threads} threads{at(line)}, "
        what += f"where the process may use {cores} {'core' if cores == 1 else 'cores'}"
        count = cure.change
        code = f"torch.set_num_threads({count})" if line else f"export OMP_NUM_THREADS={count}"
        fix = f"set the thread count to {count}"
        yield costing(program, what, line, model.seconds, fix, [code], cure=cure, model=model.name)


def check(evidence: Evidence) -> Symptoms:
    yield from _in_program(evidence.program)
    workers, threads = evidence.workers, evidence.before.threads
    limits = {name: evidence.machine[name] for name in _LIMITS if evidence.machine.get(name)}
    tightest = min(limits, key=lambda name: limits[name], default=None)
    calls = workers * evidence.at_once
    if tightest is None or calls * threads <= math.ceil(limits[tightest]):
        return
    cores = max(1, math.floor(limits[tightest]))
    fair: Knobs = {"threads": max(1, cores // calls)}
    message = f"{threads} threads" if threads > 1 else "1 thread"
    if evidence.at_once > 1:
        message = f"{calls} simultaneous calls of {message}"
    elif workers > 1:
        message = f"{workers} workers of {message}"
    message += f" compete, and {_LIMITS[tightest]} {limits[tightest]:g} "
    message += "core" if limits[tightest] == 1 else "cores"
    # A lone worker's trials say nothing of several.
    alike = [t for t in evidence.trials if t.new.params.get("workers", 1) == workers]
    trial = replace(evidence, trials=alike).trial(fair)
    if trial:
        message += f"; threads={fair['threads']} is {trial.timing.speedup:.1f}x as fast"
    details = limits | {"workers": workers, "threads": threads}
    details["fair"] = vars(trial.timing) if trial else None
    fixes = [fair] if fair["threads"] != threads else []
    advice = f"Run at most {cores}." if calls > cores else ""
    yield Symptom(None, message, details, trial.lost_share if trial else 0, 0, fixes, advice)
