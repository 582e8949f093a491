"""Watch or replace modules' calls. Hooks would not do: torch's fast paths avoid hooked layers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torchmedic.runtime.context import layer_by_layer
from torchmedic.runtime.model import site_of
from torchmedic.worker.call import Call

# Given the module, its own forward function and the call, an interceptor returns the output.
Interceptor = Callable[[nn.Module, Callable[..., Any], Call], Any]


@contextmanager
def intercepted(modules: Iterable[nn.Module], intercept: Interceptor) -> Iterator[None]:
    """A tuned model then runs its Python, with a graph for each layer."""
    with layer_by_layer(), wrapped(modules, intercept):
        yield


@contextmanager
def wrapped(modules: Iterable[nn.Module], intercept: Interceptor) -> Iterator[None]:
    """For outer modules, whose graphs stay whole."""

    def around(module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return intercept(module, run, Call(args, kwargs))

    def wrap(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def intercepted_forward(*args: Any, **kwargs: Any) -> Any:
            return around(module, forward, args, kwargs)

        return intercepted_forward

    with ExitStack() as stack:
        for module in dict.fromkeys(modules):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            site, attributes = site_of(module), vars(module)
            if site and site.runtime.wants_graphs and "forward" not in attributes:
                # A new attribute would fail the guards of its graphs.
                site.wrappers.append(functools.partial(around, module))
                stack.callback(site.wrappers.pop)
            else:
                stack.enter_context(replaced(attributes, "forward", wrap(module, module.forward)))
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
