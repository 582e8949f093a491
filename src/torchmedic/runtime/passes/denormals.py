"""Flush subnormal numbers while the model runs."""

from torchmedic.records.run import Value
from torchmedic.runtime.denormals import flush_denormals, require_flush
from torchmedic.runtime.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    require_flush()
    plan.entry.contexts.append(flush_denormals)
