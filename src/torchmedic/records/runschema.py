"""Validates a run file against the records, and derives its JSON Schema from them.

Run as a module, it writes run.schema.json.
"""

import functools
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from torchmedic.records.run import Comparison, Finding, Knobs, Layers, Result, Run

SCHEMA_FILE = Path(__file__).parents[1] / "core" / "run.schema.json"
# A new result gets a default for these, but a saved one that lacks them is damaged.
_SAVED_IN_EVERY_RESULT = ("params", "knobs", "status", "metrics")


class Machine(TypedDict, total=False):
    """`memory` is in bytes, and `cpu_quota` in cores. `affinity` counts the usable cores."""

    __pydantic_config__ = {"extra": "allow"}  # type: ignore[misc]  # noqa: RUF012

    host: str
    cpu: str
    cores: int | None
    affinity: int
    cpu_quota: int | float | None
    memory: int
    hugepages: str | None
    system: str
    python: str
    torch: str | None
    torchmedic: str | None
    environment: dict[str, str]


class SavedRecipe(TypedDict):
    """With the ids of the two results that confirm it. They are one id where nothing won."""

    __pydantic_config__ = {"extra": "allow"}  # type: ignore[misc]  # noqa: RUF012

    knobs: Knobs
    layers: NotRequired[Layers]
    baseline: str
    candidate: str


def _require_saved_keys(result: Any) -> Any:
    for key in _SAVED_IN_EVERY_RESULT:
        if isinstance(result, dict) and key not in result:
            raise ValueError(f"{key!r} is missing")
    return result


@dataclass(kw_only=True)
class RunFile(Run):
    """Everything that one command measured. A reader ignores the keys that it does not know."""

    format: Literal[1]
    complete: bool = field()
    machine: Machine  # type: ignore[assignment]
    results: list[Annotated[Result, BeforeValidator(_require_saved_keys)]]
    comparisons: list[Comparison]
    findings: list[Finding]
    recipe: SavedRecipe | None = None  # type: ignore[assignment]
    # Not checked against `Summary`, whose keys and values differ from release to release.
    summary: dict[str, Any] = field(default_factory=dict)  # type: ignore[assignment]
    # JSON has no NaN or infinity. These are the paths to the strings that stand for them.
    non_finite: list[list[str | int]] = field(default_factory=list)


@functools.cache
def _adapter() -> TypeAdapter[RunFile]:
    return TypeAdapter(RunFile)


def schema() -> dict[str, Any]:
    found = _adapter().json_schema()
    found["$defs"]["Result"]["required"] += _SAVED_IN_EVERY_RESULT
    found["$defs"]["Metric"]["properties"]["value"]["anyOf"] += [{"enum": ["nan", "inf", "-inf"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | found


def _restore_non_finite(data: dict[str, Any]) -> None:
    for *path, last in data.get("non_finite", []):
        holder: Any = data
        for key in path:
            holder = holder[key]
        holder[last] = float(holder[last])


def parse_run(data: Any) -> Run:
    """From the JSON of a run file. A ValueError names the place that is damaged."""
    if isinstance(data, dict):
        _restore_non_finite(data)
    try:
        saved = _adapter().validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"at {place}, {first['msg']}" if place else "it is no object") from None
    run = Run(**{each.name: getattr(saved, each.name) for each in fields(Run)})
    ids = {result.id for result in run.results}
    for pair in filter(None, [*map(vars, run.comparisons), run.recipe]):
        for missing in {pair["baseline"], pair["candidate"]} - ids:
            raise ValueError(f"it refers to a result {missing!r} that it lacks")
    return run


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(schema(), indent=1) + "\n")
