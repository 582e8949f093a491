"""Max, average and adaptive pooling. The input's rank decides between 1-D, 2-D and 3-D."""

from functools import partial
from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _make(kind: str, p: Params) -> Layer:
    return _sizes.layer(f"{kind}{len(p['input']) - 2}d", p)


def _side(n: int, kernel: int, stride: int, padding: int, dilation: int, ceil: bool) -> int:
    steps = (n + 2 * padding - dilation * (kernel - 1) - 1 + ceil * (stride - 1)) // stride
    # A last window that would start in the padding is left out.
    return steps + 1 - (ceil and steps * stride >= n + padding)


def _work(p: Params) -> Work:
    batch, channels, *sides = p["input"]
    if "output_size" in p:
        sides = _sizes.each(p["output_size"], len(sides))
    else:
        names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
        sides = list(map(_side, sides, *(_sizes.each(p.get(n, 1), len(sides)) for n in names)))
    return Work(prod(p["input"]) + batch * channels * prod(sides))


def _sample(kind: str, rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    sides = shape[2:]
    if kind.startswith("Adaptive"):
        return {"input": shape, "output_size": [_sizes.size(rng, n + 2) for n in sides]}
    kernel = [rng.randint(1, min(n, 5)) for n in sides]
    p: Params = {
        "input": shape,
        "kernel_size": kernel,
        "stride": [rng.randint(1, 4) for _ in sides],
        "padding": [rng.randint(0, k // 2) for k in kernel],
        "ceil_mode": _sizes.flip(rng),
    }
    if kind == "AvgPool":
        return p | {"count_include_pad": _sizes.flip(rng)}
    pairs = zip(sides, kernel, strict=True)
    return p | {"dilation": [rng.choice((1, 1, 2)) if 2 * k <= n else 1 for n, k in pairs]}


def _pool(name: str, source: str, shape: list[int], **own: int) -> Operator:
    kind = name.title().replace("_", "")
    make, sample = partial(_make, kind), partial(_sample, kind)
    return Operator(name, source, {"input": shape, **own}, make, _work, sample, range(3, 6))


_STEM = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": False, "dilation": 1}
_HALVE = {"kernel_size": 2, "stride": 2, "padding": 0, "ceil_mode": False}

OPERATORS = [
    _pool("max_pool", "ResNet-50's stem", [1, 64, 112, 112], **_STEM),
    _pool(
        "avg_pool", "DenseNet-121's transition", [1, 128, 56, 56], **_HALVE, count_include_pad=True
    ),
    _pool("adaptive_avg_pool", "ResNet-50's head", [1, 2048, 7, 7], output_size=1),
    _pool("adaptive_max_pool", "CBAM's channel attention", [1, 256, 56, 56], output_size=1),
]
