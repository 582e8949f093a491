"""Conv2d's outputs, gradients, strides and times in each layout, with and without prepacking."""

from torchmedic.catalog.operators import get_operator
from torchmedic.catalog.studies import Study, Values
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.run import Knobs

# Batch, channels in, channels out and groups.
_SIZES = [(128, 3, 10, 1), (1, 10, 20, 2), (128, 16, 64, 1), (128, 16, 64, 2)]
_VARIANTS: list[Knobs] = [
    {"layout": "contiguous"},
    {"layout": "blocked"},
    {"layout": "channels_last"},
    {"layout": "contiguous", "prepack": "on"},
    {"layout": "channels_last", "prepack": "on"},
    {"layout": "channels_last", "kernels": "native"},
]


def _case(values: Values, batch: int, before: int, after: int, groups: int) -> BenchCase:
    params = {"input": [batch, before, 32, 32], "out_channels": after, "groups": groups}
    params |= {"kernel_size": 3, "padding": 0}
    workload = get_operator("conv2d").workload(params, values["seed"], values["train"])
    label = f"{batch}x{before}x32x32 to {after}, groups={groups}"
    return BenchCase(label, workload, _VARIANTS, grad=True)


def _cases(values: Values) -> list[BenchCase]:
    sizes = [(2, 3, 10, 1), (1, 10, 20, 2)] if values["quick"] else _SIZES
    return [_case(values, *size) for size in sizes]


STUDY = Study("conv-layouts", __doc__, _cases, trains=True)
