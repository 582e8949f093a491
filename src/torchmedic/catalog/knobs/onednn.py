"""Whether torch may use oneDNN. Off, convs take torch's own kernels, which keep no shape cache.

The switch is global in torch, so it is off for every thread while a tuned model's call runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchmedic.catalog.knobs import Knob

if TYPE_CHECKING:
    from torchmedic.core.model_info import ModelInfo
    from torchmedic.core.records import Value
    from torchmedic.rewrite.plan import Plan


class OneDNN(Knob):
    name = "onednn"
    default = "on"
    choices = ("on", "off")
    order = 90

    def rewrite(self, plan: Plan, value: Value) -> None:
        from torchmedic.rewrite.switches import onednn_off

        plan.contexts.append(onednn_off)

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("Conv1d", "Conv2d", "Conv3d", "LSTM") else []


KNOB = OneDNN()
