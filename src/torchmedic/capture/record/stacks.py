"""Gives each stack a name, and logs its frames once. Other events refer to it by that name."""

import functools
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

from torchmedic.capture.record.log import append
from torchmedic.capture.record.sources import IMPORT_SYSTEM, OURS, is_users
from torchmedic.records.recording import IMPORTS, LIBRARIES, TIMES_LOG, Frame, Stack

# A program that recurses has stacks without number.
_MOST_STACKS = 20_000

_Position = tuple[CodeType, int]


class Stacks:
    def __init__(self, folder: Path) -> None:
        self._log = folder / TIMES_LOG
        self._names: dict[tuple[tuple[int, int], ...], str] = {}
        # Keeps the ids in those keys from being used again. Hashing a code object is slow.
        self._codes: list[list[_Position]] = []

    def name(self, frame: FrameType | None) -> str:
        positions: list[_Position] = []
        while frame:
            if frame.f_code.co_filename.startswith(IMPORT_SYSTEM):
                # A module of the user's own may build a model as it is imported.
                if not any(is_users(code.co_filename) for code, _ in positions):
                    return IMPORTS
            else:
                positions.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        key = tuple((id(code), instruction) for code, instruction in positions)
        if key not in self._names and len(self._names) < _MOST_STACKS:
            frames = [_frame(*at) for at in positions if not at[0].co_filename.startswith(OURS)]
            self._codes.append(positions)
            self._names[key] = f"{hash(tuple(frames)):x}"
            append(self._log, Stack(self._names[key], frames))
        return self._names.get(key, LIBRARIES)


@functools.lru_cache(maxsize=8192)
def _frame(code: CodeType, instruction: int) -> Frame:
    # An instruction takes two bytes.
    line, end_line, _, end_column = next(
        islice(code.co_positions(), max(0, instruction) // 2, None)
    )
    file, line = code.co_filename, line or code.co_firstlineno
    return Frame(file, line, code.co_qualname, is_users(file), end_line or line, end_column or 0)
