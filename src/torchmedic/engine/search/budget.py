"""What the doctor's steps cost, and so what budget a model needs."""

import math
from collections.abc import Sequence

from torchmedic.catalog.knobs import active
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.machine import usable_cores
from torchmedic.core.units import format_duration
from torchmedic.engine.measure.schedule import least_seconds
from torchmedic.engine.search.space import setup_time
from torchmedic.engine.session import Session
from torchmedic.records import noise
from torchmedic.records.goal import Goal
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Knobs

# With no --budget, the doctor plans for the first, and so ends within two minutes. A slow model
# gets the least that it needs, up to the second.
USUAL_BUDGET, BUDGET_CAP = 100.0, 20 * 60.0
# A budget that the doctor chose is only a plan, which a busy machine must not turn into no answer.
_UNASKED_OVERRUN = 4
# After the search, a winner is set up for the last check, the memory replay and each launch.
LATER_SETUPS = 2 + noise.FIRST_LOOK
# Making a graph takes about this many calls of the model.
_CALLS_PER_GRAPH = 3
# The references, the accuracy checks and the profiles take at least this many calls and workers.
_UNTIMED_CALLS, _UNTIMED_WORKERS = 12, 3
# Checking the gradients of a training search's few variants takes as long as this many steps.
_GRADIENT_CHECK_STEPS = 60
# The requests that one worker should serve in a benchmark. Unlike sizes tell less each.
_REQUESTS, _VARYING_REQUESTS = 6, 16
# The share of the budget for the memory replay. With one shape, memory settles in a few requests.
_REPLAY_SHARE, _VARYING_REPLAY_SHARE, _MEMORY_GOAL_REPLAY_SHARE = 0.04, 0.1, 0.2


class Costs:
    """Seconds, estimated from the first look at the model. Steps correct them as they run."""

    def __init__(self, session: Session, info: ModelInfo, goal: Goal) -> None:
        self.session, self.info, self.goal = session, info, goal
        self.budget_given = session.settings.budget is not None
        first_calls = _CALLS_PER_GRAPH * info.latency
        # To start a fork, build its model and make its first calls.
        self.fork = min(session.launch_time / 2, info.build_time + 1) + first_calls / 2
        # The same for a pair of fresh workers.
        self.launch = self.starting(2) + first_calls
        requests = _VARYING_REQUESTS if info.varying else _REQUESTS
        # The timing that one worker should get in a benchmark.
        self.timing = max(1.0, requests * info.mean_latency)
        # The least for both sides of one launch of the confirmation.
        self.least_timing = max(1.0, least_seconds(info))

    def starting(self, workers: int) -> float:
        """Fresh workers import torch side by side, as far as there are cores."""
        return self.session.launch_time * max(1.0, workers / usable_cores())

    def trial(self, change: Knobs, speedup: float = 1.0) -> float:
        """The least that one more candidate adds to a benchmark of the search."""
        seconds = self.fork + setup_time(change) + max(0.5, least_seconds(self.info) / speedup)
        # Memory takes fresh workers, and a process setting a fork server of its own.
        imports_torch = self.goal.weighs_memory or active(change, process=True)
        return seconds + (self.starting(2) / 2 if imports_torch else 0)

    def searching(self, changes: Sequence[Knobs]) -> float:
        return sum(self.trial(change) + self.timing / 2 for change in changes)

    def replay(self) -> float:
        whole = 2.2 * self.session.settings.requests * self.info.mean_latency + 1
        share = _VARYING_REPLAY_SHARE if self.info.varying else _REPLAY_SHARE
        if self.goal.weighs_memory:
            share = _MEMORY_GOAL_REPLAY_SHARE
        return min(whole, share * (self.session.settings.budget or USUAL_BUDGET))

    def confirmation(self, launches: int = noise.FIRST_LOOK, fresh: bool = False) -> float:
        """With the memory replay before it."""
        start = self.launch if fresh else 2 * self.fork
        return self.launch + self.replay() + launches * (start + self.least_timing)

    def least_budget(self) -> float:
        """To check the defaults of `run`, and to time them once."""
        untimed = _UNTIMED_CALLS * self.info.latency + _UNTIMED_WORKERS * self.fork
        return self.session.elapsed + untimed + self.confirmation(launches=1)

    def choose_budget(self, usual: float, further: float) -> None:
        """Where the user has given none. `further` is the time for what else they asked for."""
        session = self.session
        needed = self.least_budget() + noise.FIRST_LOOK * (2 * self.fork + self.least_timing)
        if self.info.train:
            needed += _GRADIENT_CHECK_STEPS * self.info.latency
        budget = min(BUDGET_CAP, max(usual, needed) + further)
        session.set_budget(math.ceil(budget), overrun=_UNASKED_OVERRUN)
        if budget > 1.2 * USUAL_BUDGET:
            session.progress.announce(
                f"With this model and these flags, the doctor may take up to "
                f"{format_duration(60 * math.ceil(budget / 60))}. --budget sets another limit."
            )

    def require_time(self, least: float) -> None:
        budget = self.session.settings.budget or math.inf
        if least > budget:
            limit = "--budget" if self.budget_given else "the doctor's own limit of"
            raise TorchmedicError(
                f"{limit} {budget:g}s is too small to check and time a change",
                f"give at least --budget {10 * math.ceil(least / 8)}s",
            )

    def make_time(self, seconds: float) -> None:
        """For a step without which there is no answer. A budget that the user gave stands."""
        if not self.budget_given and seconds > self.session.left:
            self.session.set_budget(math.ceil(self.session.elapsed + seconds), _UNASKED_OVERRUN)

    def budget_to_settle(self, launches: int) -> int:
        """The --budget that leaves the confirmation the time for this many launches."""
        seconds = self.session.elapsed + launches * (self.launch + 2 * self.timing)
        return 60 * math.ceil(max(seconds, 1.5 * (self.session.settings.budget or 0)) / 60)
