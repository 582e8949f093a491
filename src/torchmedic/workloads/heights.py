"""A long-tailed stream of image heights, such as a service for scanned pages meets."""

import math


def long_tailed_heights(
    n: int = 1000, seed: int = 42, low: int = 200, high: int = 7680
) -> list[int]:
    import numpy as np

    generator = np.random.RandomState(seed)
    return [min(max(int(100 * math.exp(generator.normal(1, 1.8))), low), high) for _ in range(n)]
