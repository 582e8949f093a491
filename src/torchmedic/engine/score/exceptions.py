"""The layers of a variant that have a precision of their own."""

from collections.abc import Mapping

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.records.run import Knobs, Variant

_KEY = "precision"


def ladder(knobs: Knobs) -> tuple[str, ...]:
    """The precision that these knobs give each layer, and then each wider one that it may have."""
    for name, value in active(knobs).items():
        precisions = get_knob(name).precisions
        if value in precisions:
            return precisions[precisions.index(value) :]
    return ()


def exceptions_of(variant: Variant) -> dict[str, str]:
    """By the layer's name. Without their knob they mean nothing."""
    layers = variant.layers if ladder(variant.knobs) else {}
    return {name: hints[_KEY] for name, hints in layers.items() if _KEY in hints}


def with_exceptions(variant: Variant, exceptions: Mapping[str, str]) -> Variant:
    """`variant` with just these."""
    layers = {
        name: rest
        for name, hints in variant.layers.items()
        if (rest := {key: value for key, value in hints.items() if key != _KEY})
    }
    wanted = {name: {_KEY: precision} for name, precision in exceptions.items()}
    return Variant(variant.knobs, layers).with_layers(wanted)
