"""Softmax, and scaled dot-product attention on batch x heads x tokens x width."""

from __future__ import annotations

from math import prod
from random import Random
from typing import TYPE_CHECKING

from torchmedic.catalog.operators import Operator, Params, Work, _sizes

if TYPE_CHECKING:
    from torchmedic.catalog.operators import Built


def _softmax(p: Params) -> Built:
    from torchmedic.catalog.operators._layers import layer, randn

    return layer("Softmax", dim=p["dim"]), randn(p["input"])


def _sample_softmax(rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    return {"input": shape, "dim": rng.randrange(len(shape))}


def _keys(p: Params) -> list[int]:
    """With `keys` at 0, there are as many as queries."""
    *batch, tokens, width = p["input"]
    return [*batch, p["keys"] or tokens, width]


def _attention(p: Params) -> Built:
    from torch.nn.functional import scaled_dot_product_attention

    from torchmedic.catalog.operators._layers import Function, randn

    module = Function(scaled_dot_product_attention, is_causal=p["is_causal"])
    return module, randn(p["input"], _keys(p), _keys(p))


def _attention_work(p: Params) -> Work:
    *batch, tokens, width = p["input"]
    keys = _keys(p)[-2]
    pairs = sum(min(n + 1, keys) for n in range(tokens)) if p["is_causal"] else tokens * keys
    return Work(2 * (prod(p["input"]) + prod(_keys(p))), 4 * prod(batch) * pairs * width)


def _sample_attention(rng: Random) -> Params:
    shape = [_sizes.batch(rng), _sizes.size(rng, 4), _sizes.size(rng, 70), _sizes.size(rng, 65)]
    keys = _sizes.size(rng, 70) if _sizes.flip(rng) else 0
    return {"input": shape, "keys": keys, "is_causal": _sizes.flip(rng)}


OPERATORS = [
    Operator(
        "softmax",
        "BERT-base's attention weights on 512 tokens",
        {"input": [1, 12, 512, 512], "dim": -1},
        _softmax,
        lambda p: Work(2 * prod(p["input"])),
        _sample_softmax,
    ),
    Operator(
        "attention",
        "BERT-base on 512 tokens",
        {"input": [1, 12, 512, 64], "keys": 0, "is_causal": False},
        _attention,
        _attention_work,
        _sample_attention,
        range(2, 9),
    ),
]
