"""The part of the doctor's report that says where the time and the memory go."""

from collections import defaultdict
from dataclasses import replace

from torchmedic.catalog.knobs import all_knobs
from torchmedic.catalog.rules import place
from torchmedic.core.units import digits, format_size, format_time
from torchmedic.records import noise
from torchmedic.records.evidence import Memory, Trial, observations, trials
from torchmedic.records.observation import LayerProfile, Observation
from torchmedic.records.run import Run, format_knobs
from torchmedic.records.summary import Summary
from torchmedic.report import phrases
from torchmedic.report.prospects import confirmed_speedup, unreached
from torchmedic.report.view import Block, Table, Text, filled

# Few enough to leave the report on one screen. The run file has them all.
_TOP_LAYERS, _TOP_OPERATORS, _TOP_KINDS = 3, 3, 5
# A row with less of the time than this is not worth its line.
_LEAST_SHARE = 0.02
_LEAST_MEMORY_SHARE = 0.05


def causes(run: Run, program_grows: bool = False) -> list[Block]:
    """Under the goal `memory`, what each knob trades takes the place of the tables of time."""
    sides, memory = observations(run), _memory(run.summary, program_grows)
    if traded := trades(run):
        return [_trade(traded), Text("", memory)]
    if "before" not in sides or not sides["before"].layers:
        return [Text("", memory)]
    before = sides["before"]
    speedup = confirmed_speedup(run)
    scaling = []
    if "after" in sides and speedup and sides["after"].seconds:
        sides["after"] = _scaled(sides["after"], before.seconds / speedup)
        scaling.append("The times after are scaled, so that their total shows the confirmed gain.")
    lines = [_kinds(before), *memory, *unreached(sides)]
    layers = _layers(before, sides.get("after"))
    return filled([layers, Text("", scaling), _operators(before), Text("", lines)])


def _scaled(seen: Observation, seconds: float) -> Observation:
    """The two profiles are taken minutes apart, so only their shares compare as they are."""
    factor = seconds / seen.seconds
    layers = [
        replace(row, seconds=row.seconds * factor, gflops=row.gflops and row.gflops / factor)
        for row in seen.layers
    ]
    return replace(seen, layers=layers, seconds=seconds)


def _short(kernel: str | None) -> str:
    """Without the library's name, so that a row fits on one line."""
    return (kernel or "-").removeprefix("oneDNN ").removeprefix("torch ").removeprefix("native ")


def _time(seconds: float, seen: Observation) -> str:
    return f"{format_time(seconds)} ({seconds / seen.seconds:.0%})"


def _cells(row: LayerProfile | None) -> list[str]:
    if row is None:
        return ["-", "-", "-"]
    rate = digits(row.gflops) if row.gflops else "-"
    return [f"{format_time(row.seconds)} ({row.share:.0%})", _short(row.kernel), rate]


def _layers(before: Observation, after: Observation | None) -> Table:
    top = sorted(before.layers, key=lambda row: -row.seconds)[:_TOP_LAYERS]
    top = top[:1] + [row for row in top[1:] if row.share >= min(_LEAST_SHARE, top[0].share / 10)]
    peaks = [side.peak_gflops or 0 for side in (before, after) if side]
    if after and after.threads != before.threads:
        peak = " and then ".join(map(digits, peaks))
    else:
        peak = digits(max(peaks))
    title = f"The slowest layers, on a CPU that can reach {peak} GFLOP/s"
    later = {row.module: row for row in after.layers} if after else {}
    if not any(row.module in later for row in top):  # Another runtime shows no layers.
        rows = [[_name(row), *_cells(row)] for row in top]
        return Table(title, ["layer", "time", "kernel", "GFLOP/s"], rows)
    rows = []
    for row in top:
        rows.append([_name(row), "before", *_cells(row)])
        rows.append(["", "after", *_cells(later.get(row.module))])
    return Table(title, ["layer", "", "time", "kernel", "GFLOP/s"], rows)


