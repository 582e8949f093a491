"""The worker's side of the equivalence gate: compute references, and judge a variant by them."""

import time
from typing import Any

import torch

from torchmedic.core.protocol.verify import (
    CheckGradients,
    CheckOutputs,
    CountElements,
    SaveReference,
)
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.worker.handlers import handles
from torchmedic.worker.state import State
from torchmedic.worker.verify.difference import allowed_error, difference, floor
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.repeatable import buffers_kept, seed_all
from torchmedic.worker.verify.verdict import VariantCheck, form

# Beyond this multiple of the floor, the model amplifies rounding too much to judge anything.
_USELESS = 10


def _references(state: State) -> References:
    if state.references is None or state.references.model is not state.original:
        floats = (spec.dtype for spec in state.requests.specs if "float" in str(spec.dtype))
        state.references = References(state.original, getattr(torch, str(next(floats, "float32"))))
    return state.references


@handles(CountElements)
def elements(state: State, sizes: list[str]) -> dict[str, Any]:
    """What the parent needs to plan the probes."""
    calls = {size: tensors(state.requests.probe("random", size)) for size in sizes}
    return {
        "has_data": state.requests.has_data,
        "elements": {size: sum(t.numel() for t in call) for size, call in calls.items()},
    }


@handles(SaveReference)
def reference(state: State, kind: str, size: str, float64: bool, path: str) -> dict[str, Any]:
    """Save one probe's reference output at `path`."""
    references, call = _references(state), state.requests.probe(kind, size)
    start, root = time.perf_counter(), Origin("")
    seed_all()
    with torch.inference_mode():
        plain, random = references.run(root, call, False)
        plain_seconds = time.perf_counter() - start
        exact = float64 and not random
        expected, error = references.refine(root, call, plain) if exact else (plain, None)
        useful = (error or 0) <= _USELESS * floor(references.dtype)
        if not useful and difference(references.run(root, call, False)[0], plain).error:
            # Not rounding: the plain path itself varies, which the gate is to report.
            expected, error, useful = plain, None, True
    torch.save(expected, path)
    return {
        "float64": error is not None,
        "plain_error": error or 0.0,
        "allowed": allowed_error(references.dtype, error or 0),
        "useful": useful,
        "seconds": plain_seconds,
        "random": random,
    }


def trial(
    state: State, probe: dict[str, Any], tolerance: float | None, thorough: bool
) -> VariantCheck:
    call = state.requests.probe(probe["kind"], probe["size"])
    parts = state.model, state.origins, _references(state), call
    return VariantCheck(*parts, probe["float64"], tolerance, thorough, state.prepare, state.note)


@handles(CheckOutputs)
def verify(
    state: State, probe: dict[str, Any], tolerance: float | None, thorough: bool
) -> dict[str, Any]:
    """Judge the variant on one probe. With a `tolerance`, only the whole output counts."""
    judged, like = trial(state, probe, tolerance, thorough), None
    if probe["first"] and not state.workload.raw and state.model is not state.original:
        with torch.inference_mode(), buffers_kept(state.original):
            like = form(judged.call.copy().to(state.original))
    expected = torch.load(probe["path"], weights_only=True)
    return judged.outputs(expected, probe["allowed"], probe["layers"], like)


@handles(CheckGradients)
def gradients(
    state: State, probe: dict[str, Any], tolerance: float | None, thorough: bool
) -> dict[str, Any]:
    return trial(state, probe, tolerance, thorough).gradients()
