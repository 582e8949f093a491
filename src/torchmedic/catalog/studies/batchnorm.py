"""BatchNorm2d in three layouts, on ResNet-50's sizes."""

from torchmedic.catalog.operators import get_operator
from torchmedic.catalog.studies import Option, Study, Values, size
from torchmedic.records.bench_case import BenchCase

# Channels and side.
_SIZES = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)]
_SIZES += [(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)]


def _cases(values: Values) -> list[BenchCase]:
    operator, train = get_operator("batch_norm"), values["train"]
    sizes = [(128, 28), (512, 7)] if values["quick"] else _SIZES
    return [
        BenchCase(
            "x".join(map(str, shape)),
            operator.workload({"input": shape}, values["seed"], train),
            [{"layout": layout} for layout in ("contiguous", "channels_last", "blocked")],
            # Sums in float32 cancel on nearly flat input, which this study does not time.
            strict=False,
        )
        for shape in ([values["batch_size"], channels, side, side] for channels, side in sizes)
    ]


STUDY = Study(
    "batchnorm",
    __doc__,
    _cases,
    [Option("batch_size", "The batch size.", "N", 1, size)],
    trains=True,
)
