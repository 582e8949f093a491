"""What a worker holds between requests."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from torchmedic.records.channel import Channel
    from torchmedic.worker.call import Call, Requests
    from torchmedic.workloads.workload import Workload


class State:
    workload: Workload
    requests: Requests
    # The variant under test, and what is done to a request, untimed, before it gets it.
    model: nn.Module
    prepare: Callable[[Call], Call]
    # The user's own model. A worker that measures lets go of it.
    original: nn.Module
    # What is timed where there is no model.
    step: Callable[[], object]

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.origins: dict[nn.Module, str] = {}
        # Facts about the target that the report should pass on.
        self.remarks: list[str] = []
        # The modules that the target handed over in training mode.
        self.in_training: list[str] = []
        self.memory: dict[str, int] = {}

    def hold(self, model: nn.Module) -> None:
        self.model = model
        self.origins = {module: name for name, module in model.named_modules()}

    def note(self, **info: Any) -> None:
        """Tell the parent now, since a crash leaves no later chance."""
        self.channel.send({"note": info})
