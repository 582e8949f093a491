"""Batch, group and layer normalisation."""

from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _batch(p: Params) -> Layer:
    kind = f"BatchNorm{max(1, len(p['input']) - 2)}d"
    return _sizes.layer(kind, p, num_features=p["input"][1])


def _group(p: Params) -> Layer:
    return _sizes.layer("GroupNorm", p, num_channels=p["input"][1])


def _layer(p: Params) -> Layer:
    options = {"normalized_shape": p["input"][-p["dims"] :], "elementwise_affine": p["affine"]}
    return Layer("LayerNorm", options, [p["input"]])


def _sample_batch(rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    # Training needs two values a channel, and is ill-conditioned with few more.
    shape[-1] += 8 * (prod(shape) < 8 * shape[1])
    return {"input": shape, "affine": _sizes.flip(rng)}


def _sample_group(rng: Random) -> Params:
    groups, p = rng.choice((1, 2, 3, 8, 32)), _sample_batch(rng)
    p["input"][1] = groups * _sizes.size(rng, 64 // groups)
    p["input"][-1] += 8 * (prod(p["input"][1:]) < 8 * groups)
    return p | {"num_groups": groups}


def _sample_layer(rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    shape[-1] += 3
    return {"input": shape, "dims": rng.randint(1, len(shape) - 1), "affine": _sizes.flip(rng)}


OPERATORS = [
    Operator(
        "batch_norm",
        "ResNet-50's first stage",
        {"input": [1, 256, 56, 56], "affine": True},
        _batch,
        lambda p: Work(2 * prod(p["input"]) + (2 + 2 * p["affine"]) * p["input"][1]),
        _sample_batch,
        range(2, 6),
    ),
    Operator(
        "group_norm",
        "Stable Diffusion's U-Net",
        {"input": [1, 320, 64, 64], "num_groups": 32, "affine": True},
        _group,
        lambda p: Work(2 * prod(p["input"]) + 2 * p["affine"] * p["input"][1]),
        _sample_group,
        range(2, 9),
    ),
    Operator(
        "layer_norm",
        "BERT-base on 512 tokens",
        {"input": [1, 512, 768], "dims": 1, "affine": True},
        _layer,
        lambda p: Work(2 * prod(p["input"]) + 2 * p["affine"] * prod(p["input"][-p["dims"] :])),
        _sample_layer,
    ),
]
