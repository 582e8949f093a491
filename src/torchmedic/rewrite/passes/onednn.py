"""Keep oneDNN off while the model runs."""

from torchmedic.core.records import Value
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.switches import onednn_off


def rewrite(plan: Plan, value: Value) -> None:
    plan.entry.contexts.append(onednn_off)
