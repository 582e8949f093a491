"""What a whole program does with its models, for the rules that no single call could serve.

A `line` is `file:number` in the user's code, or empty. Times are seconds in the whole run.
"""

from dataclasses import dataclass, field
from typing import Literal

from torchmedic.records.observation import Cure
from torchmedic.records.recording import Tool

Activity = Literal[
    # Fetching data, and the parts of that.
    "loading",
    "in a worker",
    "starting workers",
    "waiting for workers",
    "collating",
    "decoding",
    "indexing a frame",
    # Making a model, and the parts of that.
    "building",
    "drawing",
    "unpickling",
    "asking the hub",
    "compiling",
    # Starting a profiler, or working through its events.
    "debugging",
]


@dataclass(frozen=True)
class Place:
    """Time outside the models, at the innermost `line` of the user's and in the `call` on it.

    `origin` is the line that led there, in a function that also calls a model.
    """

    seconds: float
    line: str = ""
    function: str = ""
    call: str = ""
    origin: str = ""
    activities: frozenset[Activity] = frozenset()
    # Whether it came before the first call of a model.
    startup: bool = False


@dataclass(frozen=True)
class Mixing:
    """One sample's output changed by `error`, relative to its largest value."""

    cause: Literal["neighbours", "padding"]
    error: float
    # The first module that mixes the samples, if one was found.
    module: str | None
    # Whether the program's calls show that the first dimension holds independent samples.
    shown: bool


@dataclass(frozen=True)
class Replays:
    """What a worker found on one model's recorded calls. A cure's `speedup` is of whole calls."""

    # By the name of the rule that would advise it.
    cures: dict[str, Cure] = field(default_factory=dict)
    batch_size: int = 0
    # The share of the layers' time that went into positions which they had computed before.
    repeated: float = 0.0
    # The embedding tables that could have sparse gradients, with their rows, largest first.
    tables: dict[str, int] = field(default_factory=dict)
    float64_inputs: bool = False
    mixing: Mixing | None = None


@dataclass(frozen=True)
class Usage:
    """How the program uses one model. `seconds` includes its backward passes."""

    name: str
    line: str = ""
    calls: int = 0
    seconds: float = 0.0
    forward_seconds: float = 0.0
    # The line that made each of its modules.
    births: dict[str, str] = field(default_factory=dict)
    # How often it was made or loaded again with weights that its process had had before.
    rebuilds: int = 0
    # The debugging tools that were on, and the part of `seconds` for which they were.
    tools: list[Tool] = field(default_factory=list)
    debugged: float = 0.0
    threads: int | None = None
    optimizer_seconds: float = 0.0
    replays: Replays = field(default_factory=Replays)


@dataclass(frozen=True)
class KeptGraphs:
    """While `count` more graphs piled up, the process grew by `growth` bytes."""

    count: int
    growth: int
    line: str
    holder: str = ""


@dataclass(frozen=True)
class Program:
    """`working` is `seconds` without imports and Python's exit, which a longer run would dilute."""

    seconds: float = 0.0
    working: float = 0.0
    peak: int = 0
    cores: int = 1
    models: list[Usage] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    # The time before a checkpoint was loaded, on the weights that it replaced. The `origin` of
    # these is the line that loaded it.
    overwritten: list[Place] = field(default_factory=list)
    # The line that set `threads`, `float64`, `use_cache` or a `Tool`.
    settings: dict[str, str] = field(default_factory=dict)
    graphs: KeptGraphs | None = None

    def doing(self, activity: Activity) -> list[Place]:
        return [place for place in self.places if activity in place.activities]
