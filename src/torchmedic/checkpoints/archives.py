"""Zip archives, which .npz and .pt files are: reading a member, and changing one in a copy."""

import copy
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from torchmedic.checkpoints.stored import PIECE_BYTES, Stored

# Offsets in a member's local header and in its entry of the central directory.
_LOCAL_CRC, _LOCAL_LENGTHS, _LOCAL_END = 14, 26, 30
_ENTRY_CRC, _ENTRY_LENGTHS, _ENTRY_END = 16, 28, 46
_CRC_FOLLOWS_DATA, _DESCRIPTOR = 0x08, b"PK\x07\x08"

Changes = Mapping[str, Sequence[Stored]]


def data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset + _LOCAL_LENGTHS)
    return info.header_offset + _LOCAL_END + int(sum(struct.unpack("<2H", file.read(4))))


def flush(source: Path, destination: Path, changes: Changes) -> None:
    with zipfile.ZipFile(source) as archive:
        if any(archive.getinfo(name).compress_type != zipfile.ZIP_STORED for name in changes):
            _repack(archive, destination, changes)
            return
        # Patching keeps the alignment that torch.load(mmap=True) relies on.
        shutil.copyfile(source, destination)
        with destination.open("r+b") as file:
            entry = archive.start_dir
            for info in archive.infolist():
                if info.filename in changes:
                    _patch(file, info, entry, changes[info.filename])
                file.seek(entry + _ENTRY_LENGTHS)
                entry += _ENTRY_END + sum(struct.unpack("<3H", file.read(6)))


def _checksum(file: IO[bytes], start: int, length: int) -> int:
    file.seek(start)
    crc = 0
    for done in range(0, length, PIECE_BYTES):
        crc = zlib.crc32(file.read(min(PIECE_BYTES, length - done)), crc)
    return crc


def _patch(file: IO[bytes], info: zipfile.ZipInfo, entry: int, tensors: Sequence[Stored]) -> None:
    start = data_start(file, info)
    # A new checksum must not hide old damage. torch writes 0 when told to compute none.
    if info.CRC not in (0, _checksum(file, start, info.file_size)):
        raise ValueError(f"{tensors[0].name!r} fails its checksum")
    for tensor in tensors:
        tensor.flush(file, start)
    crc, local = _checksum(file, start, info.file_size), info.header_offset + _LOCAL_CRC
    if info.flag_bits & _CRC_FOLLOWS_DATA:
        local = start + info.file_size + 4 * (file.read(4) == _DESCRIPTOR)
    for position in (local, entry + _ENTRY_CRC):
        file.seek(position)
        file.write(struct.pack("<I", crc))


def _repack(archive: zipfile.ZipFile, destination: Path, changes: Changes) -> None:
    with zipfile.ZipFile(destination, "w") as packed:
        packed.comment = archive.comment
        for info in archive.infolist():
            with tempfile.TemporaryFile(dir=destination.parent) as plain:
                with archive.open(info) as member:
                    shutil.copyfileobj(member, plain)
                for tensor in changes.get(info.filename, ()):
                    tensor.flush(plain)
                plain.seek(0)
                with packed.open(copy.copy(info), "w") as member:
                    shutil.copyfileobj(plain, member)
