"""Reading the files that users write, and writing ours so that nothing is lost."""

import errno
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB, format_size, plain

MAX_TEXT_BYTES = 256 * MIB
# Control characters that no editor writes.
_BINARY = re.compile(r"[\0-\x08]")
_SNIFFED_CHARACTERS = 4096
# With less room than this, a worker could not have saved an output or a log.
_MIN_TEMPORARY_BYTES = MIB
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def existing_file(path: Path, what: str, limit: float = math.inf) -> Path:
    """A regular file that can be read, of at most `limit` bytes."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise TorchmedicError(f"{what} '{path}' {problem}", f"paths are read from {Path.cwd()}")
        path.open("rb").close()
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    check_size(path, what, path.stat().st_size, limit)
    return path


def check_size(path: Path, what: str, size: int, limit: float) -> None:
    if size > limit:
        raise TorchmedicError(
            f"{what} '{path}' holds {format_size(size)}; the limit is {format_size(limit)}",
            "give a smaller file",
        )


def read_text(path: Path, what: str) -> str:
    """A text file in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""
    from bs4 import UnicodeDammit

    try:
        raw = existing_file(path, what, MAX_TEXT_BYTES).read_bytes()
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    if not raw:
        return ""
    # Libraries that guess by statistics misread short files of numbers, such as "1×37" in UTF-8.
    encodings = [json.detect_encoding(raw), "windows-1252", "latin-1"]
    text = UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""
    if _BINARY.search(text, 0, _SNIFFED_CHARACTERS):
        raise TorchmedicError(f"{what} '{path}' is not text", "save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, what: str) -> dict[str, Any]:
    text = read_text(path, what)
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        return tomllib.loads(text)
    try:
        # Text that was pasted from a page or a chat: its typography and its fence are not meant.
        return tomllib.loads(re.sub(r"(?m)^```\w*$", "", plain(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TorchmedicError(
            f"{what} '{path}' is not valid TOML: {error}", 'text needs quotes: key = "on"'
        ) from None


def check_writable(path: Path, flag: str) -> None:
    """Fail now, not after a long run, if `write_text` could not write to `path`."""
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise TorchmedicError(f"{flag} '{path}' is not a regular file", "name a file to write")
    if not real.parent.is_dir():
        raise TorchmedicError(
            f"{flag} '{path}': the folder '{path.parent}' does not exist", "create it first"
        )
    try:
        _scratch(real).touch()
        _scratch(real).unlink()
    except OSError as error:
        raise TorchmedicError(
            f"{flag} '{path}' cannot be written: {error.strerror}", "choose another place"
        ) from None


def check_temporary_space() -> None:
    """For when something has failed: torch reports a full disk in words that do not say so."""
    try:
        with tempfile.TemporaryFile() as probe:
            probe.write(bytes(_MIN_TEMPORARY_BYTES))
    except OSError as error:
        if error.errno in NO_ROOM:
            raise TorchmedicError(
                f"the temporary folder '{tempfile.gettempdir()}' is full: {error.strerror}",
                "free some space there, or set TMPDIR to a folder on a larger disk",
            ) from None


def file_sizes(folder: Path) -> dict[str, int]:
    """By path, at any depth. Other processes may be removing files meanwhile."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(OSError):
            sizes[str(path)] = path.lstat().st_size
    return sizes


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader or a crash never meets half a file."""
    real = path.resolve()
    scratch = _scratch(real)
    try:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
        scratch.replace(real)
    except OSError as error:
        raise TorchmedicError(f"cannot write '{path}': {error.strerror}") from None
    finally:
        scratch.unlink(missing_ok=True)


def keep_copy(path: Path) -> Path:
    """Copy `name.toml` to the first of `name.backup-1.toml`, `name.backup-2.toml`… that is free."""
    names = (path.with_stem(f"{path.stem}.backup-{number}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    try:
        shutil.copy(path, copy)
    except OSError as error:
        raise TorchmedicError(f"cannot keep a copy of '{path}': {error.strerror}") from None
    return copy


def _scratch(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")
