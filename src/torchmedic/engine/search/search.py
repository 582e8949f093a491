"""The doctor's search: likely winners first, each on top of the best so far."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

from torchmedic.catalog.knobs import active
from torchmedic.core.protocol.load import Build
from torchmedic.core.protocol.measure import ChooseKernels
from torchmedic.core.records import Comparison, Knobs, Variant, format_knobs
from torchmedic.engine.measure.interleave import steering
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.search.ablation import prune, pruning_time
from torchmedic.engine.search.goal import Goal, saving
from torchmedic.engine.search.space import Moves, moved, setup_time
from torchmedic.engine.search.state import BATCH, LATER_SETUPS, Standing, hopeful
from torchmedic.engine.verify.accuracy import AccuracyCheck

# With time for fewer workers' races than this, knobs cannot be both added and taken out singly.
_ROOMY = 22

_Candidate = tuple[Knobs, Variant]


class _Winner(NamedTuple):
    gain: float
    timing: Comparison
    change: Knobs
    variant: Variant


def _ranked(winners: list[_Winner]) -> list[_Winner]:
    """Best first. Pruning can take a knob out and nothing puts one back, so more wins a tie."""
    ranked = sorted(winners, key=lambda winner: -winner.gain)
    for winner in ranked[1:]:
        more = winner.variant.knobs.items() > ranked[0].variant.knobs.items()
        # A gain in memory is on another scale, and is never tied with.
        if more and (winner.timing.high or 0) > ranked[0].gain > 1:
            ranked.insert(0, ranked.pop(ranked.index(winner)))
    return ranked


class Search(Standing):
    """Improves `best` until the session's clock reads `deadline`."""

    def __init__(
        self,
        accuracy: AccuracyCheck,
        goal: Goal,
        start: Variant,
        allow: Collection[str],
        deadline: float,
    ) -> None:
        super().__init__(accuracy, goal, start, deadline)
        self.moves = Moves(self.info, start.knobs, allow)
        self.forbidden_gains: list[dict[str, Any]] = []
        self.untried: list[Knobs] = []

    def run(self, hints: Sequence[Knobs] = (), urgent: Sequence[Knobs] = ()) -> Variant:
        """`hints` are changes that a diagnosis suggests, which go first; `urgent` ones, before
        the kernels too.
        """
        # No kernel gains as much as a narrow type, so one that is allowed is not left for last.
        narrow = [change for change in self.moves.likely + self.moves.unlikely if "dtype" in change]
        rest = [*narrow, *(h for h in hints if not self.moves.needs(h)), *self.moves.likely]
        # Requests of unlike sizes tell less in the same time.
        roomy = _ROOMY * self.cost() * (1.5 if self.info.varying else 1)
        hurried = not self.goal.weighs_memory and self.left() < roomy
        first = [*self.moves.first, *(c for c in rest if "weights" in c or c in urgent)]
        first += narrow if hurried else []
        if hints and self.goal.name == "memory":
            # Caches and allocators decide growth, and replays are too slow for them to wait.
            first += [c for i, c in enumerate(rest) if c not in (*first, *rest[:i])][:BATCH]
        self._try_all(first)
        rest = [change for change in rest if change not in first]
        if (
            hurried
            and self.affordable() > 2
            and self._climb([c for c in self.moves.likely if c in rest] + rest)
        ):
            together = [name for name in self.chosen() if name not in self.gains]
            prune(self, together if self.affordable() >= len(together) else [])
            self.untried += map(active, self.moves.leading[1:])
            self._try_all([c for c in rest if all(c != r["knobs"] for r in self.rejected)])
        else:
            self._open(rest)
            self._try_all(rest)
            prune(self, list(self.chosen()))
        pruned = self.best
        self._try_all([change for change in self.moves.unlikely if change not in rest + first])
        if self.best != pruned:
            prune(self, list(self.chosen()))
        self._price()
        self.rejected[:] = [
            r for r in self.rejected if not r["knobs"].items() <= self.best.knobs.items()
        ]
        settled = [entry["knobs"] for entry in self.rejected]
        self.untried = [
            c for c in self.untried if c not in settled and not c.items() <= self.best.knobs.items()
        ]
        return self.best

    def _with_best_kernels(self, variant: Variant) -> Variant:
        self.session.progress.stage("choosing a kernel for each layer")
        with suppress(Failure), self.session.worker(variant.knobs) as process:
            self.session.call(process, Build(self.accuracy.workload))
            seconds = self.left() / 12
            hints = self.session.call(process, ChooseKernels(variant, seconds))
            grows = any(hint["kernel"].startswith("winograd") for hint in hints.values())
            return variant.with_layers(hints).plus({"winograd": "on"} if grows else {})
        return variant

    def _open(self, later: list[Knobs]) -> None:
        """The leading combinations meet the gate before the clock, so that faults are named."""
        candidates: list[_Candidate] = []
        patience = self.session.clock() + self.left() / 5
        for change in self.moves.leading:
            variant = moved(self.best, change)
            if (LATER_SETUPS + 3) * setup_time(change) > max(0, self.left()):
                self.untried.append(active(change))
                continue
            tries = [variant]
            if change["prepack"] == "on" and self.affordable() > 1:
                tuned = self._with_best_kernels(variant)
                # Winograd's weights are larger, so where memory counts it must earn its place.
                tries = [tuned, variant] if self.goal.weighs_memory else [tuned]
                self.prepare([] if self.goal.weighs_memory else later[:BATCH])
            for tried in tries:
                early = not candidates or (
                    self.session.clock() < patience and not setup_time(change)
                )
                admitted = self.admit(change, tried) if early else tried
                if admitted and admitted.knobs == self.best.knobs:
                    continue
                if admitted and all(admitted != other for _, other in candidates):
                    own = {
                        name: admitted.knobs.get(name, "off")
                        for name in ("prepack", "fuse", "winograd")
                    }
                    candidates.append((change | own, admitted))
        # Even a search that is short of time tries its likeliest winner.
        count = max(1, self.affordable())
        self.untried += [active(change) for change, _ in candidates[count:]]
        # No later race makes up for a wrong choice here, and unlike requests tell little each.
        brief = self.goal.weighs_memory or not self.info.varying
        self._round(candidates[:count], 0 if brief else self.left() / 12)

    def _climb(self, changes: list[Knobs]) -> bool:
        """One race for a slow model, in which each variant adds a change to the one before it.

        Of two changes that cure the same ill, the first is thus kept. False if none could race.
        """
        if not self.moves.leading or any(map(setup_time, self.moves.leading)):
            return False
        opening = self.moves.leading[0]
        steps: list[Knobs] = self.moves.one_each(changes, self.best.knobs)
        steps = steps[: int(self.left() / self.cost()) - 4]
        heaps = list(accumulate(steps, or_))
        top = moved(self.best, opening)
        top = self._with_best_kernels(top) if opening["prepack"] == "on" else top
        self.prepare(heaps)
        if not (admitted := self.admit(opening, top.plus(heaps[-1] if heaps else {}))):
            return False
        steps.insert(0, {"winograd": "on"})
        steps = [step for step in steps if step.items() <= admitted.knobs.items()]
        kernels = admitted.without(*self.best.knobs, *(name for step in steps for name in step))
        steps = [kernels.knobs, *steps] if kernels.knobs else steps
        bare = Variant(self.best.knobs, admitted.layers)
        self.session.progress.stage(f"trying {', then '.join(map(format_knobs, steps))}")
        outcomes = self.race([bare.plus(heap) for heap in accumulate(steps, or_)])
        for index, (step, (start, new, _)) in enumerate(zip(steps, outcomes, strict=True)):
            old = outcomes[index - 1][1] if index else start
            if not (timing := steering(self.info, old, new)):
                self.reject(step, new.reason or f"the best so far {old.reason}")
                continue
            # The kernels mostly win, so a race too noisy to tell leaves them to the confirmation.
            undecided = not index and (timing.high or 0) > 1.15
            gain = self.gain(old, new, hopeful(timing, 0.95 if index else 0), self.speedup)
            if gain <= 0 and not undecided:
                self.reject(step, self.why_not(new, timing))
                continue
            self.earlier.insert(0, self.best)
            self.best, self.speedup = (
                bare.plus(self.best.knobs | step),
                self.speedup * timing.speedup,
            )
            for name in step if len(step) == 1 else ():
                self.credit(name, old, new, timing)
        return True

    def _try_all(self, changes: list[Knobs]) -> None:
        pending = [change for i, change in enumerate(changes) if change not in changes[:i]]
        while pending := [c for c in pending if active(c) and moved(self.best, c) != self.best]:
            count = self.affordable(pruning_time(self))
            if count < 1:
                break
            pending[:count] = self._round([(c, moved(self.best, c)) for c in pending[:count]])
        self.untried += map(active, pending)

    def _round(self, candidates: list[_Candidate], least: float = 0) -> list[Knobs]:
        """Adopt the best candidate that passes the gate. Returns the winners that may add to it."""
        if not candidates:
            return []
        names = ", ".join(format_knobs(active(change)) for change, _ in candidates)
        self.session.progress.stage(f"trying {names}")
        winners, retry, again = [], [], []
        outcomes = self.race([variant for _, variant in candidates], least=least)
        for (change, variant), (old, new, timing) in zip(candidates, outcomes, strict=True):
            if timing is None:
                raised = new.status != "ok" and active(change, process=False)
                repaired = self.admit(change, variant) if raised else None
                if repaired and repaired != variant and repaired.knobs != self.best.knobs:
                    retry.append((change, repaired))
                else:
                    self.reject(change, new.reason or f"the best so far {old.reason}")
            elif (gain := self.gain(old, new, hopeful(timing, 0.95), self.speedup)) > 0:
                winners.append(_Winner(gain, timing, change, variant))
            else:
                self.reject(change, self.why_not(new, timing))
        adopted: Knobs = {}
        for _, timing, change, variant in _ranked(winners):
            if change.keys() & adopted.keys():
                self.reject(change, f"{format_knobs(active(adopted))} gave more")
            elif adopted:
                again.append(change)
            elif (admitted := self.admit(change, variant)) == variant:
                self.earlier.insert(0, self.best)
                self.best, self.speedup, adopted = variant, self.speedup * timing.speedup, change
            elif admitted:
                retry.append((change, admitted))
        if retry and self.affordable() >= 1:
            # A repaired variant keeps what was adopted meanwhile, unless it is a rival to that.
            return again + self._round(
                [(c, v if c.keys() & adopted.keys() else moved(v, adopted)) for c, v in retry]
            )
        self.untried += [active(change) for change, _ in retry]
        return again

    def _price(self) -> None:
        """Time what the user has not allowed, so that the report can say what it would give."""
        cheap = [change for change in self.moves.forbidden if 5 * setup_time(change) < self.left()]
        if changes := cheap[: max(0, self.affordable(self.left() / 2))]:
            self.session.progress.stage("timing what is not allowed")
            outcomes = self.race([moved(self.best, change) for change in changes])
            for change, (old, new, timing) in zip(changes, outcomes, strict=True):
                if timing and self.goal.gain(old, new, timing, self.speedup) > 0:
                    entry = {"knobs": active(change), "allow": sorted(self.moves.needs(change))}
                    self.forbidden_gains.append(entry | {"saved": saving(old, new)} | vars(timing))
