"""Requests of the sparse study. They need NumPy and SciPy, but not torch."""

from dataclasses import dataclass
from typing import Any

from torchmedic.records.protocol import Request
from torchmedic.records.protocol.measure import Samples
from torchmedic.records.run import Knobs


@dataclass
class ProductInfo:
    # Bytes, by the metric's name. None where the heap cannot be tracked.
    sizes: dict[str, int | None]
    build_time: float
    details: dict[str, Any]
    # None where only the storage was measured.
    error: float | None = None


class PrepareMatrices(Request[dict[str, float]]):
    """Save both sides and their product from float64. Gives their sizes, as params."""

    params: dict[str, Any]
    seed: int
    folder: str
    room: int


class InspectProduct(Request[ProductInfo]):
    """One variant's exact bytes, and its product's error."""

    params: dict[str, Any]
    knobs: Knobs


class LoadProduct(Request[None]):
    """Hold one variant's two sides, ready to be multiplied."""

    params: dict[str, Any]
    knobs: Knobs


class WarmUpProduct(Request[float]):
    """Multiply once. Gives the seconds."""


class TimeProducts(Request[Samples]):
    """Time `count` products, after an untimed one."""

    count: int
