"""Targets that are files of a whole model: exported programs and TorchScript."""

import warnings
from pathlib import Path

import torch

from torchmedic.checkpoints.reading import format_of, read_contents
from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.call import Call
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.hubs import Target

_LIMIT = "shows no layers to profile or to check; the model's Python source may gain more."


def load_saved(path: Path) -> Target:
    try:
        kind = format_of(path)
        # Given a name, torch.export.load would insist on the suffix .pt2.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if kind == "TorchScript":
                model = torch.jit.load(file, map_location="cpu")
                return Target(model, remark=f"TorchScript {_LIMIT}")
            if kind == "exported":
                program = torch.export.load(file)
                example = program.example_inputs and Call(*program.example_inputs)
                return Target(program.module(), example, remark=f"An exported program {_LIMIT}")
    except Exception as error:
        cause = error.message if isinstance(error, TorchmedicError) else summarise(error)
        raise TorchmedicError(
            f"cannot load the target '{path}': {cause}",
            "give a file from torch.export.save or torch.jit.save, or the source as net.py:build",
        ) from None
    try:
        read_contents(path)
    except TorchmedicError as error:
        raise TorchmedicError(
            error.message,
            "name a function that builds or loads the model, as net.py:build",
        ) from None
    raise TorchmedicError(
        f"the target '{path}' holds tensors, such as a state dict, but no code to run them",
        f"name what builds the model, and add the file: net.py:build --weights {path}, "
        f"or torchvision:resnet50 --weights {path}",
    )
