"""The `forward` that each module of a tuned model gets, in front of its class's own."""

from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from torchmedic.runtime.entry import ModelEntry, Run


class Forward:
    """Calls `run`, which passes replace or wrap. `as_written` is always there to fall back on."""

    def __init__(self, module: nn.Module, entry: ModelEntry, is_root: bool) -> None:
        self.module, self.entry, self.is_root = module, entry, is_root
        # A forward that the user had set on the instance.
        self.own: Run | None = vars(module).get("forward")
        self.run: Run = self.as_written

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.own is not None:
            return self.own(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self.entry
        if is_dynamo_compiling() and not (self.is_root and entry.cast):
            return self.as_written(*args, **kwargs)
        if not entry.calls.thread.inside:
            if entry.supervisor:
                return entry.supervisor(self, "forward", args, kwargs)
            return self.enter(args, kwargs)
        if self.is_root:
            return entry.call_root(self.run, args, kwargs)
        if entry.layout and (entry.calls.thread.contiguous or self.module._forward_hooks):
            return entry.call_for_users_code(self.run, args, kwargs)
        return self.run(*args, **kwargs)

    def enter(self, args: Any, kwargs: Any) -> Any:
        if self.is_root:
            return self.entry.call_root(self.run, args, kwargs)
        return self.entry.call(self.run, args, kwargs)

    # Libraries read the signature, the name and the annotations of `model.forward`.

    @property
    def __wrapped__(self) -> Run:
        return self.own or MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name in (
            "__name__",
            "__qualname__",
            "__annotations__",
            "__code__",
            "__func__",
            "__self__",
        ):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class Method:
    """Another method of the root, such as `encode`, as a way into the model."""

    def __init__(self, module: nn.Module, name: str, entry: ModelEntry) -> None:
        self.module, self.__name__, self.entry = module, name, entry

    @property
    def __wrapped__(self) -> Run:
        return MethodType(getattr(type(self.module), self.__name__), self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.entry.calls.thread.inside:
            return self.__wrapped__(*args, **kwargs)
        if self.entry.supervisor:
            return self.entry.supervisor(self, self.__name__, args, kwargs)
        return self.enter(args, kwargs)

    def enter(self, args: Any, kwargs: Any) -> Any:
        return self.entry.call(self.__wrapped__, args, kwargs)
