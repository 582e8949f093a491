"""The run file: a `Run` as strict JSON."""

import json
import math
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text, write_text
from torchmedic.core.records import Comparison, Finding, Metric, Result, Run

FORMAT = 1


def _strict(value: Any) -> Any:
    """Plain data in which NaN and infinity, which JSON lacks, are spelled as strings."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: _strict(getattr(value, f.name)) for f in fields(value)}
    return str(value) if isinstance(value, Path) else value


def to_data(run: Run) -> dict[str, Any]:
    return {"format": FORMAT} | dict(_strict(run))


def _record(kind: Any, data: dict[str, Any]) -> Any:
    return kind(**{f.name: data[f.name] for f in fields(kind) if f.name in data})


def from_data(data: dict[str, Any]) -> Run:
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


def load_run(path: Path) -> Run:
    try:
        data = json.loads(read_text(path, "run file"))
        if data["format"] > FORMAT:
            raise TorchmedicError(
                f"run file '{path}' has format {data['format']}, and this version reads {FORMAT}",
                "upgrade torchmedic",
            )
        return from_data(data)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TorchmedicError(
            f"'{path}' is not a torchmedic run file: {cause}", "save one with --json FILE"
        ) from None
