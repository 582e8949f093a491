"""What makes two calls of a model comparable: the same random numbers, buffers and input."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmedic.calls.difference import Flat, flatten, snapshot
from torchmedic.calls.trees import tensors
from torchmedic.worker.call import Call


class Generators:
    """The state of torch's, Python's and NumPy's global generators when this was made."""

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


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what a call writes to buffers. One that changed its shape is a cache, and stays."""
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout == torch.strided
    ]
    try:
        yield
    finally:
        with torch.inference_mode():
            for module, name, buffer, before in saved:
                now = getattr(module, name)
                alike = now is not None and now.shape == buffer.shape == before.shape
                if alike and now.dtype == before.dtype and not torch.equal(now, before):
                    setattr(module, name, buffer.copy_(before))


def copy_call(
    call: Call, change: Callable[[Tensor], Tensor] = lambda t: t.detach().clone()
) -> Call:
    """Containers are copied too, since a layer may write to a cache."""
    return copy.deepcopy(call, {id(tensor): change(tensor) for tensor in tensors(call)})


def run_once(model: nn.Module, call: Call, seed: int = 0) -> tuple[Any, Flat]:
    """What `model` returns for a copy of `call`, and a snapshot of that."""
    seed_all(seed)
    with buffers_kept(model):
        output = copy_call(call).to(model)
        return output, snapshot(flatten(output))
