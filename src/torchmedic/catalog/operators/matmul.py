"""Matrix products: with a weight, and of two inputs."""

from math import prod
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _linear(p: Params) -> Layer:
    return _sizes.layer("Linear", p, in_features=p["input"][-1])


def _linear_work(p: Params) -> Work:
    *rows, inner = p["input"]
    elements = prod(p["input"]) + p["out_features"] * (inner + p["bias"] + prod(rows))
    return Work(elements, 2 * prod(p["input"]) * p["out_features"])


def _matmul(p: Params) -> Layer:
    *batch, _, inner = p["input"]
    return Layer("matmul", {}, [p["input"], [*batch, inner, p["columns"]]])


def _matmul_work(p: Params) -> Work:
    *batch, rows, inner = p["input"]
    elements = prod(p["input"]) + prod(batch) * p["columns"] * (inner + rows)
    return Work(elements, 2 * prod(p["input"]) * p["columns"])


def _matrices(rng: Random) -> list[int]:
    batch = [_sizes.batch(rng) for _ in range(rng.randrange(3))]
    return [*batch, _sizes.size(rng, 70), _sizes.size(rng, 130)]


OPERATORS = [
    Operator(
        "linear",
        "BERT-base's feed-forward layer on 128 tokens",
        {"input": [1, 128, 768], "out_features": 3072, "bias": True},
        _linear,
        _linear_work,
        lambda rng: {
            "input": _matrices(rng),
            "out_features": _sizes.size(rng, 130),
            "bias": _sizes.flip(rng),
        },
    ),
    Operator(
        "matmul",
        "BERT-base's attention scores on 512 tokens",
        {"input": [1, 12, 512, 64], "columns": 512},
        _matmul,
        _matmul_work,
        lambda rng: {"input": _matrices(rng), "columns": _sizes.size(rng, 130)},
        range(2, 9),
    ),
]
