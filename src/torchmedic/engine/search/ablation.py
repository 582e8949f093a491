"""Take each chosen knob out in turn, to see what it gives. One that gives nothing stays out."""

from itertools import accumulate

from torchmedic.engine.search.state import Standing, hopeful

# The gain of a group of knobs, and their names.
_Weighed = tuple[float, list[str]]


def pruning_time(search: Standing) -> float:
    chosen = len(search.chosen())
    return 1.5 * (chosen + 1) * search.cost() if chosen > 1 else 0


def _weigh(search: Standing, groups: list[list[str]], least: float) -> list[_Weighed]:
    """Race the best without each group of knobs. Returns the idle groups, with their gains."""
    budget, idle = search.session.settings.budget or 0, []
    seconds = max(budget / 60, min(budget / 12, search.left() / 5))
    outcomes = search.race([search.best.without(*group) for group in groups], 0.5, seconds)
    for group, (full, rest, timing) in zip(groups, outcomes, strict=True):
        if timing:  # Without one, the others cannot do without this group.
            timing = timing.reversed()
            for name in group if len(group) == 1 else ():
                search.credit(name, rest, full, timing)
            headroom = search.speedup / timing.speedup
            if search.gain(rest, full, hopeful(timing, least), headroom) <= 0:
                idle.append((timing.speedup, group))
    return idle


def prune(search: Standing, names: list[str]) -> None:
    if not names or len(search.chosen()) < 2 or search.left() < -pruning_time(search) / 3:
        return
    search.session.progress.stage("measuring what each knob gives")
    idle = sorted(_weigh(search, [[name] for name in names], 1))[: len(search.chosen()) - 1]
    while idle:
        # Small gains that noise hides add up, and two knobs that cure the same ill each look
        # idle. So they are dropped, least gain first, only as far as that costs nothing in all.
        heaps = list(accumulate(group for _, group in idle))
        free = [(idle[0][0], heaps[0])] if idle[0][0] <= 1.03 else []
        if (idle[1:] or idle[0][0] > 1.03) and search.left() > -search.cost():
            free = _weigh(search, heaps, 0.95)
        speedup, dropped = free[-1] if free else (1.0, [])
        for name in dropped:
            search.reject({name: search.best.knobs[name]}, "adds nothing measurable to the rest")
        search.best, search.speedup = search.best.without(*dropped), search.speedup / speedup
        idle = [entry for entry in idle[len(dropped) + 1 :] if entry[0] < 1.015]
