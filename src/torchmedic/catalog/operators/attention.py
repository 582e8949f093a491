"""Softmax, and scaled dot-product attention on batch x heads x tokens x width."""

from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _softmax(p: Params) -> Layer:
    return Layer("Softmax", {"dim": p["dim"]}, [p["input"]])


def _sample_softmax(rng: Random) -> Params:
    shape = _sizes.feature_map(rng)
    return {"input": shape, "dim": rng.randrange(len(shape))}


def _keys(p: Params) -> list[int]:
    """With `keys` at 0, there are as many as queries."""
    *batch, tokens, width = p["input"]
    return [*batch, p["keys"] or tokens, width]


def _attention(p: Params) -> Layer:
    shapes = [p["input"], _keys(p), _keys(p)]
    return Layer("scaled_dot_product_attention", {"is_causal": p["is_causal"]}, shapes)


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
