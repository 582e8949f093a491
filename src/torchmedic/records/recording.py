"""What a recorded program leaves in its folder, and what the engine reads from that.

The program's processes append events to two logs, and save models and calls beside them. Only
those saved files hold the user's data.
"""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from torchmedic.core.units import MIB

# The calls with what explains them, and the samples of the stack with what happened around calls.
CALLS_LOG, TIMES_LOG = "calls.jsonl", "times.jsonl"
# Only a rerun has this file: the [class, method] by which the first recording entered its models,
# and the [structure, method, number of calls] after which it went on to the models within.
# A rerun notes the calls of those, and saves no model and no arguments.
KNOWN_ENTRIES = "entries.json"
# The calls that reached outside the process.
OUTSIDE_LOG = "outside.jsonl"
# Tells the recorder how many bytes the recording may take.
LIMIT_VARIABLE = "TORCHMEDIC_RECORDING_BYTES"
NO_ROOM = (
    "a run may take half of the free space in the temporary folder, which TMPDIR sets, and that "
    "leaves no room for it"
)
# A target that names a `Manifest` file.
RECORDED = "recorded:"
# The methods under which a backward pass through a model, and an optimizer's step, are logged as
# calls. For the second, the class and the structure tell one optimizer from another.
BACKWARD, OPTIMIZER_STEP = "<backward>", "<step>"
# What stands for the name of a stack: within an import, within a tracing hook, and for any other
# that was not logged.
IMPORTS, DEBUGGING, LIBRARIES = "imports", "tracing hooks", "library code"
Tool = Literal[
    "anomaly detection",
    "torch's profiler",
    "tracemalloc",
    "a tracing function",
    "a profiling function",
    "a hook on every module",
]
# The most whole calls of one model, and their size. Every worker holds them.
MOST_CALLS, MOST_BYTES = 1000, 256 * MIB
_Event = TypeVar("_Event")
# What helps where a model cannot be carried into a worker.
BUILD_IT_INSTEAD = (
    "write a function that returns (model, inputs), give it as the target file.py:name, and use "
    "the recipe with torchmedic.apply()"
)


@dataclass(frozen=True)
class SavedModel:
    """One model object in one state."""

    file: str
    python: str
    # The program's working folder and import path, under which its classes load.
    folder: str
    path: list[str]
    # As a recipe of format 1 has it.
    structure_without_dtypes: str = ""


@dataclass(frozen=True)
class Sample:
    """A whole call: the files of its arguments and of a digest of its output."""

    model_file: str
    arguments: str
    output: str
    size: int
    # Whether the model was as it is saved. Training changes it from one call to the next.
    exact: bool = True


@dataclass(frozen=True)
class RecordedCall:
    """`start` is on the machine's monotonic clock. `overhead` is what recording the call took."""

    class_name: str
    structure: str
    method: str
    process: int
    thread: int
    start: float
    seconds: float
    overhead: float = 0.0
    shapes: list[str] = field(default_factory=list)
    elements: int = 0
    training: bool = False
    # Whether autograd recorded the output.
    grad: bool = False
    autocast: bool = False
    compiled: bool = False
    # The threads of torch, and whether the program chose that number itself.
    threads: int = 1
    sets_threads: bool = False
    # The Python threads that its process had.
    live_threads: int = 1
    # The name of the stack that made the call.
    stack: str = ""
    # A fingerprint, if the model was made or loaded since its last call.
    weights: str = ""
    tools: list[Tool] = field(default_factory=list)
    # As it ended: how many calls' graphs were alive, and the process's resident bytes.
    graphs: int = 0
    memory: int = 0
    # For a backward pass, the start of the oldest call that it went through.
    since: float = 0.0
    # For a run of short calls that are alike, or past the limit of the log, one event stands for
    # many calls and holds their total time.
    count: int = 1
    # The first call of a method such as `encode` is on trial, and the calls within it are
    # recorded too. Those count only if no event has that trial's name.
    trial: str = ""
    within: list[str] = field(default_factory=list)
    sample: Sample | None = None
    # Why the call could not be saved.
    problem: str | None = None
    # Whether it entered `forward` itself, and so ran none of the model's own hooks.
    skips_hooks: bool = False


