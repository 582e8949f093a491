"""The doctor's search: likely winners first, each on top of the best so far."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from operator import or_
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.core import stats
from torchmedic.core.records import Comparison, Knobs, Result, Variant, format_knobs
from torchmedic.engine.gate import Gate
from torchmedic.engine.goal import Goal, saving
from torchmedic.engine.moves import Moves, moved, setup_time
from torchmedic.engine.process import Failure
from torchmedic.engine.race import PATIENCE, Schedule, least_seconds, race

_BATCH = 5
# After the search, a winner is set up for the last gate, the memory pass and five launch pairs.
_LATER_SETUPS = 7
# With time for fewer workers' races than this, knobs cannot be both added and taken out singly.
_ROOMY = 22

_Candidate = tuple[Knobs, Variant]


def _hopeful(timing: Comparison, least: float) -> Comparison:
    """`timing`, called faster on weaker evidence. It only steers: the confirmation decides."""
    # With a few requests of very different sizes, even a large gain has a wide interval.
    likely = timing.speedup > 1.15 or (timing.speedup > 1.03 and (timing.low or 0) > least)
    return replace(timing, verdict="faster") if likely else timing


class Search:
    """Improves `best` until the session's clock reads `deadline`."""

    def __init__(
        self, gate: Gate, goal: Goal, start: Variant, allow: Collection[str], deadline: float
    ) -> None:
        self.gate, self.session, self.facts = gate, gate.session, gate.facts
        self.goal, self.deadline = goal, deadline
        self.moves = Moves(self.facts, start.knobs, allow)
        self.start = self.best = start
        # The speed-up of `best` so far: only an estimate, and never reported.
        self.speedup = 1.0
        self.rejected: list[dict[str, Any]] = []
        self._gains: dict[str, dict[str, Any]] = {}
        self.forbidden_gains: list[dict[str, Any]] = []
        self.untried: list[Knobs] = []
        # Each variant that was once the best, latest first: fall-backs for the last gate.
        self.earlier: list[Variant] = []
        self._admitted = [start]
        # The seconds that one more worker adds to a race, apart from its blocks.
        self._overhead = min(self.session.launch_time / 2, self.facts.build_time + 1)

    def run(self, hints: Sequence[Knobs] = (), urgent: Sequence[Knobs] = ()) -> Variant:
        """`hints` are changes that a diagnosis suggests, which go first; `urgent` ones, before
        the kernels too.
        """
        rest = [*(hint for hint in hints if not self.moves.needs(hint)), *self.moves.likely]
        hurried = not self.goal.weighs_memory and self._left() < _ROOMY * self._cost()
        first = [*self.moves.first, *(c for c in rest if "weights" in c or c in urgent)]
        if hints and self.goal.name == "memory":
            # Caches and allocators decide growth, and replays are too slow for them to wait.
            first += [c for i, c in enumerate(rest) if c not in (*first, *rest[:i])][:_BATCH]
        self._try_all(first)
        rest = [change for change in rest if change not in first]
        if (
            hurried
            and self._affordable() > 2
            and self._climb([c for c in self.moves.likely if c in rest] + rest)
        ):
            together = [name for name in self._chosen() if name not in self._gains]
            self._prune(together if self._affordable() >= len(together) else [])
            self.untried += map(active, self.moves.leading[1:])
            self._try_all([c for c in rest if all(c != r["knobs"] for r in self.rejected)])
        else:
            self._open(rest)
            self._try_all(rest)
            self._prune(list(self._chosen()))
        pruned = self.best
        self._try_all([change for change in self.moves.unlikely if change not in rest + first])
        if self.best != pruned:
            self._prune(list(self._chosen()))
        self._price()
        self.rejected[:] = [
            r for r in self.rejected if not r["knobs"].items() <= self.best.knobs.items()
        ]
        settled = [entry["knobs"] for entry in self.rejected]
        self.untried = [
            c for c in self.untried if c not in settled and not c.items() <= self.best.knobs.items()
        ]
        return self.best

    def _left(self) -> float:
        return self.deadline - self.session.clock() - _LATER_SETUPS * setup_time(self.best.knobs)

    def _cost(self) -> float:
        """The least time that one worker in a race takes."""
        timing = max(0.5, 1.25 * least_seconds(self.facts) / self.speedup)
        return self._overhead + setup_time(self.best.knobs) + timing

    def _affordable(self, reserve: float = 0) -> int:
        """How many candidates one more race has the time and the memory for."""
        room = (self.session.settings.kill_memory or 2**62) // max(1, self.facts.rss)
        return min(_BATCH, max(1, room - 1), int((self._left() - reserve) / self._cost()) - 1)

    def _chosen(self) -> Knobs:
        return self.best.without(*self.start.knobs).knobs

    def _pruning_time(self) -> float:
        chosen = len(self._chosen())
        return 1.5 * (chosen + 1) * self._cost() if chosen > 1 else 0

    def _race(
        self, variants: list[Variant], share: float = 0.3, least: float = 0
    ) -> list[tuple[Result, Result, Comparison | None]]:
        """Each of `variants` against the best so far, in at most `share` of the time left."""
        session, count = self.session, len(variants) + 1
        seconds = min((session.settings.budget or 0) / 180 * count, share * self._left() / PATIENCE)
        seconds = max(seconds, least)
        schedule = Schedule("search", seconds, screen=True)
        if self.goal.weighs_memory:
            # A fork's resident memory is not a real process's, and growth needs many requests.
            requests, capped = session.settings.requests, self.goal.max_memory is not None
            schedule = Schedule("search", PATIENCE * seconds, 1, True, requests, True, capped)
        start = session.clock()
        old, *new = race(session, self.gate.workload, self.facts, [self.best, *variants], schedule)
        if schedule.fresh:
            timed = sum(sum(map(sum, result.samples.get("blocks", []))) for result in (old, *new))
            self._overhead = (session.clock() - start - timed) / count
        return [(old, result, session.run.comparison(result.id)) for result in new]

    def _prepare(self, changes: list[Knobs]) -> None:
        """Start the imports that these will need, on a spare core while the gate runs."""
        self.session.launcher.prepare([self.best.plus(change).knobs for change in changes])

    def _reject(self, change: Knobs, reason: str) -> None:
        if all(active(change) != entry["knobs"] for entry in self.rejected):
            self.rejected.append({"knobs": active(change), "reason": reason})

    def _admit(self, change: Knobs, variant: Variant) -> Variant | None:
        """`variant` as the gate lets it pass on the first probes, or None."""
        rewrites = active(variant.knobs, process=False), variant.layers
        if any(rewrites == (active(v.knobs, process=False), v.layers) for v in self._admitted):
            return variant
        self.session.progress.stage(f"checking {format_knobs(active(change))}")
        judgement = self.gate.admit(variant, self.gate.probes[:2])
        if not judgement.passed:
            self._reject(change, judgement.reason)
            return None
        self._admitted.append(judgement.variant)
        return judgement.variant

    def _with_best_kernels(self, variant: Variant) -> Variant:
        self.session.progress.stage("choosing a kernel for each layer")
        with suppress(Failure), self.session.worker(variant.knobs) as process:
            self.session.call(process, "variant.build", workload=vars(self.gate.workload))
            seconds = self._left() / 12
            hints = self.session.call(
                process, "kernel_choice.choose", seconds=seconds, **vars(variant)
            )
            grows = any(hint["kernel"].startswith("winograd") for hint in hints.values())
            return variant.with_layers(hints).plus({"winograd": "on"} if grows else {})
        return variant

    def _open(self, later: list[Knobs]) -> None:
        """The leading combinations meet the gate before the clock, so that faults are named."""
        candidates: list[_Candidate] = []
        patience = self.session.clock() + self._left() / 5
        for change in self.moves.leading:
            variant = moved(self.best, change)
            if (_LATER_SETUPS + 3) * setup_time(change) > max(0, self._left()):
                self.untried.append(active(change))
                continue
            tries = [variant]
            if change["prepack"] == "on" and self._affordable() > 1:
                tuned = self._with_best_kernels(variant)
                # Winograd's weights are larger, so where memory counts it must earn its place.
                tries = [tuned, variant] if self.goal.weighs_memory else [tuned]
                self._prepare([] if self.goal.weighs_memory else later[:_BATCH])
            for tried in tries:
                early = not candidates or (
                    self.session.clock() < patience and not setup_time(change)
                )
                admitted = self._admit(change, tried) if early else tried
                if admitted and admitted.knobs == self.best.knobs:
                    continue
                if admitted and all(admitted != other for _, other in candidates):
                    own = {
                        name: admitted.knobs.get(name, "off")
                        for name in ("prepack", "fuse", "winograd")
                    }
                    candidates.append((change | own, admitted))
        # Even a search that is short of time tries its likeliest winner.
        count = max(1, self._affordable())
        self.untried += [active(change) for change, _ in candidates[count:]]
        self._round(candidates[:count])

    def _climb(self, changes: list[Knobs]) -> bool:
        """One race for a slow model, in which each variant adds a change to the one before it.

        Of two changes that cure the same ill, the first is thus kept. False if none could race.
        """
        if not self.moves.leading or any(map(setup_time, self.moves.leading)):
            return False
        opening = self.moves.leading[0]
        steps: list[Knobs] = self.moves.one_each(changes, self.best.knobs)
        steps = steps[: int(self._left() / self._cost()) - 4]
        heaps = list(accumulate(steps, or_))
        top = moved(self.best, opening)
        top = self._with_best_kernels(top) if opening["prepack"] == "on" else top
        self._prepare(heaps)
        if not (admitted := self._admit(opening, top.plus(heaps[-1] if heaps else {}))):
            return False
        steps = [
            step for step in [{"winograd": "on"}, *steps] if step.items() <= admitted.knobs.items()
        ]
        kernels = admitted.without(*self.best.knobs, *(name for step in steps for name in step))
        steps = [kernels.knobs, *steps] if kernels.knobs else steps
        bare = Variant(self.best.knobs, admitted.layers)
        self.session.progress.stage(f"trying {', then '.join(map(format_knobs, steps))}")
        outcomes = self._race([bare.plus(heap) for heap in accumulate(steps, or_)])
        for index, (step, (start, new, _)) in enumerate(zip(steps, outcomes, strict=True)):
            old = outcomes[index - 1][1] if index else start
            if new.status != "ok" or old.status != "ok":
                self._reject(step, new.reason or f"the best so far {old.reason}")
                continue
            pairs = list(zip(old.samples["blocks"][0], new.samples["blocks"][0], strict=False))
            timing = stats.compare(old.id, new.id, pairs)
            if self.goal.gain(old, new, _hopeful(timing, 0.95 if index else 0), self.speedup) <= 0:
                self._reject(step, self._why_not(new, timing))
                continue
            self.earlier.insert(0, self.best)
            self.best, self.speedup = (
                bare.plus(self.best.knobs | step),
                self.speedup * timing.speedup,
            )
            for name in step if len(step) == 1 else ():
                self._gains[name] = {"knob": name, "saved": saving(old, new)} | vars(timing)
        return True

    def _try_all(self, changes: list[Knobs]) -> None:
        pending = [change for i, change in enumerate(changes) if change not in changes[:i]]
        while pending := [c for c in pending if active(c) and moved(self.best, c) != self.best]:
            count = self._affordable(self._pruning_time())
            if count < 1:
                break
            pending[:count] = self._round([(c, moved(self.best, c)) for c in pending[:count]])
        self.untried += map(active, pending)

    def _round(self, candidates: list[_Candidate]) -> list[Knobs]:
        """Adopt the best candidate that passes the gate. Returns the winners that may add to it."""
        if not candidates:
            return []
        names = ", ".join(format_knobs(active(change)) for change, _ in candidates)
        self.session.progress.stage(f"trying {names}")
        winners, retry, again = [], [], []
        outcomes = self._race([variant for _, variant in candidates])
        for (change, variant), (old, new, timing) in zip(candidates, outcomes, strict=True):
            if timing is None:
                raised = new.status != "ok" and active(change, process=False)
                repaired = self._admit(change, variant) if raised else None
                if repaired and repaired != variant and repaired.knobs != self.best.knobs:
                    retry.append((change, repaired))
                else:
                    self._reject(change, new.reason or f"the best so far {old.reason}")
            elif (gain := self.goal.gain(old, new, _hopeful(timing, 0.95), self.speedup)) > 0:
                winners.append((gain, timing.speedup, change, variant))
            else:
                self._reject(change, self._why_not(new, timing))
        adopted: Knobs = {}
        for _, speedup, change, variant in sorted(winners, key=lambda winner: -winner[0]):
            if change.keys() & adopted.keys():
                self._reject(change, f"{format_knobs(active(adopted))} gave more")
            elif adopted:
                again.append(change)
            elif (admitted := self._admit(change, variant)) == variant:
                self.earlier.insert(0, self.best)
                self.best, self.speedup, adopted = variant, self.speedup * speedup, change
            elif admitted:
                retry.append((change, admitted))
        if retry and self._affordable() >= 1:
            # A repaired variant keeps what was adopted meanwhile, unless it is a rival to that.
            return again + self._round(
                [(c, v if c.keys() & adopted.keys() else moved(v, adopted)) for c, v in retry]
            )
        self.untried += [active(change) for change, _ in retry]
        return again

    def _why_not(self, result: Result, timing: Comparison) -> str:
        if not self.goal.fits(result):
            return self.goal.breach(result)
        if timing.verdict == "faster":
            return "needs more memory"
        slower = timing.verdict == "slower" or timing.speedup < 0.5
        return f"slower ({timing.speedup:.2f}x)" if slower else "no measurable gain"

    def _weigh(self, names: list[str]) -> list[tuple[float, str]]:
        """Race the best without each of `names`. Returns the idle ones, least gain first."""
        self.session.progress.stage("measuring what each knob gives")
        least, idle = (self.session.settings.budget or 0) / 60, []
        outcomes = self._race([self.best.without(name) for name in names], 0.5, least)
        for name, (full, rest, timing) in zip(names, outcomes, strict=True):
            if timing:  # Without one, the others cannot do without this knob.
                timing = timing.reversed()
                self._gains[name] = {"knob": name, "saved": saving(rest, full)} | vars(timing)
                headroom = self.speedup / timing.speedup
                if self.goal.gain(rest, full, _hopeful(timing, 1), headroom) <= 0:
                    idle.append((timing.speedup, name))
        return sorted(idle)

    def _prune(self, names: list[str]) -> None:
        """Take each knob out in turn, to see what it gives. One that gives nothing stays out."""
        if not names or len(self._chosen()) < 2 or self._left() < -self._pruning_time() / 3:
            return
        idle = self._weigh(names)
        # A gain that noise may have hidden gets one more race, with fewer others in it.
        if idle and idle[0][0] > 1.03 and self._left() > 0:
            idle = self._weigh([name for _, name in idle])
        while idle and len(self._chosen()) > 1:
            speedup, name = idle.pop(0)
            self._reject({name: self.best.knobs[name]}, "adds nothing measurable to the rest")
            self.best, self.speedup = self.best.without(name), self.speedup / speedup
            # Two knobs that cure the same ill each look idle, so the others are weighed again.
            if idle and len(self._chosen()) > 1 and self._left() > len(idle) * self._cost() / 2:
                idle = self._weigh([name for _, name in idle])

    @property
    def contributions(self) -> list[dict[str, Any]]:
        return [entry for name, entry in self._gains.items() if name in self.best.knobs]

    def _price(self) -> None:
        """Time what the user has not allowed, so that the report can say what it would give."""
        cheap = [change for change in self.moves.forbidden if 5 * setup_time(change) < self._left()]
        if changes := cheap[: max(0, self._affordable(self._left() / 2))]:
            self.session.progress.stage("timing what is not allowed")
            outcomes = self._race([moved(self.best, change) for change in changes])
            for change, (old, new, timing) in zip(changes, outcomes, strict=True):
                if timing and self.goal.gain(old, new, timing, self.speedup) > 0:
                    entry = {"knobs": active(change), "allow": sorted(self.moves.needs(change))}
                    self.forbidden_gains.append(entry | {"saved": saving(old, new)} | vars(timing))
