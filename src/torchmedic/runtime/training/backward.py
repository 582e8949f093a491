"""Flushes subnormal numbers during a backward pass, which runs after the model's call has ended."""

import threading
import weakref
from contextlib import ExitStack
from typing import Any

from torch.autograd import Variable

from torchmedic.calls.trees import tensors
from torchmedic.runtime.denormals import flush_denormals


class _Thread(threading.local):
    # What holds the mode during the backward pass that this thread runs, if there is one.
    holder: "weakref.ref[ExitStack] | None" = None


_thread = _Thread()


def flush_during_backward(output: Any) -> None:
    """From when a backward pass reaches `output` until it ends."""
    for tensor in tensors(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_begin)


def _begin(gradients: object) -> None:
    if _thread.holder and _thread.holder():
        return
    # Only autograd keeps the holder. A pass that raises drops it, which also restores the mode.
    holder = ExitStack()
    holder.enter_context(flush_denormals())
    _thread.holder = weakref.ref(holder)
    Variable._execution_engine.queue_callback(holder.close)
