"""The weights that a worker holds: their size, their precision and their fingerprint."""

from torchmedic.records.protocol.score import (
    FingerprintWeights,
    InspectWeights,
    SetPrecisions,
    Weights,
)
from torchmedic.runtime import precision
from torchmedic.runtime.fingerprint import weights_fingerprint
from torchmedic.runtime.tuning import plan_of
from torchmedic.worker.handlers import handles
from torchmedic.worker.state import State


@handles(InspectWeights)
def inspect_weights(state: State) -> Weights:
    plan = plan_of(state.model)
    if plan is None:
        return Weights(sum(w.numel() * w.element_size() for w in state.model.parameters()), {})
    return Weights(precision.weight_bytes(plan), precision.precisions(plan))


@handles(SetPrecisions)
def set_precisions(state: State, precisions: dict[str, str]) -> None:
    plan = plan_of(state.model)
    assert plan is not None
    for name, value in precisions.items():
        precision.set_precision(plan, name, value)


@handles(FingerprintWeights)
def fingerprint_weights(state: State) -> str:
    return weights_fingerprint(state.original)