def _name(row: LayerProfile) -> str:
    return f"{row.module or 'the root'} ({row.type})"


def _operators(seen: Observation) -> Table:
    rows = [
        [row.operator, _time(row.seconds, seen), str(row.calls or "-"), row.line or "-"]
        for row in seen.operators[:_TOP_OPERATORS]
        if row.seconds >= _LEAST_SHARE * seen.seconds
    ]
    columns = ["operator", "time", "calls", "line"]
    return Table("The slowest operators, as the model is", columns, rows)


def _kinds(seen: Observation) -> str:
    shares: defaultdict[str, float] = defaultdict(float)
    for row in seen.layers:
        shares[row.type] += row.share
    top = sorted(shares.items(), key=lambda pair: -pair[1])[:_TOP_KINDS]
    top = top[:1] + [pair for pair in top[1:] if pair[1] >= _LEAST_SHARE]
    parts = [f"{kind} ({share:.0%})" for kind, share in top]
    return f"By kind of layer, the time goes to {phrases.listed(parts)}."


def _memory(summary: Summary, program_grows: bool) -> list[str]:
    sides = {side: Memory(**data) for side, data in summary.get("memory", {}).items()}
    if "before" not in sides:
        return []
    memory = sides["before"]
    at = f" at their peak, in {place(memory.activation_module)}" if memory.activation_module else ""
    sentences = [
        f"The weights take {format_size(memory.weights)} of memory, and one request's activations "
        f"{format_size(memory.activations)}{at}."
    ]
    if memory.growth > noise.MEMORY_NOISE:
        sentences.append(_growth(memory))
        if not (program_grows and memory.levels_off):
            sentences.append(_trend(memory, sides.get("after")))
    return [" ".join(filter(None, sentences))]


def _growth(memory: Memory) -> str:
    """What a process still holds after its requests, beyond what it held before them."""
    parts = {
        "freed memory that the allocator has not given back": memory.free,
        "caches, such as oneDNN's kernels for each shape": memory.caches,
        "tensors that the model keeps": memory.kept,
    }
    held = [
        f"{format_size(size)} of {what}"
        for what, size in parts.items()
        if size and size > _LEAST_MEMORY_SHARE * memory.growth
    ]
    if not held:
        return ""
    requests = phrases.count(memory.requests, "request")
    return f"After {requests} the process also holds {phrases.listed(held)}."


def _trend(before: Memory, after: Memory | None) -> str:
    if before.levels_off is None:
        return ""
    if before.levels_off:
        said = "In a replay of the model alone, memory had stopped growing by the last request"
    else:
        said = "In a replay of the model alone, memory was still growing at the last request"
    if after is None or after.levels_off in (None, before.levels_off):
        return f"{said}."
    return f"{said}; with the recipe it {'stops' if after.levels_off else 'had not'}."


def trades(run: Run) -> list[Trial]:
    """The first replay of each value of a memory knob, in a search for memory."""
    traded = {name for name, knob in all_knobs().items() if knob.group == "memory"}
    found: dict[str, Trial] = {}
    for trial in trials(run) if run.summary.get("goal") == "memory" else []:
        replayed = "rss" in trial.new.samples and trial.new.stage == "search"
        if replayed and len(trial.change) == 1 and trial.change.keys() <= traded:
            found.setdefault(format_knobs(trial.change), trial)
    return list(found.values())


def _trade(traded: list[Trial]) -> Table:
    rows = [
        [
            format_knobs(trial.change),
            " to ".join(phrases.metric(side, "rss_growth") for side in (trial.old, trial.new)),
            f"{1 / trial.timing.speedup:.2f}x",
            phrases.metric(trial.new, "requests"),
            format_knobs({k: v for k, v in trial.old.knobs.items() if k != "threads"}),
        ]
        for trial in traded
    ]
    columns = ["setting", "memory growth", "time taken", "requests", "on top of"]
    return Table("What each memory setting saves and costs", columns, rows)
