"""Exporting to ONNX."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.runtime.runtimes.flat import varying_dims
from torchmedic.workloads.shapes import InputSpec


def export_onnx(model: nn.Module, specs: Sequence[InputSpec], example: tuple[Tensor, ...]) -> bytes:
    names = [f"input{index}" for index in range(len(specs))]
    # Each size has a name of its own, since a runtime takes sizes of one name to be equal.
    axes = {
        name: {dim: f"{name}_{dim}" for dim in varying_dims(spec)}
        for name, spec in zip(names, specs, strict=True)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # The older exporter takes a tenth of the time, which every launch has to pay.
            file: Any = io.BytesIO()
            torch.onnx.export(
                model, example, file, input_names=names, dynamic_axes=axes, dynamo=False
            )
            return bytes(file.getvalue())
        except Exception:
            # The newer one drops what it assumed about sizes, so it is right only if none varies.
            if any(axes.values()):
                raise
            program: Any = torch.onnx.export(
                model, example, input_names=names, dynamo=True, verbose=False
            )
            return bytes(program.model_proto.SerializeToString())
