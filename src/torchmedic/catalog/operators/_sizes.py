"""Size arithmetic, and draws that favour the sizes at which kernels go wrong."""

from collections.abc import Sequence
from random import Random
from typing import Any

from torchmedic.catalog.operators import Layer, Params


def each(value: int | Sequence[int], rank: int) -> list[int]:
    return [value] * rank if isinstance(value, int) else list(value)


def layer(kind: str, params: Params, **more: Any) -> Layer:
    """For a layer with one input, whose keyword arguments are the other parameters."""
    own = {k: tuple(v) if isinstance(v, list) else v for k, v in params.items() if k != "input"}
    return Layer(kind, own | more, [params["input"]])


def size(rng: Random, most: int = 33) -> int:
    """Often 1, and often at or next to a multiple of a vector's width."""
    edges = [n for n in (1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65) if n <= most]
    return rng.choice(edges) if rng.random() < 0.6 else rng.randint(1, most)


def batch(rng: Random) -> int:
    return rng.choice((1, 1, 2, 3))


def sides(rng: Random, rank: int) -> list[int]:
    return [size(rng, {1: 130, 2: 40, 3: 12}[rank]) for _ in range(rank)]


def feature_map(rng: Random) -> list[int]:
    return [batch(rng), size(rng), *sides(rng, rng.choice((1, 2, 2, 2, 3)))]


def flip(rng: Random) -> bool:
    return rng.random() < 0.5
