"""Run the layers on prepacked kernels."""

from torchmedic.core.records import Value
from torchmedic.rewrite.passes import prepack
from torchmedic.rewrite.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    prepack.rewrite(plan, value)
