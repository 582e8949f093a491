"""The doctor's search: likely winners first, each on top of the best so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torchmedic.catalog.knobs import active, all_knobs, get_knob
from torchmedic.core.records import Comparison, Knobs, Result, Variant, format_knobs
from torchmedic.engine.gate import Gate
from torchmedic.engine.goal import Goal, saving
from torchmedic.engine.race import MIN_ROUNDS, Schedule, race

# These knobs pay mostly together, so they are tried as whole combinations.
_OPENINGS: list[Knobs] = [
    {"layout": "channels_last", "prepack": "on", "fuse": "on"},
    {"layout": "channels_last"},
    {"prepack": "on", "fuse": "on"},
    {"layout": "blocked", "fuse": "on"},
    {"onednn": "off"},
]
_KERNEL_KNOBS = {name for opening in _OPENINGS for name in opening}
_BATCH = 5


class Search:
    """Improves `best` until the session's clock reads `deadline`."""

    def __init__(
        self, gate: Gate, goal: Goal, start: Variant, allow: Collection[str], deadline: float
    ) -> None:
        self.gate, self.session, self.facts = gate, gate.session, gate.facts
        self.goal, self.allow, self.deadline = goal, allow, deadline
        self.start = self.best = start
        # The speed-up of `best` so far: only an estimate, and never reported.
        self.speedup = 1.0
        self.rejected: list[dict[str, Any]] = []
        self.contributions: list[dict[str, Any]] = []
        self.forbidden_gains: list[dict[str, Any]] = []
        self.untried: list[Knobs] = []
        # Each variant that was once the best, latest first: fall-backs for the last gate.
        self.earlier: list[Variant] = []
        self._admitted = [start]
        self._overhead = self.session.launch_time

    def run(self, hints: Sequence[Knobs] = ()) -> Variant:
        """`hints` are changes that a diagnosis suggests, which go first."""
        proposals = self._proposals()
        allowed = [change for change in proposals if not self._needs(change)]
        # Which kernels there are depends on the dtype, so that is settled first.
        widen = [
            change for change in allowed if "dtype" in change and not self.gate.is_lossy(change)
        ]
        self._try_all(widen)
        self._open([change for change in allowed if change.keys() & _KERNEL_KNOBS])
        rest = [change for change in allowed if not change.keys() & _KERNEL_KNOBS]
        hinted = [change for change in hints if not self._needs(change)]
        self._try_all([change for change in (*hinted, *rest) if change not in widen])
        self._prune()
        self._price([change for change in proposals if self._needs(change)])
        return self.best

    def _proposals(self) -> list[Knobs]:
        knobs = sorted(all_knobs().values(), key=lambda knob: -knob.promise)
        free = [knob for knob in knobs if knob.in_recipes and knob.name not in self.start.knobs]
        return [{knob.name: value} for knob in free for value in knob.propose(self.facts)]

    def _needs(self, change: Knobs) -> set[str]:
        """The permissions that `change` needs and the user has not given."""
        needs = {get_knob(name).permission(value, self.facts) for name, value in change.items()}
        return {need for need in needs if need and need not in self.allow}

    def _left(self) -> float:
        return self.deadline - self.session.clock()

    def _least(self, count: int) -> float:
        """The shortest useful timing of `count` variants."""
        return count * MIN_ROUNDS * 2.5 * self.facts.latency / self.speedup

    def _race(self, variants: list[Variant]) -> list[tuple[Result, Result, Comparison | None]]:
        """Each of `variants` against the best so far."""
        session, count = self.session, len(variants) + 1
        seconds = min((session.settings.budget or 180) / 120 * count, self._left() / 3)
        schedule = Schedule("search", seconds, screen=True)
        if self.goal.weighs_memory:
            # A fork's resident memory is not a real process's, and growth needs many requests.
            requests, capped = session.settings.requests, self.goal.max_memory is not None
            schedule = replace(schedule, fresh=True, requests=requests, largest=capped)
        start = session.clock()
        old, *new = race(session, self.gate.workload, self.facts, [self.best, *variants], schedule)
        timed = sum(sum(map(sum, result.samples.get("blocks", []))) for result in (old, *new))
        self._overhead = min(self._overhead, (session.clock() - start - timed) / count)
        return [(old, result, session.run.comparison(result.id)) for result in new]

    def _affordable(self, reserve: float = 0) -> int:
        """How many candidates one more race has the time and the memory for."""
        each = self._overhead + self._least(1) + 0.3
        room = (self.session.settings.kill_memory or 2**62) // max(1, self.facts.rss)
        return min(_BATCH, max(1, room - 1), int((self._left() - reserve) / each) - 1)

    def _pruning_time(self) -> float:
        chosen = len(self._chosen())
        return (chosen + 1) * (self._overhead + self._least(1) + 0.5) if chosen > 1 else 0

    def _chosen(self) -> Knobs:
        return self.best.without(*self.start.knobs).knobs

    def _reject(self, knobs: Knobs, reason: str) -> None:
        if all(knobs != entry["knobs"] for entry in self.rejected):
            self.rejected.append({"knobs": knobs, "reason": reason})

    def _admit(self, variant: Variant, change: Knobs) -> Variant | None:
        """`variant` as the gate lets it pass on the first probes, or None."""
        rewrites = active(variant.knobs, process=False), variant.layers
        if any(rewrites == (active(v.knobs, process=False), v.layers) for v in self._admitted):
            return variant
        self.session.progress.stage(f"checking {format_knobs(change)}")
        judgement = self.gate.admit(variant, self.gate.probes[:2])
        if not judgement.passed:
            self._reject(change, judgement.reason)
            return None
        self._admitted.append(judgement.variant)
        return judgement.variant

    def _open(self, proposed: list[Knobs]) -> None:
        """The leading combinations meet the gate before the clock, so their faults are named."""
        candidates: list[tuple[Knobs, Variant]] = []
        patience = self.session.clock() + self._left() / 8
        for number, opening in enumerate(_OPENINGS):
            change = {name: value for name, value in opening.items() if {name: value} in proposed}
            if next(iter(opening)) not in change:
                continue
            variant: Variant | None = self.best.plus(change)
            if variant and (number == 0 or self.session.clock() < patience):
                variant = self._admit(variant, change)
            if variant and all(variant != other for _, other in candidates):
                candidates.append((variant.without(*self.best.knobs).knobs, variant))
        # Even a search that is short of time tries its likeliest winner.
        count = max(1, self._affordable())
        self.untried += [change for change, _ in candidates[count:]]
        self._round(candidates[:count], lambda change: None)

    def _try_all(self, changes: list[Knobs]) -> None:
        pending = [change for i, change in enumerate(changes) if change not in changes[:i]]
        while pending := [c for c in pending if self.best.plus(c) != self.best]:
            count = self._affordable(self._pruning_time())
            if count < 1:
                break
            batch, pending[:count] = pending[:count], []
            self._round([(c, self.best.plus(c)) for c in batch], lambda c: pending.insert(0, c))
        self.untried += pending

    def _round(
        self, candidates: list[tuple[Knobs, Variant]], again: Callable[[Knobs], None]
    ) -> None:
        """Adopt the best candidate that passes the gate. Other winners may add to it: `again`."""
        if not candidates:
            return
        names = ", ".join(format_knobs(change) for change, _ in candidates)
        self.session.progress.stage(f"trying {names}")
        winners, retry = [], []
        outcomes = self._race([variant for _, variant in candidates])
        for (change, variant), (old, new, timing) in zip(candidates, outcomes, strict=True):
            if timing and (gain := self.goal.gain(old, new, timing, self.speedup)) > 0:
                winners.append((gain, timing.speedup, change, variant))
            elif timing:
                self._reject(change, self._why_not(new, timing))
            elif new.status == "ok" or not active(change, process=False):
                self._reject(change, new.reason or f"the best so far {old.reason}")
            elif (repaired := self._admit(variant, change)) and repaired not in (
                variant,
                self.best,
            ):
                retry.append((change, repaired))
            else:
                self._reject(change, new.reason or "")
        adopted: Knobs = {}
        for _, speedup, change, variant in sorted(winners, key=lambda winner: -winner[0]):
            if not adopted:
                admitted = self._admit(variant, change)
                if admitted == variant:
                    self.earlier.insert(0, self.best)
                    self.best, self.speedup, adopted = variant, self.speedup * speedup, change
                elif admitted:
                    retry.append((change, admitted))
            elif change.keys() & adopted.keys() or change.keys() & _KERNEL_KNOBS:
                self._reject(change, f"{format_knobs(adopted)} gave more")
            else:
                again(change)
        if retry and self._affordable() >= 1:
            self._round([(c, v.plus(adopted | c)) for c, v in retry], again)
        else:
            self.untried += [change for change, _ in retry]

    def _why_not(self, result: Result, timing: Comparison) -> str:
        if not self.goal.fits(result):
            return "over --max-memory"
        if timing.verdict == "faster":
            return "needs more memory"
        slower = timing.verdict == "slower" or timing.speedup < 0.5
        return f"slower ({timing.speedup:.2f}x)" if slower else "no measurable gain"

    def _prune(self) -> None:
        """Take each knob out in turn, to see what it gives. One that gives nothing stays out."""
        while len(chosen := self._chosen()) > 1 and self._left() > -self._pruning_time() / 2:
            self.session.progress.stage("measuring what each knob gives")
            outcomes = self._race([self.best.without(name) for name in chosen])
            self.contributions, idle = [], []
            for name, (full, rest, timing) in zip(chosen, outcomes, strict=True):
                if timing is None:  # The others cannot do without it.
                    continue
                timing = timing.reversed()
                entry = {"knob": name, "saved": saving(rest, full)} | vars(timing)
                self.contributions.append(entry)
                if self.goal.gain(rest, full, timing, self.speedup / timing.speedup) <= 0:
                    idle.append((timing.speedup, name))
            if not idle:
                return
            # Only one at a time: two knobs that cure the same ill each look idle.
            speedup, name = min(idle)
            self._reject({name: chosen[name]}, "adds nothing measurable to the rest")
            self.best, self.speedup = self.best.without(name), self.speedup / speedup
            self.contributions = [entry for entry in self.contributions if entry["knob"] != name]
            if len(idle) == 1:
                return

    def _price(self, changes: list[Knobs]) -> None:
        """Time what the user has not allowed, so that the report can say what it would give."""
        changes = changes[: max(0, self._affordable(self._left() / 2))]
        if not changes:
            return
        self.session.progress.stage("timing what is not allowed")
        outcomes = self._race([self.best.plus(change) for change in changes])
        for change, (old, new, timing) in zip(changes, outcomes, strict=True):
            if timing and self.goal.gain(old, new, timing, self.speedup) > 0:
                entry = {"knobs": change, "allow": sorted(self._needs(change))}
                self.forbidden_gains.append(entry | {"saved": saving(old, new)} | vars(timing))
