"""Reading the files that users write, and writing ours so that nothing is lost."""

import codecs
import math
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.shapes import plain
from torchmedic.core.units import MIB, format_size

MAX_TEXT_BYTES = 256 * MIB


def existing_file(path: Path, what: str, limit: float = math.inf) -> Path:
    """A regular file that can be read, of at most `limit` bytes."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise TorchmedicError(f"{what} '{path}' {problem}", f"paths are read from {Path.cwd()}")
        path.open("rb").close()
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    if (size := path.stat().st_size) > limit:
        raise TorchmedicError(
            f"{what} '{path}' holds {format_size(size)}; the limit is {format_size(limit)}",
            "give a smaller file",
        )
    return path


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if raw[:4].count(0) == 2:  # UTF-16 with no mark, which starts with two ASCII letters.
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeError:
        return raw.decode("cp1252")  # As Excel and older Notepads save it.


def read_text(path: Path, what: str) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252, with any line ends."""
    try:
        text = _decode(existing_file(path, what, MAX_TEXT_BYTES).read_bytes())
        if re.search(r"[\0-\x08]", text[:4096]):
            raise UnicodeError
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    except UnicodeError:
        raise TorchmedicError(f"{what} '{path}' is not text", "save it as UTF-8") from None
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
