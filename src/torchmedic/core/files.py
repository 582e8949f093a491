"""Reading the files that users write, and writing ours so that nothing is lost."""

import codecs
import os
import tomllib
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB, format_size

MAX_TEXT_BYTES = 256 * MIB


def existing_file(path: Path, what: str) -> Path:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise TorchmedicError(f"{what} '{path}' {problem}", f"paths are read from {Path.cwd()}")
    return path


def read_text(path: Path, what: str) -> str:
    """A text file in UTF-8, or in UTF-16 with a byte-order mark."""
    size = existing_file(path, what).stat().st_size
    if size > MAX_TEXT_BYTES:
        raise TorchmedicError(
            f"{what} '{path}' holds {format_size(size)}; the limit is {format_size(MAX_TEXT_BYTES)}"
        )
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    except UnicodeError:
        raise TorchmedicError(f"{what} '{path}' is not text", "save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what))
    except tomllib.TOMLDecodeError as error:
        raise TorchmedicError(
            f"{what} '{path}' is not valid TOML: {error}", 'text needs straight quotes: key = "on"'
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


def _scratch(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")
