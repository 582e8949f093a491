"""Requests that give a worker its model."""

from typing import TypedDict

from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol import Request
from torchmedic.records.run import Knobs, Variant
from torchmedic.workloads.workload import Workload


class TorchBuild(TypedDict):
    version: str
    threads: int
    isa: str
    onednn: str | None
    onednn_dtypes: list[str]
    # The instruction set that they use, or why there are none.
    native_kernels: str


class Build(Request[None]):
    """Hold the user's own model, as it is."""

    workload: Workload


class Rewrite(Request[None]):
    """After `Build`, hold a variant beside the original."""

    variant: Variant


class Load(Request[float]):
    """Hold nothing but the variant, ready to be measured. Gives the seconds of its set-up."""

    workload: Workload
    variant: Variant


class InspectModel(Request[ModelInfo]):
    """Build the model, and take a first look at it."""

    workload: Workload
    knobs: Knobs


class InspectTorch(Request[TorchBuild]):
    """What this worker's torch offers."""
