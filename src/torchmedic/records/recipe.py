"""What a recipe holds. `catalog/recipe.py` reads and writes the file."""

from dataclasses import dataclass, field
from typing import Any

from torchmedic.records.run import Variant

FORMAT = 3
# Before it, a knob that is left out is off, and a model that it does not name is left alone.
FIRST_FORMAT_WITH_DEFAULTS = 3


@dataclass(frozen=True)
class ModelRecipe:
    """The part of a program's recipe for the models of one class and `verified["structure"]`."""

    class_name: str
    # The methods that the program enters the model by.
    calls: tuple[str, ...] = ("forward",)
    variant: Variant = field(default_factory=Variant)
    verified: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    variant: Variant = field(default_factory=Variant)
    verified: dict[str, Any] = field(default_factory=dict)
    # From format 2 on, the hash in `structure` covers the parameters' dtypes.
    format: int = FORMAT
    # By the names that reports call them. With these, `variant` holds only process settings.
    models: dict[str, ModelRecipe] = field(default_factory=dict)

    def find(self, class_name: str, structure: str) -> str | None:
        """The name of the table in `models` for such a model."""
        for name, model in self.models.items():
            if (model.class_name, model.verified["structure"]) == (class_name, structure):
                return name
        return None

    def of_model(self, name: str) -> "Recipe":
        """All that holds for one of `models`, as a recipe for that model alone."""
        model = self.models[name]
        variant = Variant(self.variant.knobs | model.variant.knobs, model.variant.layers)
        verified = self.verified | model.verified | {"calls": list(model.calls)}
        return Recipe(variant, verified, self.format)

    @property
    def serves_other_models(self) -> bool:
        """Whether `run` gives its defaults to the models that have no table."""
        has_defaults = bool(self.models) or self.variant.knobs.get("graph") == "on"
        return self.format >= FIRST_FORMAT_WITH_DEFAULTS and has_defaults

    @property
    def is_for_forward(self) -> bool:
        """Whether the verified inputs are arguments of `forward`, and not of another method."""
        return list(self.verified.get("calls", ["forward"])) == ["forward"]
