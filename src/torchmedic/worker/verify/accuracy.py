"""The worker's side of the accuracy check: compute references, and judge a variant by them."""

import functools
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchmedic.calls.difference import floor
from torchmedic.calls.generators import seed_all
from torchmedic.core.faults import Fault
from torchmedic.records.protocol.verify import (
    CheckGradients,
    CheckOptions,
    CheckOutputs,
    ConfirmReference,
    FindDropout,
    GradientReport,
    OriginalRun,
    OutputReport,
    ProbeInput,
    RunOriginal,
    SecondReference,
)
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.padding import padded_share
from torchmedic.worker.load.variant import apply_empty_recipe
from torchmedic.worker.state import State
from torchmedic.worker.verify.confirm import confirm
from torchmedic.worker.verify.dropout import find_dropout
from torchmedic.worker.verify.expected import Expected, ask_original, summarise_outputs
from torchmedic.worker.verify.generation import Steps, recording, teacher_forced, with_tokens
from torchmedic.worker.verify.precision import find_precision_loss
from torchmedic.worker.verify.probes import make_call
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.side_effects import SideEffects
from torchmedic.worker.verify.verdict import VariantCheck

# For each variant, the outputs that it has given in this worker.
_side_effects: WeakKeyDictionary[nn.Module, SideEffects] = WeakKeyDictionary()


# Those of the model that the worker holds.
_references = functools.lru_cache(maxsize=1)(References)


def references_of(state: State) -> References:
    floats = (spec.dtype for spec in state.requests.specs if "float" in str(spec.dtype))
    return _references(state.original, getattr(torch, str(next(floats, "float32"))))


def _call(state: State, probe: ProbeInput, expected: Expected | None = None) -> Call:
    """With what is `expected`, a generating call follows the original's tokens."""
    call = make_call(state.requests, state.original, probe)
    return teacher_forced(call, expected.steps) if expected and call.generates else call


@handles(RunOriginal)
def run_original(state: State, probe: ProbeInput, path: str, plain: bool = False) -> OriginalRun:
    references, call = references_of(state), _call(state, probe)
    steps: Steps = []
    if call.generates:
        call = recording(call, steps)
    if plain:
        seed_all()
        with torch.inference_mode():
            outputs, random = references.run("", call, False)
        expected = Expected(outputs, floor(references.dtype), {}, random=random)
    else:
        expected = ask_original(state.original, call, references.dtype, probe.padding_id)
    replace(expected, steps=steps).save(path)
    return OriginalRun(
        expected.random,
        padded=probe.kind == "padded" or padded_share(state.original, call, probe.padding_id) > 0,
        shapes=state.requests.shapes_of(call),
        outputs=summarise_outputs(expected),
        file_size=Path(path).stat().st_size,
    )


@handles(ConfirmReference)
def confirm_reference(state: State, probe: ProbeInput, path: str, float64: bool) -> SecondReference:
    original = Expected.load(path)
    references, call = references_of(state), _call(state, probe, original)
    expected, confirmation = confirm(references, call, original, float64)
    expected.save(path)
    if confirmation.agreement == "sensitive" and confirmation.float64 and probe.kind == "data":
        loss = find_precision_loss(references, call, expected.masks)
        return replace(confirmation, precision_loss=loss)
    return confirmation


@handles(FindDropout)
def look_for_dropout(state: State, probe: ProbeInput, path: str) -> Fault | None:
    expected = Expected.load(path)
    return find_dropout(references_of(state), _call(state, probe, expected), expected)


def variant_check(
    state: State, probe: ProbeInput, options: CheckOptions, expected: Expected | None = None
) -> VariantCheck:
    references, call = references_of(state), _call(state, probe, expected)
    return VariantCheck(
        state.model, state.origins, references, call, options, state.prepare, state.note
    )


@handles(CheckOutputs)
def check_outputs(
    state: State, probe: ProbeInput, path: str, options: CheckOptions
) -> OutputReport:
    expected = Expected.load(path)
    if state.workload.raw or expected.types is None:
        # A switch that is set by hand makes no promise to be a drop-in.
        check = variant_check(state, probe, replace(options, same_layout=False), expected)
        expected = replace(expected, types=None)
    else:
        if state.model is state.original:
            apply_empty_recipe(state)
        check = variant_check(state, probe, options, expected)
        if state.model is not state.original:
            check.side_effects = _side_effects.setdefault(state.model, SideEffects(state.original))
    report = check.outputs(expected)
    return with_tokens(report, check, expected) if check.call.generates else report


@handles(CheckGradients)
def check_gradients(state: State, probe: ProbeInput, options: CheckOptions) -> GradientReport:
    return variant_check(state, probe, options).gradients()
