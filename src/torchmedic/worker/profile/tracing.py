"""Runs a model and sees each module and each operator that it calls."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchmedic.calls.layout import is_dense
from torchmedic.worker.call import Call
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.profile.flops import stored_values
from torchmedic.worker.profile.source import current_line


class Subject(NamedTuple):
    """A model to profile, and one request."""

    model: nn.Module
    request: Call


class Site(NamedTuple):
    """Where an operator is called. It is the same from one request to the next."""

    module: str
    operator: str
    line: str


def flat_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@dataclass
class OperatorCall:
    site: Site
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def __post_init__(self) -> None:
        self.name = self.site.operator
        self.inputs = flat_tensors((self.args, self.kwargs))
        self.outputs = flat_tensors(self.result)

    @cached_property
    def is_plain(self) -> bool:
        """Whether all its tensors are ordinary ones, with a shape and strides."""
        return all(map(is_dense, (*self.inputs, *self.outputs)))

    @property
    def size(self) -> int:
        """The bytes that it reads and writes, at most."""
        stored = map(stored_values, (*self.inputs, *self.outputs))
        return sum(tensor.numel() * tensor.element_size() for tensor in stored)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in getattr(self.function, "tags", ())

    @property
    def in_place(self) -> bool:
        return self.name.endswith("_") or "out" in self.kwargs

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults."""
        schema = self.function._schema.arguments
        defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
        given = zip((each.name for each in schema), self.args, strict=False)
        return defaults | dict(given) | self.kwargs

    def repeat(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Call the operator again, perhaps with `change` applied to each tensor."""
        given = self.args, self.kwargs
        args, kwargs = tree_map_only(Tensor, change, given) if change else given
        return self.function(*args, **kwargs)


class OperatorTracer(TorchDispatchMode):
    """A subclass overrides `on_operator`, and perhaps `on_module`.

    Under inference mode, operators arrive as the user called them, such as `linear` and `lstm`.
    """

    # One such as torch.cond counts as a single operator, with all that it runs.
    supports_higher_order_operators = True

    def __init__(self, subject: Subject) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.subject = subject
        self._names = {module: name for name, module in subject.model.named_modules()}
        # The names of the modules that are running, the innermost last.
        self.running = [""]
        self._caller: FrameType | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled function would run uncompiled while it is profiled.

    def trace(self) -> Any:
        """Run the request once, and return the model's output."""
        request, self._caller = self.subject.request.copy(), sys._getframe()
        try:
            with intercepted(self._names, self._call_module), self:
                return self.on_request(request)
        finally:
            self._caller = None

    def line(self) -> str:
        return current_line(self._caller)

    def on_request(self, request: Call) -> Any:
        return request.to(self.subject.model)

    def on_module(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        return call.to(forward)

    def on_operator(self, site: Site, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _call_module(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        self.running.append(self._names[module])
        try:
            return self.on_module(self.running[-1], forward, call)
        finally:
            self.running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        site = Site(self.running[-1], getattr(func, "overloadpacket", func).__name__, self.line())
        return self.on_operator(site, func, args, kwargs or {})


class Finder(Protocol):
    def see(self, call: OperatorCall, computes: bool) -> None:
        """An operator ran. It `computes` unless it only gave a view, or memory still unwritten."""
