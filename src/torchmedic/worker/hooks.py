"""Watch or replace modules' calls. Hooks would not do: torch's fast paths avoid hooked layers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchmedic.worker.load.requests import Call

# Given the module, its own forward function and the call, a tap returns the output.
Tap = Callable[[nn.Module, Callable[..., Any], Call], Any]


@contextmanager
def tapped(modules: Iterable[nn.Module], tap: Tap) -> Iterator[None]:
    def wrap(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def tapped_forward(*args: Any, **kwargs: Any) -> Any:
            return tap(module, forward, Call(args, kwargs))

        return tapped_forward

    earlier = {
        module: vars(module).get("forward")
        for module in modules
        if not isinstance(module, torch.jit.ScriptModule)
    }
    for module in earlier:
        vars(module)["forward"] = wrap(module, module.forward)
    try:
        yield
    finally:
        for module, forward in earlier.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward
