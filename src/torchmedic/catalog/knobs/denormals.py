"""Treat subnormal numbers as zero, on every thread, while the model runs.

Many CPUs compute with subnormal numbers tens of times more slowly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchmedic.catalog.knobs import Knob

if TYPE_CHECKING:
    from torchmedic.core.model_info import ModelInfo
    from torchmedic.core.records import Value
    from torchmedic.rewrite.plan import Plan


class Denormals(Knob):
    name = "denormals"
    default = "keep"
    choices = ("keep", "flush")
    order = 92

    def rewrite(self, plan: Plan, value: Value) -> None:
        from torchmedic.rewrite.denormals import flush_denormals, require_flush

        require_flush()
        plan.contexts.append(flush_denormals)

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["flush"]


KNOB = Denormals()
