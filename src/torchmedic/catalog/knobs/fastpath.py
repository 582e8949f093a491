"""Whether torch.nn's transformer layers may take their fused inference path.

That path has misread additive float masks, so the doctor turns it off where it is wrong. The
switch is global in torch, so it is off for every thread while a tuned model's call runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchmedic.catalog.knobs import Knob

if TYPE_CHECKING:
    from torchmedic.core.model_info import ModelInfo
    from torchmedic.core.records import Value
    from torchmedic.rewrite.plan import Plan


class FastPath(Knob):
    name = "fastpath"
    default = "on"
    choices = ("on", "off")
    order = 91

    def rewrite(self, plan: Plan, value: Value) -> None:
        from torchmedic.rewrite.switches import fastpath_off

        plan.contexts.append(fastpath_off)

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("TransformerEncoderLayer", "MultiheadAttention") else []


KNOB = FastPath()
