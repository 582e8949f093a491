"""The run file: a `Run` as strict JSON, which run.schema.json describes."""

import json
import math
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text, write_text
from torchmedic.core.records import Comparison, Finding, Metric, Result, Run

FORMAT = 1

_Place = tuple[str | int, ...]


def schema() -> dict[str, Any]:
    return dict(json.loads(files(__package__).joinpath("run.schema.json").read_bytes()))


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


def _record(kind: Any, data: dict[str, Any]) -> Any:
    return kind(**{f.name: data[f.name] for f in fields(kind) if f.name in data})


def from_data(data: dict[str, Any]) -> Run:
    """The run takes over `data`."""
    for *path, last in data.get("non_finite", []):
        holder: Any = data
        for key in path:
            holder = holder[key]
        holder[last] = float(holder[last])
    run: Run = _record(Run, data)
    run.results = [_record(Result, item) for item in data["results"]]
    run.comparisons = [_record(Comparison, item) for item in data["comparisons"]]
    run.findings = [_record(Finding, item) for item in data["findings"]]
    for result, item in zip(run.results, data["results"], strict=True):
        result.metrics = {
            name: Metric(
                float(m["value"]) if isinstance(m["value"], str) else m["value"], m["unit"]
            )
            for name, m in item["metrics"].items()
        }
    return run


def save_run(run: Run, path: Path) -> None:
    write_text(path, json.dumps(to_data(run), allow_nan=False) + "\n")


def _validate(data: Any) -> None:
    import jsonschema  # slow to import

    for error in jsonschema.Draft202012Validator(schema()).iter_errors(data):
        where = f"at {error.json_path[2:]}, " if error.path else ""
        message = error.message
        short = message if len(message) < 200 else f"{message[:60]} ... {message[-60:]}"
        raise ValueError(where + short)
    ids = {result["id"] for result in data["results"]}
    for pair in filter(None, [*data["comparisons"], data.get("recipe")]):
        for missing in {pair["baseline"], pair["candidate"]} - ids:
            raise ValueError(f"it refers to a result {missing!r} that it lacks")


def load_run(path: Path) -> Run:
    try:
        data = json.loads(read_text(path, "run file"))
        if isinstance(data, dict) and type(data.get("format")) is int and data["format"] > FORMAT:
            raise TorchmedicError(
                f"run file '{path}' has format {data['format']}, and this version reads {FORMAT}",
                "upgrade torchmedic",
            )
        _validate(data)
        return from_data(data)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise TorchmedicError(
            f"'{path}' is not a torchmedic run file: {cause}", "save one with --json FILE"
        ) from None
