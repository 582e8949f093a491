"""Keep oneDNN off while the model runs."""

from torchmedic.records.run import Value
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.switches import onednn_off


def rewrite(plan: Plan, value: Value) -> None:
    plan.entry.contexts.append(onednn_off)
