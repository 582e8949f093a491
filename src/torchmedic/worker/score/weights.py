"""The weights that a worker holds: their size, their precision and their fingerprint."""

from dataclasses import replace

from torchmedic.records.protocol.score import (
    FingerprintWeights,
    InspectWeights,
    SetPrecisions,
    Weights,
)
from torchmedic.records.run import Variant
from torchmedic.runtime.fingerprint import weights_fingerprint
from torchmedic.runtime.model import runtime_of
from torchmedic.worker.handlers import handles
from torchmedic.worker.settling import versions_for
from torchmedic.worker.state import State


@handles(InspectWeights)
def inspect_weights(state: State) -> Weights:
    """The size is that of the weights which a call reads, packed or not."""
    probe = state.requests.own("small")
    layers = [layer for each in versions_for(state.model, probe) for layer in each.lowered.layers]
    sizes = {
        id(weight): weight.numel() * weight.element_size() for weight in state.model.parameters()
    }
    packed = {}
    for layer in layers:
        if layer.precision not in (None, "float32"):
            packed[layer.name] = layer.kernel.packed.nbytes  # type: ignore[attr-defined]
            sizes |= dict.fromkeys(map(id, layer.weight.sources), 0)
    for module in state.model.modules():
        if hasattr(module, "num_embeddings"):  # It may be tied to a layer that was quantised.
            sizes |= {id(weight): weight.nbytes for weight in module.parameters()}
    precisions = {layer.name: layer.precision for layer in layers if layer.precision}
    return Weights(sum(sizes.values()) + sum(packed.values()), precisions)


@handles(SetPrecisions)
def set_precisions(state: State, precisions: dict[str, str]) -> None:
    runtime = runtime_of(state.model)
    assert runtime is not None
    context, changed = runtime.context, {name: {"precision": p} for name, p in precisions.items()}
    hints = Variant({}, context.options.hints).with_layers(changed).layers
    runtime.lower_again(replace(context.options, hints=hints))


@handles(FingerprintWeights)
def fingerprint_weights(state: State) -> str:
    return weights_fingerprint(state.original)
