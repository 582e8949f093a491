"""Keeps a recorded program's data out of a worker's replies, which go into run files and reports.

It could get there through an exception's text, an output's key or an output's value.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from torchmedic.core.confinement import SCRATCH_VARIABLE

IS_PRIVATE = SCRATCH_VARIABLE in os.environ
# A message that quotes an exception may cut its text short, but not as short as this.
_QUOTED_CHARACTERS = 20
_QUOTED_VALUES = re.compile(r"(output\S*) is (?!off by ).{1,40}, not .*")

# For each path in an output that ends in a key made from data: the path by that key's place.
_public_paths: dict[str, str] = {}


def without_exception_text(message: str, error: BaseException) -> str:
    """`message` up to where it quotes `error`. What failed to import is no data."""
    quoted = str(error).strip().partition("\n")[0][:_QUOTED_CHARACTERS]
    if not quoted or isinstance(error, ImportError):
        return message
    return message.partition(f": {quoted}")[0].removesuffix(":")


def _is_written_in_code(key: object) -> bool:
    """Python interns a name that code spells out, such as "logits", and no text built later."""
    return type(key) is str and key.isidentifier() and sys.intern(f"{key} "[:-1]) is key


def note_keys(output: Any, path: str = "", public: str = "", above: tuple[int, ...] = ()) -> None:
    """Learn the paths, as `calls.trees.leaves` spells them, that `redact` has to hide."""
    if id(output) in above or callable(output):
        return
    is_mapping = isinstance(output, Mapping)
    if isinstance(output, tuple | list):
        children = dict(enumerate(output))
    else:
        children = output if is_mapping else getattr(output, "__dict__", {})
    for place, (key, child) in enumerate(children.items()):
        own, shown = f"{path}.{key}", f"{public}.{key}"
        if is_mapping and not _is_written_in_code(key):
            _public_paths[own] = shown = f"{public}.#{place}"
        note_keys(child, own, shown, (*above, id(output)))


def redact(reply: Any) -> Any:
    if isinstance(reply, str):
        return _redact_text(reply)
    if isinstance(reply, list | tuple):
        return [redact(item) for item in reply]
    if isinstance(reply, dict):
        return {redact(key): redact(value) for key, value in reply.items()}
    if is_dataclass(reply) and not isinstance(reply, type):
        return replace(reply, **redact(vars(reply)))
    return reply


def _redact_text(text: str) -> str:
    if text.startswith(".") or "output." in text:
        for path in sorted(_public_paths, key=len, reverse=True):
            if path in text:
                text = re.sub(rf"(^|(?<=output)){re.escape(path)}", _public_paths[path], text)
    return _QUOTED_VALUES.sub(r"\1 has another value", text)
