"""What a command concluded. docs/formats.md explains the keys that scripts may rely on.

These are plain dictionaries at run time, so a saved run keeps the keys that this release lacks.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

Value = str | int
Knobs = dict[str, Value]
# `asdict` of the record that a comment names.
Fields = dict[str, Any]

RejectionCode = Literal[
    "slower",
    "no-gain",
    "inconclusive",
    "outdone",
    "redundant",  # Only in runs of earlier releases.
    "more-memory",
    "over-limit",
    "no-effect",
    "inaccurate",
    "low-score",
    "failed",
    "not-confirmed",
]


class Rejection(TypedDict):
    """Why the doctor left a change out of the recipe."""

    knobs: Knobs
    reason_code: RejectionCode
    reason: str
    speedup: NotRequired[float]
    low: NotRequired[float | None]
    high: NotRequired[float | None]


class Program(TypedDict, total=False):
    """A command that was the target."""

    name: str
    has_arguments: bool
    stopped: bool
    time: dict[str, Any]
    step: dict[str, Any] | None
    memory: dict[str, Any] | None
    models: dict[str, dict[str, Any]]
    estimate: dict[str, float] | None
    rerun: dict[str, Any] | None


class Summary(TypedDict, total=False):
    """Each command fills in its own keys. In a run that was cut short, any may be missing."""

    # What ran, and where.
    target: str
    inputs: list[str]
    threads: int
    train: bool
    callers: int
    at_once: int
    program: Program
    hosts: dict[str, dict[str, Any]]
    elapsed: float

    # The accuracy check, of `doctor` and `check`. A gate is the id of the result that passed it.
    recipe: str | None
    coverage: Fields  # Coverage
    baseline_gate: str
    gate: str
    scoring: dict[str, Any]
    grad: bool
    sweep: int | None

    # The search of `doctor`.
    goal: str
    allow: list[str]
    max_memory: int | None
    max_latency: float | None
    outcome: Literal["improved", "cured", "inconclusive", "nothing", "unverifiable"]
    inconclusive: dict[str, Any]
    rejected: list[Rejection]
    untried: list[Knobs]
    contributions: list[dict[str, Any]]
    also: list[dict[str, Any]]
    needs_permission: list[dict[str, Any]]
    environment: dict[str, str]
    workers: int
    splits: list[str]
    kinds: list[dict[str, Any]]

    # The diagnosis of `doctor`. The first three are by side, "before" or "after" the recipe.
    observed: dict[str, Fields]  # Observation, without its layers
    layers: dict[str, list[Fields]]  # LayerProfile
    memory: dict[str, Fields]  # Memory
    thread_growth: Fields  # ThreadGrowth
    idle: dict[str, str]

    # `bench`
    what: str
    quick: bool
    study: str
    options: dict[str, Any]

    # `scan`
    file: str
    shards: int
    flushed: str | None
    values: float
    subnormal: float
    nan: float
    infinite: float

    # `env`
    torch: Mapping[str, Any]  # TorchBuild
    unavailable: dict[str, str]
