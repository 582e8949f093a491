"""Convolutions and transposed convolutions, from 1-D to 3-D."""

from functools import partial
from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _transposed(p: Params) -> bool:
    return "output_padding" in p


def _make(p: Params) -> Layer:
    kind = f"Conv{'Transpose' if _transposed(p) else ''}{len(p['input']) - 2}d"
    return _sizes.layer(kind, p, in_channels=p["input"][1])


def _output_sides(p: Params) -> list[int]:
    sides = p["input"][2:]
    names = ("kernel_size", "stride", "padding", "dilation", "output_padding")
    geometry = zip(sides, *(_sizes.each(p.get(n, 0), len(sides)) for n in names), strict=True)
    if _transposed(p):
        return [(n - 1) * s - 2 * q + d * (k - 1) + more + 1 for n, k, s, q, d, more in geometry]
    return [(n + 2 * q - d * (k - 1) - 1) // s + 1 for n, k, s, q, d, _ in geometry]


def _work(p: Params) -> Work:
    batch, channels, *sides = p["input"]
    kernel, pixels = prod(_sizes.each(p["kernel_size"], len(sides))), prod(_output_sides(p))
    weights = p["out_channels"] * channels // p["groups"] * kernel
    elements = prod(p["input"]) + weights + p["out_channels"] * (batch * pixels + p["bias"])
    return Work(elements, 2 * batch * weights * (prod(sides) if _transposed(p) else pixels))


def _draw(rank: int, transposed: bool, rng: Random) -> Params:
    def per_side(*choices: int) -> list[int]:
        drawn = [rng.choice(choices) for _ in range(rank)]
        return drawn if rng.random() < 0.7 else drawn[:1] * rank

    groups = rng.choice((1, 1, 1, 2, 3, 8, 16))
    before, after = (_sizes.size(rng, 33 if groups == 1 else 64 // groups // 2) for _ in range(2))
    p: Params = {
        "input": [_sizes.batch(rng), groups * before, *_sizes.sides(rng, rank)],
        "out_channels": groups * after,
        "kernel_size": per_side(1, 1, 2, 3, 3, 4, 5, *([7] if rank < 3 else [])),
        "stride": per_side(1, 1, 2, 2, 3, 4),
        "padding": per_side(0, 0, 1, 1, 2, 3, *([5, 8, 12] if rank < 3 else [])),
        "dilation": per_side(1, 1, 1, 2, 3),
        "groups": groups,
        "bias": _sizes.flip(rng),
    }
    if transposed:
        return p | {"output_padding": [rng.randrange(stride) for stride in p["stride"]]}
    fits = all(q < n for q, n in zip(p["padding"], p["input"][2:], strict=True))
    modes = ["zeros"] * 9 + (["reflect", "replicate", "circular"] if fits else [])
    return p | {"padding_mode": rng.choice(modes)}


def _into_a_corner(p: Params, rng: Random) -> None:
    """Kernels treat sizes of 1 apart, and go wrong where several meet: too rare if drawn singly."""
    if rng.random() < 0.5:
        p["out_channels"] //= p["groups"]
        p["input"][1] = p["groups"] = 1
    for axis, outputs in enumerate(_output_sides(p)):
        if rng.random() < 0.4:
            side, stride = p["input"][2 + axis], p["stride"][axis]
            p["input"][2 + axis] = 1 if _transposed(p) else max(1, side - (outputs - 1) * stride)
        elif rng.random() < 0.5:
            p["stride"][axis] = p["dilation"][axis] = 1
    p |= {"output_padding": [0] * len(p["stride"])} if _transposed(p) else {"padding_mode": "zeros"}


def _sample(rank: int, transposed: bool, rng: Random) -> Params:
    while True:
        p = _draw(rank, transposed, rng)
        if rng.random() < 0.4:
            _into_a_corner(p, rng)
        if min(_output_sides(p)) > 0 and _work(p).elements < 500_000:
            return p


def _conv(name: str, source: str, shape: list[int], *geometry: int) -> Operator:
    rank, transposed = len(shape) - 2, "transpose" in name
    own = zip(("out_channels", "kernel_size", "stride", "padding"), geometry, strict=True)
    defaults: Params = {"input": shape, **dict(own), "dilation": 1, "groups": 1, "bias": True}
    defaults |= {"output_padding": 0} if transposed else {"padding_mode": "zeros"}
    sample = partial(_sample, rank, transposed)
    return Operator(name, source, defaults, _make, _work, sample, [rank + 2])


OPERATORS = [
    _conv("conv1d", "wav2vec 2.0's feature encoder", [1, 512, 3199], 512, 3, 2, 0),
    _conv("conv2d", "ResNet-50's first stage", [1, 64, 56, 56], 64, 3, 1, 1),
    _conv("conv3d", "R3D-18's second stage", [1, 128, 8, 28, 28], 128, 3, 1, 1),
    _conv("conv_transpose1d", "HiFi-GAN's first upsampling", [1, 512, 100], 256, 16, 8, 4),
    _conv("conv_transpose2d", "a U-Net's upsampling", [1, 256, 64, 64], 128, 2, 2, 0),
    _conv("conv_transpose3d", "a 3-D U-Net's upsampling", [1, 128, 16, 16, 16], 64, 2, 2, 0),
]
