"""Keep the fast path of torch.nn's transformer layers off while the model runs."""

from torchmedic.core.records import Value
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.switches import fastpath_off


def rewrite(plan: Plan, value: Value) -> None:
    plan.contexts.append(fastpath_off)
