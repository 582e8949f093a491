"""Flush subnormal numbers while the model runs."""

from torchmedic.core.records import Value
from torchmedic.rewrite.denormals import flush_denormals, require_flush
from torchmedic.rewrite.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    require_flush()
    plan.entry.contexts.append(flush_denormals)
