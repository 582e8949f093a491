"""Anomaly detection, a profiler or a tracing hook was left on.

Anomaly detection saves a Python stack for each operator, and checks each gradient for NaN. The
others run on each operator, module, allocation or function call.

Evidence: what was on during each call: anomaly detection, torch's profiler, tracemalloc,
sys.settrace, sys.setprofile or cProfile, and forward hooks that are set on all modules.

Cost: a recorded call is timed with that tool and without it, with its backward pass if it trains.
The time in a hook's own Python, and in a profiler's start and end, comes from samples of the
stack.

Fix: turn it off, or put it behind a flag.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing, total
from torchmedic.records.recording import DEBUGGING, Tool

_CODE: dict[Tool, str] = {
    "anomaly detection": "torch.autograd.set_detect_anomaly(False)",
    "torch's profiler": "with torch.profiler.profile() if profiling else contextlib.nullcontext():",
    "tracemalloc": "tracemalloc.stop()",
    "a tracing function": "sys.settrace(None)",
    "a profiling function": "sys.setprofile(None)",
    "a hook on every module": "handle.remove()  # of register_module_forward_hook",
}


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    models = [model for model in program.models if model.tools]
    if not models:
        return
    tools = list(dict.fromkeys(tool for model in models for tool in model.tools))
    lines = [program.settings.get(tool, "") for tool in tools]
    in_hooks = total(place for place in program.places if place.call == DEBUGGING)
    seconds = max(in_hooks, sum(model.debugged for model in models))
    cures = [(model, model.replays.cures.get("debug-mode")) for model in models]
    spared = sum(model.debugged * (1 - 1 / cure.speedup) for model, cure in cures if cure)
    lost = min(seconds, in_hooks + spared * (1 - in_hooks / (seconds or 1)))
    lost += total(program.doing("debugging"))
    which = " and ".join(f"{tool}{at(line)}" for tool, line in zip(tools, lines, strict=True))
    fix, cure = "turn it off", cures[0][1]
    if cure and not in_hooks:
        fix += f". The recorded calls of {models[0].name} are then {cure.speedup:.1f}x as fast"
    code = [_CODE[tool] for tool in tools]
    yield costing(
        program, f"the calls run under {which}", lines[0] or models[0].line, lost, fix, code
    )
