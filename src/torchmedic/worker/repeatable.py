"""What makes two calls of a model comparable: the same random numbers, buffers and input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchmedic.calls.difference import Flat, flatten, snapshot
from torchmedic.calls.generators import seed_all
from torchmedic.worker.call import Call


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


def run_once(model: nn.Module, call: Call, seed: int = 0) -> tuple[Any, Flat]:
    """What `model` returns for a copy of `call`, and a snapshot of that."""
    seed_all(seed)
    with buffers_kept(model):
        output = call.copy().to(model)
        return output, snapshot(flatten(output))
