"""What a recipe should do for a whole program, from each model's share of it and speed-up."""

from torchmedic.records.run import Run


def estimate(run: Run, launch: float = 0.0) -> dict[str, float] | None:
    """Seconds `before` and `after`, of which `setup` is for making graphs, and the speed-up.

    `launch` is what `torchmedic run` itself takes to start, and is a part of `setup`.
    For a program that trains, `step` is the seconds of one step under the recipe.
    Of a program that had to be stopped, only the work between its waits counts. None where no
    model's change of speed could be told from noise, or where it is that of a group of workers.
    """
    program = run.summary["program"]
    time = program["time"]
    before = time["rest"] + sum(time["models"].values())
    if not program["stopped"]:
        before += time["startup"]
    saved, setup = dict.fromkeys(("speedup", "low", "high"), 0.0), 0.0
    if not program["stopped"]:
        setup += launch
    step, saved_in_a_step = program.get("step"), 0.0
    for name, facts in program["models"].items():
        own = facts.get("run", {})
        timing = own and run.comparison(own["recipe"]["candidate"])
        if not timing or "workers" in own["summary"]:
            continue
        if not program["stopped"]:
            setup += run.result(timing.candidate).value("setup_time") or 0.0
        if timing.verdict == "inconclusive":
            continue
        for key in saved:
            saved[key] += time["models"][name] * (1 - 1 / (getattr(timing, key) or timing.speedup))
        if step:
            in_model = step["forward"][name] + step["backward"][name]
            saved_in_a_step += in_model * (1 - 1 / timing.speedup)
    if not saved["speedup"]:
        return None
    figures = {"before": before, "after": before - saved["speedup"] + setup, "setup": setup}
    if step:
        figures["step"] = step["seconds"] - saved_in_a_step
    return figures | {key: before / (before - seconds + setup) for key, seconds in saved.items()}