@dataclass(frozen=True)
class Outside:
    """A way into a model that reaches outside the process, and is never replayed."""

    class_name: str
    structure: str
    method: str
    skips_hooks: bool
    line: str

    def covers(self, call: RecordedCall) -> bool:
        way_in = self.structure, self.method, self.skips_hooks
        return (call.structure, call.method, call.skips_hooks) == way_in


@dataclass(frozen=True)
class TimeSpent:
    """Where one process was outside its models, in a short stretch that began at `start`."""

    start: float
    # By the name of a stack, the seconds on the clock and on a CPU.
    places: dict[str, list[float]]


class Frame(NamedTuple):
    """The expression that is running begins on `line`, and ends at `end_line` and `end_column`."""

    file: str
    line: int
    function: str
    is_users: bool
    end_line: int = 0
    end_column: int = 0


@dataclass(frozen=True)
class Stack:
    name: str
    # The innermost first.
    frames: list[Frame]


@dataclass(frozen=True)
class Setting:
    """Where the program set `topic`, which is `threads`, `float64` or a `Tool`."""

    topic: str
    stack: str


@dataclass(frozen=True)
class Births:
    """The stack that made each module of a model."""

    structure: str
    stacks: dict[str, str]


@dataclass(frozen=True)
class Overwritten:
    """A checkpoint replaced `share` of a model's weights. `places` ran since the model was made."""

    start: float
    stack: str
    share: float
    places: dict[str, float]


@dataclass(frozen=True)
class Holder:
    """A variable that holds many graphs, in one of the functions on `stack`."""

    stack: str
    function: str
    name: str


@dataclass(frozen=True)
class Manifest:
    """What a worker needs to stand in for the program."""

    model: SavedModel
    # In the order in which they were made.
    calls: list[RecordedCall]
    # Whether several threads shared the random generators.
    threaded: bool = False


@dataclass
class RecordedModel:
    """The models of one class and structure, in all of the program's processes."""

    name: str
    class_name: str
    structure: str
    calls: list[RecordedCall]
    backward: list[RecordedCall] = field(default_factory=list)
    # The file of its `Manifest`, or else why there is none.
    manifest: str = ""
    problem: str | None = None
    python: str = ""
    structure_without_dtypes: str = ""

    @property
    def seconds(self) -> float:
        return sum(call.seconds for call in (*self.calls, *self.backward))

    @property
    def trains(self) -> bool:
        return bool(self.backward)

    @property
    def count(self) -> int:
        return sum(call.count for call in self.calls)

    @property
    def methods(self) -> list[str]:
        return sorted({call.method for call in self.calls})

    @property
    def threads(self) -> int | None:
        """The thread count of most calls, if the program sets it."""
        chosen = Counter(call.threads for call in self.calls if call.sets_threads)
        return chosen.most_common(1)[0][0] if chosen else None


@dataclass
class Recording:
    # The program without its arguments, which may be the user's data.
    name: str
    start: float
    seconds: float
    # Whether it was told to stop, as a server has to be.
    stopped: bool
    # The one that takes the most time comes first.
    models: list[RecordedModel]
    times: list[TimeSpent] = field(default_factory=list)
    optimizer_steps: list[RecordedCall] = field(default_factory=list)
    outside: list[Outside] = field(default_factory=list, kw_only=True)
    # The other events of its second log.
    events: list[object] = field(default_factory=list)

    def all(self, kind: type[_Event]) -> list[_Event]:
        return [event for event in self.events if isinstance(event, kind)]

    @functools.cached_property
    def stacks(self) -> defaultdict[str, list[Frame]]:
        found = {stack.name: [Frame(*each) for each in stack.frames] for stack in self.all(Stack)}
        return defaultdict(list, found)

    def signature(self) -> Counter[tuple[str, ...]]:
        """Equal for two runs that made the same model calls, in whatever order."""
        made: Counter[tuple[str, ...]] = Counter()
        for model in self.models:
            for call in model.calls:
                made[model.class_name, call.method, *call.shapes] += call.count
        return made
