"""Files of tensors, read without running pickled code."""

import argparse
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.failures import summarise

_FORMATS = "give a file from torch.save, numpy.save, numpy.savez or safetensors"


def kind_of(path: Path) -> str:
    """npy, npz, safetensors, pt2, script or torch: by content, since .pt names many things."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head[8:9] == b"{" and not any(head[5:8]):
        return "safetensors"
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, and git lfs pull fetches the real file")
    if not head.startswith((b"PK", b"\x80")):
        raise ValueError("it holds no tensors in a known format" if head else "it is empty")
    if head.startswith(b"\x80"):
        return "torch"
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in names:
        return "script"
    return "torch" if "data.pkl" in names else "npz"


def _from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _harmless() -> list[Any]:
    """Plain data that training scripts save beside the weights, such as arguments and a score."""
    rebuilders = [np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]]
    dtypes = {type(np.dtype(code)) for code in "?bBhilefd"}
    older = [(f, f"numpy.core.multiarray.{f.__name__}") for f in rebuilders]  # type: ignore[union-attr]
    return [argparse.Namespace, np.dtype, np.ndarray, *rebuilders, *older, *dtypes]


def _read(path: Path) -> Any:
    kind = kind_of(path)
    if kind == "npy":
        return _from_numpy(np.load(path, allow_pickle=False))
    if kind == "npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: _from_numpy(arrays[name]) for name in arrays.files}
    if kind == "safetensors":
        from safetensors.torch import load_file

        # Copied, since the pages of a mapped file would count as growth when first read.
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    if kind != "torch":
        raise ValueError("it is a whole model, which can be the target itself")
    with torch.serialization.safe_globals(_harmless()), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def load_tensors(path: Path, what: str) -> Any:
    """A tensor, or the containers of tensors that the file holds."""
    try:
        return _read(path)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise TorchmedicError(
            f"{what} '{path}' holds a pickled {found[1] if found else 'object'}, "
            "and loading that could run code",
            "save tensors alone, such as with torch.save(model.state_dict(), FILE)",
        ) from None
    except Exception as error:
        cause = str(error) if type(error) is ValueError else summarise(error)
        if isinstance(error, zipfile.BadZipFile | EOFError):
            cause = "it is damaged or was cut short"
        raise TorchmedicError(f"cannot read {what} '{path}': {cause}", _FORMATS) from None
