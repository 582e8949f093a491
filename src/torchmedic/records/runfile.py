"""The run file: a `Run` as strict JSON, which runschema.py describes."""

import json
import math
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text, write_text
from torchmedic.records.run import Run

FORMAT = 1

_Place = tuple[str | int, ...]


def _strict(value: Any, place: _Place, spelled: list[_Place]) -> Any:
    """Plain data in which NaN and infinity, which JSON lacks, are strings, listed in `spelled`."""
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        spelled.append(place)
        return str(value)
    if isinstance(value, list | tuple):
        return [_strict(item, (*place, index), spelled) for index, item in enumerate(value)]
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value)}
    if isinstance(value, dict):
        return {str(k): _strict(item, (*place, str(k)), spelled) for k, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def to_data(run: Run) -> dict[str, Any]:
    spelled: list[_Place] = []
    data = {"format": FORMAT} | dict(_strict(run, (), spelled))
    # Without the list, a module named "inf" could not be told from the number.
    return data | ({"non_finite": [list(place) for place in spelled]} if spelled else {})


def save_run(run: Run, path: Path) -> None:
    write_text(path, json.dumps(to_data(run), allow_nan=False) + "\n")


def load_run(path: Path) -> Run:
    from torchmedic.records.runschema import parse_run  # pydantic is slow to import

    try:
        data = json.loads(read_text(path, "run file"))
        if isinstance(data, dict) and type(data.get("format")) is int and data["format"] > FORMAT:
            raise TorchmedicError(
                f"run file '{path}' has format {data['format']}, and this version reads {FORMAT}",
                "upgrade torchmedic",
            )
        return parse_run(data)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise TorchmedicError(
            f"'{path}' is not a torchmedic run file: {cause}", "save one with --json FILE"
        ) from None
