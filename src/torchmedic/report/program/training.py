"""A program that trains: the time of a step, as recorded and under the recipe."""

from torchmedic.core.units import format_time
from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table


def step_blocks(run: Run) -> list[Block]:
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
