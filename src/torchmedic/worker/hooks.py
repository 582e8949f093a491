"""Watch or replace modules' calls. Hooks would not do: torch's fast paths avoid hooked layers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torchmedic.runtime.context import layer_by_layer
from torchmedic.worker.call import Call

# Given the module, its own forward function and the call, an interceptor returns the output.
Interceptor = Callable[[nn.Module, Callable[..., Any], Call], Any]


@contextmanager
def intercepted(modules: Iterable[nn.Module], intercept: Interceptor) -> Iterator[None]:
    def wrap(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def intercepted_forward(*args: Any, **kwargs: Any) -> Any:
            return intercept(module, forward, Call(args, kwargs))

        return intercepted_forward

    with ExitStack() as stack:
        stack.enter_context(layer_by_layer())
        for module in dict.fromkeys(modules):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            stack.enter_context(replaced(vars(module), "forward", wrap(module, module.forward)))
        yield


@contextmanager
def replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    earlier = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        if earlier is not None:
            attributes[name] = earlier
