"""How a recipe names a model."""

from typing import NamedTuple

from torch import nn

from torchmedic.runtime.structure import structure_hash


class Identity(NamedTuple):
    # Without its module, which is `__main__` in a script and another in that script's children.
    class_name: str
    structure: str


def identify(model: nn.Module) -> Identity | None:
    """None for a model with lazy layers, which get their shapes in its first call."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    return Identity(type(model).__name__, structure_hash(model))
