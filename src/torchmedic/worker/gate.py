"""The worker's side of the equivalence gate: compute references, and judge a variant by them."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from torchmedic.rewrite.layout import dimension_order
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.worker.blame import LayerCheck, innermost
from torchmedic.worker.difference import Difference, allowed_error, difference, flatten, floor
from torchmedic.worker.reference import Yardsticks
from torchmedic.worker.requests import Call
from torchmedic.worker.state import State
from torchmedic.worker.taps import tapped

# Beyond this multiple of the floor, the model amplifies rounding too much to judge anything.
_USELESS = 10


def _yardsticks(state: State) -> Yardsticks:
    if state.yardsticks is None or state.yardsticks.model is not state.original:
        floats = (spec.dtype for spec in state.requests.specs if "float" in str(spec.dtype))
        state.yardsticks = Yardsticks(state.original, getattr(torch, str(next(floats, "float32"))))
    return state.yardsticks


def elements(state: State, sizes: list[str]) -> dict[str, Any]:
    """What the parent needs to plan the probes."""
    calls = {size: tensors(state.requests.probe("random", size)) for size in sizes}
    return {
        "has_data": state.requests.has_data,
        "elements": {size: sum(t.numel() for t in call) for size, call in calls.items()},
    }


def reference(state: State, kind: str, size: str, float64: bool, path: str) -> dict[str, Any]:
    """Save one probe's reference output at `path`."""
    yardsticks, call = _yardsticks(state), state.requests.probe(kind, size)
    start = time.perf_counter()
    torch.manual_seed(0)
    with torch.inference_mode():
        expected, plain_error = yardsticks.expect(Origin(""), call, float64)
    torch.save(expected, path)
    return {
        "float64": plain_error is not None,
        "plain_error": plain_error or 0.0,
        "allowed": allowed_error(yardsticks.dtype, plain_error or 0),
        "useful": (plain_error or 0) <= _USELESS * floor(yardsticks.dtype),
        "seconds": time.perf_counter() - start,
    }


def _form(output: Any) -> list[Any]:
    return [type(output), *((t.dtype, t.layout, dimension_order(t)) for t in tensors(output))]


def _whole(state: State, call: Call, probe: dict[str, Any], allowed: float) -> Difference:
    """The worse of two runs, since a kernel that reads stale memory may be right once."""
    expected = torch.load(probe["path"], weights_only=True)
    worst = Difference()
    for _ in range(2):
        torch.manual_seed(0)
        output = state.prepare(call.copy()).to(state.model)
        found = difference(flatten(output), expected, allowed)
        worst = found if found.error >= worst.error else worst
    if probe["first"] and not state.workload.raw:
        ours, theirs = _form(output), _form(call.copy().to(state.original))
        if ours != theirs:
            worst.problem = f"the output's type, dtype or layout is {ours}, not {theirs}"
    return worst


def verify(state: State, probe: dict[str, Any], tolerance: float | None) -> dict[str, Any]:
    """Judge the variant on one probe. With a `tolerance`, only the whole output counts."""
    call = state.requests.probe(probe["kind"], probe["size"])
    allowed = tolerance or probe["allowed"]
    origins = state.origins | {state.model: Origin("")}
    layers, yardsticks = innermost(state.origins), _yardsticks(state)

    def announce(module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        state.note(running=origins[module].name)
        output = call.to(forward)
        state.note(running=None, finished=origins[module].name)
        return output

    def check(modules: list[nn.Module]) -> LayerCheck:
        checker = LayerCheck(yardsticks, origins, probe["float64"])
        torch.manual_seed(0)
        checker.run(state.model, state.prepare(call.copy()), modules)
        return checker

    with torch.inference_mode(), tapped(layers, announce):
        whole = _whole(state, call, probe, allowed)
        wrong = whole.error > allowed
        root = [{"module": "", "allowed": allowed} | asdict(whole)]
        if whole.problem or tolerance:
            faults = root if wrong or whole.problem else []
        else:
            faults = check(layers).faults if wrong or probe["layers"] else []
            if wrong and not faults:
                # The fault is in a module's own code, or the model only amplifies rounding.
                checker = check(list(origins))
                faults = checker.faults or ([] if state.model in checker.checked else root)
    return {"whole": asdict(whole), "allowed": allowed, "faults": faults}
