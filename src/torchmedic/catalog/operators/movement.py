"""Operators that only move data."""

from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _cat(p: Params) -> Layer:
    return Layer("cat", {"dim": p["dim"]}, [p["input"]] * p["count"])


def _select(p: Params) -> Layer:
    return Layer("index_select", {"dim": p["dim"]}, [p["input"]], indices=p["count"])


def _sample(most: int, rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    return {"input": shape, "dim": rng.randrange(len(shape)), "count": _sizes.size(rng, most)}


OPERATORS = [
    Operator(
        "cat",
        "a U-Net's skip connection",
        {"input": [1, 128, 128, 128], "dim": 1, "count": 2},
        _cat,
        lambda p: Work(2 * p["count"] * prod(p["input"])),
        lambda rng: _sample(4, rng),
    ),
    Operator(
        "index_select",
        "BERT-base's embedding of 512 tokens",
        {"input": [30522, 768], "dim": 0, "count": 512},
        _select,
        # Only the chosen slices are read.
        lambda p: Work(p["count"] * (1 + 2 * prod(p["input"]) // p["input"][p["dim"]])),
        lambda rng: _sample(33, rng),
    ),
]
