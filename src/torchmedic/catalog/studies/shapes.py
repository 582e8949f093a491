"""Memory growth and latency under varying input sizes."""

from torchmedic.catalog.studies import Option, Study, Values, size
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.run import Knobs
from torchmedic.workloads.heights import long_tailed_heights
from torchmedic.workloads.shapes import parse_input
from torchmedic.workloads.workload import Workload

_MOST_REQUESTS = 1_000_000
# Room for the kernels of a few shapes of a ResNet, where the default keeps those of dozens.
_CAPPED: Knobs = {"cache": 128}
_NATIVE: Knobs = {"layout": "channels_last", "fuse": "on", "kernels": "native"}


def _cases(values: Values) -> list[BenchCase]:
    low, high, width = values["min_height"], values["max_height"], values["width"]
    if low > high:
        raise TorchmedicError(
            f"--min-height {low} is above --max-height {high}", "lower the one or raise the other"
        )
    if values["n"] > _MOST_REQUESTS:
        raise TorchmedicError(f"--n {values['n']} is too large", f"give 1 to {_MOST_REQUESTS}")
    spec = parse_input(f"1x3x{low}..{high}x{width}", "the input")
    heights = long_tailed_heights(values["n"], values["seed"], low, high)
    log = [[(1, 3, height, width)] for height in heights]
    workload = Workload(values["model"], [str(spec)], log, seed=values["seed"])
    blocked: Knobs = {"layout": "blocked"}
    binned: Knobs = {"bucket": f"tiered:{low}"}
    asked = [knobs for name, knobs in [("mkldnn", blocked), ("bin", binned)] if values[name]]
    if asked[1:]:
        asked.append(blocked | binned)
    variants = asked or [blocked, binned, _CAPPED, _NATIVE]
    return [BenchCase(str(spec), workload, [{}, *variants], "replay")]


STUDY = Study(
    "shapes",
    __doc__,
    _cases,
    [
        Option(
            "model", "The model to run.", "TARGET", "resnet34-trunk", lambda value, _: str(value)
        ),
        Option("width", "The input's width.", "N", 320, size),
        Option("min_height", "The least height.", "N", 200, size),
        Option("max_height", "The greatest height.", "N", 7680, size),
        Option("n", "The number of requests.", "N", 1000, size),
        Option("mkldnn", "Run on blocked oneDNN tensors, beside the baseline."),
        Option("bin", "Pad heights to a few sizes, beside the baseline."),
    ],
    quick={"width": 32, "max_height": 800, "n": 30},
    shared={"threads": 1, "seed": 42},
)
