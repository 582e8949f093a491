"""Resizing a feature map."""

from math import floor, prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes

_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


def _make(p: Params) -> Layer:
    # The nearest modes refuse even align_corners=False.
    corners = p["align_corners"] or None
    mode = _LINEAR[len(p["input"])] if p["mode"] == "linear" else p["mode"]
    return _sizes.layer("Upsample", p, mode=mode, align_corners=corners)


def _work(p: Params) -> Work:
    batch, channels, *sides = p["input"]
    scale = p["scale_factor"]
    scales = scale if isinstance(scale, list) else [scale] * len(sides)
    pixels = prod(floor(n * factor) for n, factor in zip(sides, scales, strict=True))
    return Work(prod(p["input"]) + batch * channels * pixels)


def _sample(rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    mode = rng.choice(["nearest", "nearest-exact", "linear", *["bicubic"] * (len(shape) == 4)])
    return {
        "input": shape,
        # Steps that are exact in binary, or float64 would rightly pick other neighbours.
        "scale_factor": [rng.choice((0.5, 1.0, 2.0, 4.0)[n < 2 :]) for n in shape[2:]],
        "mode": mode,
        "align_corners": not mode.startswith("nearest") and _sizes.flip(rng),
    }


OPERATORS = [
    Operator(
        "interpolate",
        "a feature pyramid's top-down path",
        {"input": [1, 256, 50, 50], "scale_factor": 2.0, "mode": "nearest", "align_corners": False},
        _make,
        _work,
        _sample,
        range(3, 6),
    )
]
