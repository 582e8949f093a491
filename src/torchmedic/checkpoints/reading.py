"""One checkpoint file, known by its content and not by its name."""

import functools
import io
import json
import math
import pickle
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from torchmedic.checkpoints import archives, torchsave
from torchmedic.checkpoints.floats import Array
from torchmedic.checkpoints.pickles import needs_code
from torchmedic.checkpoints.stored import PIECE_BYTES, Storage, Stored
from torchmedic.core.errors import TorchmedicError

Format = Literal["npy", "npz", "safetensors", "torch", "legacy torch", "TorchScript", "exported"]
_FORMATS_HINT = "give a file from torch.save, numpy.save, numpy.savez or safetensors"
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
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@contextmanager
def explained(path: Path, passing: type[Exception] = ImportError) -> Iterator[None]:
    """Turn whatever reading `path` raises, other than `passing`, into an error that names it."""
    try:
        yield
    except TorchmedicError as error:
        raise TorchmedicError(f"cannot read '{path}': {error.message}", error.hint) from None
    except passing:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise TorchmedicError(
            f"'{path}' is damaged, cut short or not a file of tensors: {cause:.200}",
            "download or save it again",
        ) from error


def format_of(path: Path) -> Format:
    with explained(path):
        with path.open("rb") as file:
            head = file.read(512)
        if head.startswith(npy.MAGIC_PREFIX):
            return "npy"
        # Before the others, since the length that leads it can begin like any of them.
        if head[4:9] == b"\0\0\0\0{":
            return "safetensors"
        if head.startswith(b"PK"):
            return _archive_format(path)
        if head.startswith(pickle.PROTO):
            return "legacy torch"
        if head.startswith(b"version https://git-lfs"):
            raise TorchmedicError("it is a Git LFS pointer, not the weights", "run git lfs pull")
        if head[257:262] == b"ustar":
            raise TorchmedicError(
                "it is a tar archive, as the first versions of torch wrote",
                "if you trust it, load it with torch and save it again",
            )
        problem = "it holds no tensors in a known format" if head else "it is empty"
        raise TorchmedicError(problem, _FORMATS_HINT)


def _archive_format(path: Path) -> Format:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    # torch puts all of its members in one folder, of any name.
    in_folder = {member.partition("/")[2] for member in members}
    if "archive_format" in in_folder or "serialized_exported_program.json" in members:
        return "exported"
    if "constants.pkl" in in_folder:
        return "TorchScript"
    if "data.pkl" in in_folder:
        return "torch"
    if members and not any(member.endswith(".npy") for member in members):
        raise TorchmedicError("it is a zip archive with no state dict", _FORMATS_HINT)
    return "npz"


def read_contents(path: Path) -> Any:
    """What the file holds, as `contents.py` describes it. No tensor's values are read."""
    kind = format_of(path)
    with explained(path), path.open("rb") as file:
        if kind == "npy":
            return _array(file, path.stem, None, path.stat().st_size)
        if kind == "safetensors":
            return _safetensors(path, file)
        if kind == "legacy torch":
            return torchsave.read_legacy(file)
        if kind in ("TorchScript", "exported"):
            raise TorchmedicError(
                f"it is a whole model ({kind}), which is a program",
                "it can be the target of doctor, check or bench; for its tensors alone, "
                "load it and save its state_dict()",
            )
        with zipfile.ZipFile(file) as archive:
            if kind == "npz":
                return _arrays(archive)
            pickled = next(n for n in archive.namelist() if n.partition("/")[2] == "data.pkl")
            return torchsave.read_zip(archive, pickled.partition("/")[0])


def _safetensors(path: Path, file: IO[bytes]) -> dict[str, Stored]:
    import safetensors  # A worker under another Python needs it only for such a file.

    # The library checks the header against the file, but keeps the offsets to itself.
    with safetensors.safe_open(path, "numpy") as checked:
        names = checked.keys()
    length = int.from_bytes(file.read(8), "little")
    header, tensors = json.loads(file.read(length)), {}
    for name in names:
        dtype, shape = header[name]["dtype"], header[name]["shape"]
        start, end = header[name]["data_offsets"]
        if dtype == "F4":  # torch counts pairs of values, along the last dimension if it can.
            shape = [math.prod(shape) // 2] if shape[-1] % 2 else [*shape[:-1], shape[-1] // 2]
        storage = Storage(8 + length + start, end - start)
        tensors[name] = Stored(_SAFETENSORS.get(dtype, dtype), tuple(shape), storage)
    return tensors


def _arrays(archive: zipfile.ZipFile) -> dict[str, Stored]:
    arrays = {}
    for info in archive.infolist():
        if info.filename.endswith(".npy"):
            name = info.filename.removesuffix(".npy")
            with archive.open(info) as file:
                arrays[name] = _array(file, name, info.filename, info.file_size)
    return arrays


def _array(file: IO[bytes], name: str, member: str | None, length: int) -> Stored:
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise needs_code(f"the object array {name!r}")
    storage = Storage(file.tell(), math.prod(shape) * dtype.itemsize, member, dtype.str[0])
    if min(shape, default=0) < 0 or storage.start + storage.length > length:
        raise EOFError(f"it ends within {name!r}")
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else None
    return Stored(dtype.name, shape, storage, strides=strides, name=name)


class Reader:
    """An open file, for the values of the tensors that `read_contents` found in it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @functools.cached_property
    def _archive(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self._file)

    @contextmanager
    def _open(self, storage: Storage, verify: bool) -> Iterator[tuple[IO[bytes], int]]:
        """A stream, and the position in it from which `storage.start` counts."""
        if storage.inline is not None:
            yield io.BytesIO(storage.inline), 0
        elif storage.member is None:
            yield self._file, 0
        else:
            info = self._archive.getinfo(storage.member)
            # torch writes a checksum of 0 when it is told to compute none.
            if info.compress_type == zipfile.ZIP_STORED and not (verify and info.CRC):
                yield self._file, archives.data_start(self._file, info)
            else:
                with self._archive.open(info) as member:
                    yield member, 0

    def count(self, tensor: Stored) -> dict[str, int]:
        with self._open(tensor.storage, verify=False) as (stream, start):
            return tensor.count(stream, start)

    def read_into(self, storage: Storage, buffer: Array) -> None:
        """Fill `buffer`, which has the storage's length in bytes."""
        with self._open(storage, verify=True) as (stream, start):
            stream.seek(start + storage.start)
            for done in range(0, storage.length, PIECE_BYTES):
                piece = buffer[done : done + PIECE_BYTES]
                data = stream.read(len(piece))
                if len(data) < len(piece):
                    raise EOFError("it ends early")
                piece[:] = np.frombuffer(data, np.uint8)


def count(path: Path, tensors: Sequence[Stored]) -> Iterator[tuple[Stored, dict[str, int]]]:
    with explained(path), path.open("rb") as file:
        reader = Reader(file)
        for tensor in tensors:
            yield tensor, reader.count(tensor)


def write_flushed(source: Path, destination: Path, tensors: Sequence[Stored]) -> None:
    """Copy `source`, with the subnormal values of `tensors` zeroed. None of them is inline."""
    changes: dict[str, list[Stored]] = {}
    for tensor in tensors:
        if tensor.storage.member:
            changes.setdefault(tensor.storage.member, []).append(tensor)
    with explained(source, passing=OSError):
        if changes:
            archives.flush(source, destination, changes)
            return
        shutil.copyfile(source, destination)
        with destination.open("r+b") as file:
            for tensor in tensors:
                tensor.flush(file)
