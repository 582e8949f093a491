"""One checkpoint file, known by its content and not by its name."""

import json
import math
import pickle
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors
from numpy.lib import format as npy

from torchmedic.checkpoints import archives, pickles
from torchmedic.checkpoints.stored import Stored
from torchmedic.core.errors import TorchmedicError

FORMATS = "safetensors, a state dict from torch.save, .npz or .npy"
_SAFETENSORS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, ArithmeticError)
_LIBRARY_ERRORS = (
    pickle.UnpicklingError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    RuntimeError,
    MemoryError,
)


@contextmanager
def _explained(path: Path, *also: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *_LIBRARY_ERRORS, *also)
    try:
        yield
    except TorchmedicError as error:
        raise TorchmedicError(f"cannot scan '{path}': {error.message}", error.hint) from None
    except damage as error:
        raise TorchmedicError(
            f"'{path}' is damaged or is not a checkpoint: {str(error) or type(error).__name__}",
            "download or save it again",
        ) from error


def list_tensors(path: Path) -> list[Stored]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise TorchmedicError(f"cannot read '{path}': {error.strerror}") from None
    with file, _explained(path, OSError):
        head = file.read(512)
        file.seek(0)
        if head.startswith(npy.MAGIC_PREFIX):
            return [_array(file, path.stem, None, path.stat().st_size)]
        # First, since the length that leads it can begin like a pickle.
        if head[4:9] == b"\0\0\0\0{":
            return _in_safetensors(path, file)
        if head.startswith(b"PK"):
            return _in_archive(path)
        if head.startswith(pickle.PROTO):
            return pickles.in_stream(file)
        if head.startswith(b"version https://git-lfs"):
            raise TorchmedicError("it is a Git LFS pointer, not the weights", "run git lfs pull")
        if head[257:262] == b"ustar":
            raise TorchmedicError(
                "it is a tar archive, as the first versions of torch wrote",
                "if you trust it, load it with torch and save it again",
            )
        raise TorchmedicError(
            "it is in no known format" if head else "it is empty", f"give {FORMATS}"
        )


def _in_safetensors(path: Path, file: IO[bytes]) -> list[Stored]:
    # The library checks the header against the file, but keeps the offsets to itself.
    with safetensors.safe_open(path, "numpy") as checked:
        names = checked.keys()
    length = int.from_bytes(file.read(8), "little")
    header, tensors = json.loads(file.read(length)), []
    for name in names:
        dtype, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype == "F4":
            shape = [math.prod(shape) // 2]
        tensors.append(Stored(name, _SAFETENSORS.get(dtype, dtype), (*shape,), 8 + length + start))
    return tensors


def _in_archive(path: Path) -> list[Stored]:
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if not info.is_dir()]
        for info in members:
            folder, _, rest = info.filename.partition("/")
            if rest == "data.pkl":
                return pickles.in_archive(archive, folder)
        tensors = []
        for info in members:
            if info.filename.endswith(".npy"):
                with archive.open(info) as file:
                    tensors.append(_array(file, info.filename[:-4], info.filename, info.file_size))
        if members and not tensors:
            raise TorchmedicError("it is a zip archive with no state dict", f"give {FORMATS}")
        return tensors


def _array(file: IO[bytes], name: str, member: str | None, length: int) -> Stored:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise pickles.needs_code(f"the object array {name!r}")
    if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize > length:
        raise EOFError(f"it ends within {name!r}")
    return Stored(name, dtype.name, shape, file.tell(), member, order=dtype.str[0])


def count(path: Path, tensors: Sequence[Stored]) -> Iterator[tuple[Stored, dict[str, int]]]:
    with _explained(path, OSError), path.open("rb") as file:
        if not any(tensor.member for tensor in tensors):
            yield from ((tensor, tensor.count(file)) for tensor in tensors)
            return
        with zipfile.ZipFile(path) as archive:
            for tensor in tensors:
                info = archive.getinfo(tensor.member or "")
                if info.compress_type == zipfile.ZIP_STORED:
                    yield tensor, tensor.count(file, archives.data_start(file, info))
                else:
                    with archive.open(info) as member:
                        yield tensor, tensor.count(member)


def write_flushed(source: Path, destination: Path, tensors: Sequence[Stored]) -> None:
    """Copy `source`, with the subnormal values of `tensors` zeroed."""
    changes: dict[str, list[Stored]] = {}
    for tensor in tensors:
        if tensor.member:
            changes.setdefault(tensor.member, []).append(tensor)
    with _explained(source):
        if changes:
            archives.flush(source, destination, changes)
            return
        shutil.copyfile(source, destination)
        with destination.open("r+b") as file:
            for tensor in tensors:
                tensor.flush(file)
