"""What a rewritten model does when the program converts, loads, saves or copies it."""

import functools
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchmedic.runtime.copying import trial_copy

if TYPE_CHECKING:
    from torchmedic.capture.inject.delivery import Delivery
    from torchmedic.capture.inject.supervisor import Supervisor


class StandIns:
    """Methods that stand in front of those of nn.Module, on one module."""

    def __init__(self, supervisor: "Supervisor", module: nn.Module) -> None:
        self.supervisor, self.module = supervisor, module

    @property
    def delivery(self) -> "Delivery":
        return self.supervisor.delivery

    def methods(self) -> dict[str, Any]:
        return {
            "_apply": self.convert,
            "_load_from_state_dict": self.load,
            "_save_to_state_dict": self.save,
            "__reduce_ex__": self.reduce,
            "__prepare_scriptable__": self.script,
        }

    def convert(self, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # `to("cpu")` and `float()` before each call are common, and change nothing.
        probes = [torch.zeros(2, 2, 2, 2, dtype=dtype) for dtype in self._dtypes]
        if any(function(probe) is not probe for probe in probes):
            self.delivery.end("the program has converted it")
        elif any(probe.is_shared() for probe in probes):
            self.delivery.pause()
        else:
            return self.module
        return self.module._apply(function, *args, **kwargs)

    @functools.cached_property
    def _dtypes(self) -> set[torch.dtype]:
        """The types of the module's tensors, as the program knows them."""
        cast = self.supervisor.plan.entry.cast
        held = {tensor.dtype for tensor in (*self.module.parameters(), *self.module.buffers())}
        if cast and cast.outer:
            return {cast.outer if dtype == cast.inner else dtype for dtype in held}
        return held

    def load(self, *args: Any, **kwargs: Any) -> None:
        self.delivery.end("the program has loaded weights into it")
        self.module._load_from_state_dict(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        if self.supervisor.has_rewritten_weights:
            self.delivery.pause_for_saving()
        type(self.module)._save_to_state_dict(self.module, *args, **kwargs)

    def reduce(self, protocol: int) -> Any:
        """A pickle or a copy holds the original, which is rewritten where it is next called."""
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        if trial_copy.__code__ not in callers:
            self.delivery.pause_for_saving()
        return type(self.module).__reduce_ex__(self.module, protocol)

    def script(self) -> nn.Module:
        self.delivery.pause_for_saving()
        prepare = getattr(self.module, "__prepare_scriptable__", None)
        return prepare() if prepare else self.module
