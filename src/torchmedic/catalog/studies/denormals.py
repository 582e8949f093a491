"""The cost of subnormal weights in a conv, and what flushing them changes."""

from typing import Any

from torchmedic.catalog.studies import Study, Values
from torchmedic.records.bench_case import BenchCase
from torchmedic.workloads.workload import Workload

SUBNORMAL, NORMAL = 1e-42, 1e-2


def build(weight: float, side: int) -> tuple[Any, ...]:
    import torch

    conv = torch.nn.Conv2d(3, 1, 3, bias=False)
    torch.nn.init.constant_(conv.weight, weight)
    return conv, (torch.ones(1, 3, side, side),)


def _cases(values: Values) -> list[BenchCase]:
    # Much smaller, and torch would pass over oneDNN.
    side = 96 if values["quick"] else 224
    return [
        BenchCase(
            f"weights of {weight:g}, oneDNN {onednn}",
            Workload(f"{__name__}:build", params=params, label="denormal conv", raw=True),
            [{"onednn": onednn, "denormals": mode} for mode in ("keep", "flush")],
            profile=True,
        )
        for weight in (SUBNORMAL, NORMAL)
        for params in [{"weight": weight, "side": side}]
        for onednn in ("on", "off")
    ]


STUDY = Study("denormals", __doc__, _cases)
