"""What the doctor's steps cost, and so what budget a model needs."""

import math
from collections.abc import Sequence

from torchmedic.catalog.knobs import active
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.machine import usable_cores
from torchmedic.core.units import format_duration
from torchmedic.engine.measure.schedule import least_seconds
from torchmedic.engine.search.space import SearchSpace, setup_time
from torchmedic.engine.session import Session
from torchmedic.records import noise
from torchmedic.records.goal import Goal
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Knobs

# With no --budget, a model gets what it needs between these.
USUAL_BUDGET = 180.0
BUDGET_CAP = 20 * 60.0
# No model can be loaded, searched and confirmed in less.
_LEAST_BUDGET = 15
# After the search, a winner is set up for the last check, the memory replay and each launch.
LATER_SETUPS = 2 + noise.FIRST_LOOK
# A launch is estimated from one sample. If it takes longer, that must not come out of the timing.
_LAUNCH_MARGIN = 1.3
# The references, the accuracy checks and the profiles take about this many calls and workers.
_UNTIMED_CALLS, _UNTIMED_WORKERS = 25, 6
# Checking the gradients of a training search's few variants takes as long as this many steps.
_GRADIENT_CHECK_STEPS = 60
# Beside its likely changes, a search times about this many workers: the best so far, the
# ablations, and a few of the unlikely changes.
_FURTHER_TRIALS = 14
# The requests that one worker should serve in a benchmark. Unlike sizes tell less each.
_REQUESTS, _VARYING_REQUESTS = 6, 16
# The share of the budget for the memory replay. With one shape, memory settles in a few requests.
_REPLAY_SHARE, _VARYING_REPLAY_SHARE, _MEMORY_GOAL_REPLAY_SHARE = 0.04, 0.12, 0.2


def _round_up(seconds: float) -> int:
    return 10 * math.ceil(seconds / 10)


def _too_small(budget: float, needed: float) -> TorchmedicError:
    return TorchmedicError(
        f"--budget {budget:g}s is too small to search and confirm",
        f"give at least --budget {_round_up(needed)}s",
    )


def check_budget(budget: float | None) -> None:
    if budget is not None and budget < _LEAST_BUDGET:
        raise _too_small(budget, 60)


class Costs:
    """Seconds, estimated from the first look at the model. Steps correct them as they run."""

    def __init__(self, session: Session, info: ModelInfo, goal: Goal) -> None:
        self.session, self.info, self.goal = session, info, goal
        self.budget_given = session.settings.budget is not None
        # To start a fork, build its model and make its first call.
        self.fork = min(session.launch_time / 2, info.build_time + 1) + info.latency
        # The same for the two fresh workers of a confirmation.
        self.launch = self.starting(2) + 2 * info.latency
        requests = _VARYING_REQUESTS if info.varying else _REQUESTS
        # The timing that one worker should get in a benchmark of the search.
        self.timing = max(1.0, requests * info.mean_latency)
        # What a full search and confirmation would take, whatever the budget is.
        self.wanted = USUAL_BUDGET

    def starting(self, workers: int) -> float:
        """Fresh workers import torch side by side, as far as there are cores."""
        return self.session.launch_time * max(1.0, workers / usable_cores())

    def trial(self, change: Knobs, speedup: float = 1.0) -> float:
        """The least that one more candidate adds to a benchmark of the search."""
        seconds = self.fork + setup_time(change) + max(0.5, least_seconds(self.info) / speedup)
        if self.goal.weighs_memory:  # Its workers are fresh.
            return seconds + self.starting(2) / 2
        # A process setting needs a fork server of its own.
        return seconds + (self.starting(2) / 2 if active(change, process=True) else 0)

    @property
    def least_launch_timing(self) -> float:
        return max(1.0, least_seconds(self.info))

    @property
    def launch_timing(self) -> float:
        """For both sides of one launch of the confirmation. A launch is dear, so it is used."""
        return max(2 * self.timing, self.launch / 2, self.least_launch_timing)

    def replay(self) -> float:
        whole = 2.2 * self.session.settings.requests * self.info.mean_latency + 1
        budget = self.session.settings.budget or USUAL_BUDGET
        if self.goal.weighs_memory:
            return min(whole, _MEMORY_GOAL_REPLAY_SHARE * budget)
        share = _VARYING_REPLAY_SHARE if self.info.varying else _REPLAY_SHARE
        # What a slow model is given beyond the usual budget is for timing.
        return min(whole, share * (budget if self.budget_given else USUAL_BUDGET))

    def confirmation(self, in_full: bool) -> float:
        """With the memory replay before it."""
        if in_full:
            timed = noise.FIRST_LOOK * (_LAUNCH_MARGIN * self.launch + self.launch_timing)
        else:
            timed = noise.LEAST_LAUNCHES * (self.launch + self.least_launch_timing)
        return self.launch + self.replay() + timed

    def searching(self, changes: Sequence[Knobs]) -> float:
        return sum(self.trial(change) + self.timing / 2 for change in changes)


def settle_budget(costs: Costs, space: SearchSpace, further: float = 0) -> float:
    """Refuse a budget that is too small. With no --budget, choose one and say so.

    `further` is the time that other steps need, beside the search and the confirmation.
    """
    session, info = costs.session, costs.info
    untimed = _UNTIMED_CALLS * info.latency
    least = session.elapsed + untimed + 10 * least_seconds(info) + 4.4 * session.launch_time + 3
    changes = [change for stage in space.likely_stages(memory_first=False) for change in stage]
    # A compiler that takes minutes is tried only where the user gives the time for it.
    changes += [change for change in space.permitted() if setup_time(change) < USUAL_BUDGET / 10]
    needed = session.elapsed + untimed + _UNTIMED_WORKERS * costs.fork
    needed += costs.searching([*changes, *[{}] * _FURTHER_TRIALS])
    needed += _GRADIENT_CHECK_STEPS * info.latency if info.train else 0
    needed += LATER_SETUPS * max(map(setup_time, changes), default=0)
    needed += costs.confirmation(in_full=True) + further
    costs.wanted = max(USUAL_BUDGET, needed, least)
    given = session.settings.budget
    if given is not None and least > given:
        raise _too_small(given, 1.25 * least)
    if given is not None:
        return given
    if least > BUDGET_CAP:
        raise TorchmedicError(
            f"this model needs more than the {format_duration(BUDGET_CAP)} that the doctor "
            "takes unasked",
            f"give at least --budget {_round_up(1.25 * least)}s",
        )
    budget = min(BUDGET_CAP, 60.0 * math.ceil(costs.wanted / 60))
    session.set_budget(budget)
    if budget > USUAL_BUDGET:
        session.progress.announce(
            f"This model is slow to load or to run, so the doctor may take up to "
            f"{format_duration(budget)}. --budget sets another limit."
        )
    return budget


def budget_to_settle(costs: Costs, launches: int) -> int:
    """The --budget that leaves a full search the time for this many launches."""
    more = (launches - noise.FIRST_LOOK) * (costs.launch + costs.launch_timing)
    seconds = max(costs.wanted + more, 1.5 * (costs.session.settings.budget or 0))
    return 60 * math.ceil(seconds / 60)
