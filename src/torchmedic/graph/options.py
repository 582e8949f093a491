"""How a graph is lowered. This is the one place where a recipe's keys are given their meaning."""

from dataclasses import dataclass, field
from typing import Any

import torch

from torchmedic.records.run import Knobs, Layers, Variant

_DEFAULT_KNOBS: Knobs = {
    "fuse": "on",
    "kernels": "native",
    "layout": "channels_last",
    "parametrizations": "fold",
}


@dataclass(frozen=True)
class Options:
    """The defaults are those of `optimize` and of `run` without a recipe."""

    fuse: bool = True
    # The families of kernels that products may use besides torch's, the best first.
    families: tuple[str, ...] = ("native", "onednn")
    # Whether native kernels take only the convs that Winograd's algorithm suits.
    only_winograd: bool = False
    # Whether packed weights must stay near the size of the model's own.
    lean: bool = True
    # For convs that torch or oneDNN runs. Native ones are always channels-last.
    layout: str = "channels_last"
    folds_parametrizations: bool = True
    csr: bool = False
    tile_rows: int = 0
    # What products compute in, unless a hint says otherwise.
    precision: str | None = None
    # Whether attention's products may then be in bfloat16.
    narrows_attention: bool = True
    # The float type of the whole graph, where the model itself has not been converted.
    dtype: torch.dtype | None = None
    hints: Layers = field(default_factory=dict)

    @classmethod
    def of(cls, variant: Variant) -> "Options":
        """A knob that is left out is off, unless graph=on stands for it. Of the hints, `shape`,
        `output` and `output_order` say what a trace now shows by itself.
        """
        has_defaults = variant.knobs.get("graph") == "on"
        knobs = _DEFAULT_KNOBS | variant.knobs if has_defaults else variant.knobs
        precision = None if knobs.get("quantize", "off") == "off" else str(knobs["quantize"])
        only_winograd = knobs.get("winograd") == "on" and knobs.get("kernels") != "native"
        families = ["native"] if knobs.get("kernels") == "native" or only_winograd else []
        if knobs.get("onednn") != "off" and (families or knobs.get("prepack") == "on"):
            families.append("onednn")
        return cls(
            fuse=knobs.get("fuse") == "on",
            families=tuple(families),
            only_winograd=only_winograd,
            lean=has_defaults and knobs.get("prepack") != "on",
            layout=str(knobs.get("layout", "contiguous")),
            folds_parametrizations=knobs.get("parametrizations") == "fold" or "weights" in knobs,
            csr=knobs.get("weights") == "csr",
            tile_rows=0 if knobs.get("tile", "off") == "off" else int(knobs["tile"]),
            precision=precision,
            narrows_attention=has_defaults,
            hints=variant.layers,
        )

    @property
    def is_native(self) -> bool:
        return "native" in self.families and not self.only_winograd

    def hint(self, module: str, key: str, default: Any = None) -> Any:
        """What the recipe says of this module, or of the nearest one above it."""
        while self.hints:
            if key in self.hints.get(module, ()):
                return self.hints[module][key]
            if not module:
                break
            module = module.rpartition(".")[0]
        return default
