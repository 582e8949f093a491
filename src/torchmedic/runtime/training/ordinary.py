"""Keeps a model that is tuned for training ordinary, for whatever saves, copies or exports it."""

import operator
from typing import Any

import torch
from torch import nn

from torchmedic.runtime.copying import faithful_copy
from torchmedic.runtime.forward import Forward


class TrainingForward(Forward):
    """No checkpoint, copy or export of the model keeps anything of it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # What a program exports after training must hold none of our conversions.
        if torch._C._is_tracing() or torch.compiler.is_compiling():
            return self.as_written(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def install(self) -> None:
        vars(self.module)["forward"] = self
        # A class that copies itself, as a parametrized one does, relies on `__reduce__` alone.
        if hasattr(self.module, "__deepcopy__"):
            return
        vars(self.module)["__getstate__"] = self.state_as_written
        if not hasattr(self.module, "__prepare_scriptable__"):
            vars(self.module)["__prepare_scriptable__"] = self.copy_as_written

    def copy_as_written(self) -> nn.Module:
        return with_same_tensors(self.module)

    def state_as_written(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        ours = ("__getstate__", "__prepare_scriptable__")
        state = {name: value for name, value in state.items() if name not in ours}
        if state.get("forward") is self and self.own is None:
            del state["forward"]
        return state

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.__wrapped__,), 0)


def with_same_tensors(model: nn.Module) -> nn.Module:
    """A copy that has the very parameters and buffers of `model`, so one optimizer trains both."""
    twin = faithful_copy(model)
    for own, original in zip(twin.modules(), model.modules(), strict=True):
        for table in ("_parameters", "_buffers"):
            for name, tensor in getattr(original, table).items():
                getattr(own, table)[name] = tensor
    return twin
