"""Where a recorded program's time goes: start-up, each model, the rest by line, and a step."""

from typing import Any

from torchmedic.core.units import format_size, format_time
from torchmedic.records.run import Run
from torchmedic.records.summary import Program
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text

# Below this share of the time, no recipe can do much, and that is the first thing to know.
_MINOR_SHARE = 0.2
_MOST_PLACES, _MOST_MODELS = 3, 8
# A place with less of the whole time than this may be a few stray samples.
_LEAST_PLACE = 0.02


def _places(places: dict[str, float], total: float) -> str:
    named = [
        f"{place}: {format_time(s)}" for place, s in places.items() if s > _LEAST_PLACE * total
    ]
    return "\n".join(named[:_MOST_PLACES])


def _calls(facts: dict[str, Any]) -> str:
    text = f"{phrases.count(facts['calls'], 'call')} of {phrases.listed(facts['methods'])}"
    if facts["shapes"] > 1:
        text += f" in {facts['shapes']} shapes"
    if facts["trains"]:
        text += ", with the backward passes"
    if facts["processes"] > 1:
        return f"{text}, from {facts['processes']} processes"
    return f"{text}, from {facts['threads']} threads" if facts["threads"] > 1 else text


def blocks(run: Run) -> list[Block]:
    program = run.summary["program"]
    time, total = program["time"], program["time"]["seconds"]
    parts = [("start-up", time["startup"], _places(time["startup_places"], total))]
    models = list(time["models"].items())
    parts += [(name, s, _calls(program["models"][name])) for name, s in models[:_MOST_MODELS]]
    if others := models[_MOST_MODELS:]:
        parts.append((phrases.count(len(others), "more model"), sum(s for _, s in others), ""))
    working = total if not program["stopped"] else _working(run)
    parts.append(("the rest", time["rest"], _places(time["rest_places"], working)))
    if program["stopped"]:
        parts.append(("waiting", time["waiting"], ""))
    rows = [[name, format_time(s), f"{s / total:.0%}", detail] for name, s, detail in parts]
    notes = _autograd(program) + _side_by_side(run)
    title = f"The {format_time(total)} of {program['name']}, as recorded"
    return [Table(title, [], rows), *_step_blocks(run), Text("", notes)]


def memory(run: Run) -> list[str]:
    """Of the program's own run. A replay keeps nothing of what the code around a model keeps."""
    found = run.summary["program"].get("memory")
    if not found:
        return []
    first, peak = format_size(found["first"]), format_size(found["peak"])
    text = f"The program itself held {first} after its first call, and at most {peak} after any."
    if found["levels_off"] is False:
        text += " Its memory was still growing at its last calls."
    return [text]


def _autograd(program: Program) -> list[str]:
    return [
        f"The program calls {name} with autograd on, and never uses the gradients. Wrap the call "
        "in torch.inference_mode(), as the measurements here do."
        for name, facts in program["models"].items()
        if facts["grad"] and not facts["trains"] and "run" in facts
    ]


def _side_by_side(run: Run) -> list[str]:
    return [
        f"About {facts['workers']} processes ran {name} at the same time, and the figures here "
        f"are for one. doctor --workers {facts['workers']} measures them side by side."
        for name, facts in run.summary["program"]["models"].items()
        if facts["workers"] > 1 and "run" in facts and "workers" not in run.summary
    ]


def _working(run: Run) -> float:
    """The time that the models' share is taken of. A server starts once, and then mostly waits."""
    program = run.summary["program"]
    time = program["time"]
    startup = 0.0 if program["stopped"] else time["startup"]
    return float(startup + time["rest"] + sum(time["models"].values()))


def minor_share(run: Run) -> str:
    """The headline, where the models take too little of the time to matter. Else empty."""
    program = run.summary["program"]
    time = program["time"]
    share = sum(time["models"].values()) / _working(run)
    if share >= _MINOR_SHARE:
        return ""
    subject = "The models take" if len(time["models"]) > 1 else "The model takes"
    amount = f"only {share:.0%}" if share >= 0.01 else "less than 1%"
    places = time["rest_places"]
    if not program["stopped"] and time["startup"] >= time["rest"]:
        where = "The largest part is start-up."
    elif places and max(places.values()) > time["rest"] / 3:
        where = f"The largest part of the rest: {max(places, key=places.get)}."
    else:
        where = "The rest is spread over the code around the calls."
    whole = "working time" if program["stopped"] else "time"
    return f"{subject} {amount} of this program's {whole}. {where}"


def _step_blocks(run: Run) -> list[Block]:
    step = run.summary["program"].get("step")
    if not step:
        return []
    parts = {name: sum(step[name].values()) for name in ("forward", "backward")}
    parts["optimizer"] = step["optimizer"]
    # An optimizer such as L-BFGS runs both passes within its step.
    if sum(parts.values()) > step["seconds"]:
        parts["optimizer"] = max(0.0, step["seconds"] - parts["forward"] - parts["backward"])
    parts["the rest"] = max(0.0, step["seconds"] - sum(parts.values()))
    rows = [[name, format_time(s), f"{s / step['seconds']:.0%}"] for name, s in parts.items()]
    steps = phrases.count(step["count"], "training step")
    return [Table(f"The {format_time(step['seconds'])} of a typical one of its {steps}", [], rows)]


def step_estimate(run: Run) -> str:
    program = run.summary["program"]
    if not (step := program.get("step")):
        return ""
    before = format_time(step["seconds"])
    if not (after := (program.get("estimate") or {}).get("step")):
        return f"A training step takes {before}."
    speed = f"{step['seconds'] / after:.2f}x as fast"
    return (
        f"By estimate, a whole training step is {speed}: {format_time(after)} in place of {before}."
    )
