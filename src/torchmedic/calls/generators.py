"""The global random generators of torch, Python and NumPy."""

import random
from typing import Any

import numpy as np
import torch


class Generators:
    """Their state when this was made."""

    def __init__(self) -> None:
        self.torch, self.python = torch.get_rng_state(), random.getstate()
        self.numpy: Any = np.random.get_state()

    def drawn(self) -> bool:
        now = Generators()
        numpy = now.numpy[2:] == self.numpy[2:] and np.array_equal(now.numpy[1], self.numpy[1])
        return not (numpy and now.python == self.python and torch.equal(now.torch, self.torch))

    def restore(self) -> None:
        torch.set_rng_state(self.torch)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


def seed_all(seed: int = 0) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
