"""What happens where a call enters a tuned model, by its root or by any module within it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from operator import is_not
from typing import Any, Protocol

import torch
from torch import Tensor

from torchmedic.calls.layout import OutputLayout, has_channels_innermost
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.runtime.calls import Calls, warn
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.verified import VerifiedInputs

Run = Callable[..., Any]
FOR_INFERENCE = "a model from torchmedic.apply() is for inference"


class Supervisor(Protocol):
    """Under `torchmedic run`, it restores the original where `apply` would raise an error."""

    def __call__(self, fast: Any, method: str, args: Any, kwargs: Any) -> Any:
        """Take a call of `fast`, a `Forward` or a `Method`, from outside the model."""

    def protect(self) -> None:
        """Called in place of `protection.protect`."""

    def give_back(self) -> None:
        """Restore the original for good, because the program applies a recipe itself."""


class Cast:
    """Converts the tensors of a call to the type that the model now computes in, and back."""

    def __init__(self, outer: torch.dtype | None, inner: torch.dtype) -> None:
        # A model without weights has no type of its own, and keeps that of its input.
        self.outer, self.inner = outer, inner

    def __call__(self, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.is_autocast_enabled("cpu"):
            raise RuntimeError("the recipe sets dtype, so the model cannot run under autocast")
        floats = (t.dtype for t in tensors((args, kwargs)) if t.is_floating_point())
        outer = self.outer or next(floats, self.inner)
        args, kwargs = recast((args, kwargs), outer, self.inner)
        return recast(run(*args, **kwargs), self.inner, outer, _containers(args, kwargs))


def recast(value: Any, old: torch.dtype, new: torch.dtype, skipped: tuple[int, ...] = ()) -> Any:
    return map_tensors(lambda t: t.to(new) if t.dtype == old else t, value, skipped)


def _containers(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """An object that was passed in and comes out again, such as a cache, must stay that object."""
    return tuple(map(id, (*args, *kwargs.values())))


class ModelEntry:
    """Passes fill this in. It runs on every call, of models that may take microseconds."""

    def __init__(self, verified: VerifiedInputs) -> None:
        self.verified = verified
        self.calls = Calls()
        # Entered around each call.
        self.contexts: list[Callable[[], AbstractContextManager[Any]]] = []
        self.cast: Cast | None = None
        self.layout: OutputLayout | None = None
        # For a copy: that nothing has written to the weights of the model that it came from.
        self.original = Guards()
        self.supervisor: Supervisor | None = None

    def call_root(self, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        thread = self.calls.thread
        if torch.is_grad_enabled() or (self.verified.specs and not self.calls.warned_of_inputs):
            self._check_inputs([t for value in (*args, *kwargs.values()) for t in tensors(value)])
        thread.fallback = self.calls.standing_reason
        output = run(*args, **kwargs) if thread.inside else self.call(run, args, kwargs, True)
        self.calls.count()
        return output

    def call(
        self, run: Run, args: Sequence[Any], kwargs: dict[str, Any], is_root: bool = False
    ) -> Any:
        if not self.original.hold():
            raise RuntimeError(
                "the original model's weights have changed since torchmedic.apply(), and this "
                "model shares some of them; call apply() again"
            )
        thread = self.calls.thread
        thread.inside = True
        try:
            if self.contexts or self.cast:
                output = self._call_in_contexts(run, args, kwargs)
            else:
                output = run(*args, **kwargs)
        finally:
            thread.inside = False
        if self.layout is None or self.layout.is_usual(output, is_root):
            return output
        return self.layout.restore(output, (args, kwargs), _containers(args, kwargs), is_root)

    def call_for_users_code(self, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an inner module whose output goes to code that expects the original's layout."""
        assert self.layout
        thread = self.calls.thread
        before, thread.contiguous = thread.contiguous, False
        try:
            output = run(*args, **kwargs)
        finally:
            thread.contiguous = before
        if self.layout.is_usual(output, is_root=False):
            return output
        return self.layout.restore(output, (), _containers(args, kwargs), is_root=False)

    def run_on_contiguous(self, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        """Run Python that could notice the layout, on contiguous tensors only."""
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def contiguous(value: Any) -> Any:
            if type(value) in (tuple, list):
                items = list(map(contiguous, value))
                return type(value)(items) if any(map(is_not, items, value)) else value
            if not isinstance(value, Tensor) or not has_channels_innermost(value):
                return value
            if id(value) not in copies:
                with torch.inference_mode(False):  # So that torch counts writes to it.
                    copies[id(value)] = value, value.contiguous()
            return copies[id(value)][1]

        args, kwargs = contiguous(args), {name: contiguous(v) for name, v in kwargs.items()}
        thread = self.calls.thread
        before, thread.contiguous = thread.contiguous, True
        try:
            return run(*args, **kwargs)
        finally:
            thread.contiguous = before
            for original, copy in copies.values():
                if copy._version:
                    original.copy_(copy)

    def _call_in_contexts(self, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.cast(run, args, kwargs) if self.cast else run(*args, **kwargs)

    def _check_inputs(self, given: list[Tensor]) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
            raise RuntimeError(f"an input requires gradients, and {FOR_INFERENCE}; detach it")
        watching = self.verified.specs and not self.calls.warned_of_inputs
        if watching and (objection := self.verified.objection(given)):
            self.calls.warned_of_inputs = True
            warn(objection)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a tuned model has weights of its own.
        return vars(self) | {"original": Guards()}
