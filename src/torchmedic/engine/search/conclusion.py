"""From a confirmation to the doctor's outcome and its recipe."""

from typing import Any

from torchmedic.catalog.knobs import active, environment
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.recipe import Recipe
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.search.confirmation import Confirmation
from torchmedic.engine.search.state import rejection
from torchmedic.engine.verify.accuracy import AccuracyReport
from torchmedic.records import noise
from torchmedic.records.goal import Goal
from torchmedic.records.run import Knobs, Variant
from torchmedic.records.summary import Rejection


def objection(goal: Goal, knobs: Knobs, confirmed: Confirmation, cures: bool) -> Rejection | None:
    """Why the winner with these `knobs` may not be the recipe; None if it may."""
    before, after, timing = confirmed.before, confirmed.after, confirmed.timing
    if after.status != "ok" or timing is None:
        return rejection(knobs, "failed", f"in a fresh process, it {after.reason}")
    if cures:
        return None
    if not goal.fits(after):
        return rejection(knobs, "over-limit", goal.breach(after), timing)
    if goal.prefers(before, after, timing, faster=timing.verdict == "faster"):
        return None
    if timing.verdict == "faster":
        return rejection(knobs, "more-memory", "needs more memory", timing)
    # Noise widens the interval of a large gain, or of one that `run` has anyway, and no more.
    is_likely = timing.speedup > noise.BEYOND_LUCK or (
        DEFAULTS.items() <= knobs.items() and noise.may_be_faster(timing)
    )
    if is_likely and goal.prefers(before, after, timing, faster=True):
        return None
    if timing.high is None or timing.high > 1 + noise.MARGIN:
        return rejection(knobs, "inconclusive", "its gain could not be told from noise", timing)
    return rejection(knobs, "not-confirmed", "the gain did not hold in new processes", timing)


def is_open(goal: Goal, confirmed: Confirmation) -> bool:
    """Whether a winner has shown neither its speed nor a saving."""
    before, after, timing = confirmed.before, confirmed.after, confirmed.timing
    assert timing
    return timing.verdict == "inconclusive" and not goal.prefers(before, after, timing, False)


def record_inconclusive(costs: Costs, knobs: Knobs, confirmed: Confirmation) -> None:
    assert confirmed.timing
    budget = costs.budget_to_settle(noise.launches_to_settle(confirmed.timing))
    summary = costs.session.run.summary
    summary["outcome"] = "inconclusive"
    summary["inconclusive"] = {"knobs": knobs, "budget": budget} | vars(confirmed.timing)


def make_recipe(costs: Costs, confirmed: Confirmation, winner: AccuracyReport | None) -> Recipe:
    """Also records it in the run. With no `winner`, it leaves the model as it is."""
    session, info, run = costs.session, costs.info, costs.session.run
    verified: dict[str, Any] = {"cpu": run.machine["cpu"], "torch": info.torch}
    verified |= {"structure": info.structure, "inputs": info.inputs}
    if session.settings.call not in (None, "forward"):
        verified["calls"] = info.methods
    if info.train:
        verified["train"] = True
    if info.callers > 1:
        verified["callers"] = info.callers
    if tied := run.summary.get("coverage", {}).get("tied"):
        verified["tied"] = tied
    variant, after = Variant(), confirmed.before
    if winner and (timing := confirmed.timing):
        figures = {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
        figures["error"] = winner.result.value("error")
        verified |= {key: float(f"{x:.4g}") for key, x in figures.items() if x is not None}
        variant, after = _tidy(winner.variant, info.train), confirmed.after
        if "workers" in after.params:
            verified["workers"] = after.params["workers"]
        run.summary["gate"] = winner.result.id
    run.summary["environment"] = environment(variant.knobs, session.launcher.base_environment)
    run.recipe = vars(variant) | {"baseline": confirmed.before.id, "candidate": after.id}
    return Recipe(variant, {} if run.summary["outcome"] == "unverifiable" else verified)


def _tidy(variant: Variant, train: bool) -> Variant:
    """Knobs in catalogue order, and no hint that a graph does not read."""
    knobs, layers = active(variant.knobs), dict(variant.layers)
    if not (train or "runtime" in knobs):
        root = {key: hint for key, hint in layers.pop("", {}).items() if key != "output_order"}
        layers |= {"": root} if root else {}
    return Variant(knobs, layers if active(knobs, process=False) else {})
