"""Operators that only move data."""

from __future__ import annotations

from math import prod
from random import Random
from typing import TYPE_CHECKING

from torchmedic.catalog.operators import Operator, Params, Work, _sizes

if TYPE_CHECKING:
    from torchmedic.catalog.operators import Built


def _cat(p: Params) -> Built:
    from torchmedic.catalog.operators._layers import Function, cat, randn

    return Function(cat, dim=p["dim"]), randn(*[p["input"]] * p["count"])


def _select(p: Params) -> Built:
    import torch

    from torchmedic.catalog.operators._layers import Function, index_select, randn

    index = torch.randint(p["input"][p["dim"]], (p["count"],))
    return Function(index_select, dim=p["dim"]), (*randn(p["input"]), index)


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
