"""The search space: the changes that the doctor may try, in the order of their promise."""

from collections.abc import Collection, Iterable, Sequence

from torchmedic.catalog.knobs import Group, active, all_knobs, get_knob, suits_training
from torchmedic.engine.score.exceptions import with_exceptions
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Knobs, Value, Variant

# A knob's later values, such as a third allocator, seldom beat its first two.
_LIKELY_VALUES = 2


def _conflict(one: tuple[str, Value], other: tuple[str, Value]) -> bool:
    """Whether either knob's value names the other knob, or its group."""
    for (name, value), (rival, _) in ((one, other), (other, one)):
        if name != rival and {rival, get_knob(rival).group} & set(get_knob(name).conflicts(value)):
            return True
    return False


def compatible(knobs: Knobs, change: Knobs) -> Knobs:
    """Those of `knobs` that can stay beside `change`."""
    return {
        name: value
        for name, value in knobs.items()
        if not any(_conflict((name, value), new) for new in active(change).items())
    }


def changed(variant: Variant, change: Knobs) -> Variant:
    """`variant` with `change`. A default value in `change` takes that knob out."""
    if any(get_knob(name).precisions for name in change):
        variant = with_exceptions(variant, {})  # They were chosen for another value.
    return Variant(active(compatible(variant.knobs, change) | change), variant.layers)


def undoing(names: Iterable[str]) -> Knobs:
    """The change that takes these knobs out."""
    defaults = {name: get_knob(name).default for name in names}
    return {name: value for name, value in defaults.items() if value is not None}


def groups(change: Knobs) -> set[Group]:
    return {get_knob(name).group for name in active(change)}


def setup_time(knobs: Knobs) -> float:
    return sum(get_knob(name).setup_time(value) for name, value in knobs.items())


def _distinct(changes: Iterable[Knobs]) -> list[Knobs]:
    return list({tuple(sorted(change.items())): change for change in changes}.values())


class SearchSpace:
    """`fixed` are the knob values that every variant keeps. `allow` are the user's permissions."""

    def __init__(self, info: ModelInfo, fixed: Knobs, allow: Collection[str]) -> None:
        self.info, self.fixed, self.allow = info, fixed, set(allow)
        knobs = sorted(all_knobs().values(), key=lambda knob: -knob.promise)
        self._likely: list[Knobs] = []
        self._unlikely: list[Knobs] = []
        for knob in (knob for knob in knobs if knob.in_recipes):
            for place, value in enumerate(knob.propose(info)):
                likely = knob.promise > 0 and place < _LIKELY_VALUES
                change = knob.requires(info) | {knob.name: value}
                (self._likely if likely else self._unlikely).append(change)
        self._hinted: list[Knobs] = []
        self._urgent: list[Knobs] = []
        # Another model of the same program may have settled the settings of the process.
        self.process_settled = False

    def add_hints(self, hints: Sequence[Knobs], urgent: Sequence[Knobs]) -> None:
        """The changes that a diagnosis proposes. `urgent` ones would cure most of the time."""
        self._hinted, self._urgent = list(hints), list(urgent)

    def permissions(self, change: Knobs) -> set[str]:
        needed = (get_knob(name).permission(value, self.info) for name, value in change.items())
        return {permission for permission in needed if permission}

    def _changes(self) -> list[Knobs]:
        return [
            change
            for change in _distinct([*self._hinted, *self._likely, *self._unlikely])
            if not change.keys() & self.fixed.keys()
            and compatible(self.fixed, change) == self.fixed
            and not (self.process_settled and active(change, process=True))
            and (not self.info.train or suits_training(change))
        ]

    def likely_stages(self, memory_first: bool) -> list[list[Knobs]]:
        """The promising changes that need no permission. Each stage builds on the one before."""
        layers = [change for change in self.exact() if groups(change) == {"layers"}]
        others = [change for change in self.exact() if change not in layers]
        early: set[Group] = {"storage", "memory"} if memory_first else {"storage"}
        first = [change for change in others if groups(change) & early or change in self._urgent]
        promising = [change for change in others if change in (*self._hinted, *self._likely)]
        later = [change for change in promising if change not in first]
        return [first, self._combination(layers), later]

    def exact(self) -> list[Knobs]:
        """Every change that needs no permission.

        A knob that rewrites layers is here by itself, for where the combination loses.
        """
        return [change for change in self._changes() if not self.permissions(change)]

    def _combination(self, layers: list[Knobs]) -> list[Knobs]:
        """The likeliest value of every knob that rewrites layers, as one change."""
        combination: Knobs = {}
        proposed = [change for change in (*self._likely, *self._unlikely) if change in layers]
        for change in (*proposed, *layers):
            if compatible(combination, change) == combination:
                combination = change | combination
        return [active(combination)] if combination else []

    def _needing_permission(self) -> list[Knobs]:
        """What needs no set-up comes first, so a runtime never leaves it without time."""
        changes = [change for change in self._changes() if self.permissions(change)]
        return sorted(changes, key=setup_time)

    def permitted(self) -> list[Knobs]:
        """A change that loses precision is tried on torch's layers, and again on each runtime."""
        allowed = [c for c in self._needing_permission() if self.permissions(c) <= self.allow]
        runtimes = [change for change in allowed if "runtime" in groups(change)]
        lossy = [change for change in allowed if groups(change) == {"storage"}]
        exact_again = undoing(name for change in lossy for name in change)
        singles = [exact_again | change if change in runtimes else change for change in allowed]
        return singles + [runtime | change for runtime in runtimes for change in lossy]

    def lossy(self) -> list[Knobs]:
        """The permitted changes that lose precision, and need no other permission."""
        return [change for change in self.permitted() if self.permissions(change) == {"lossy"}]

    def forbidden(self) -> list[Knobs]:
        return [c for c in self._needing_permission() if not self.permissions(c) <= self.allow]

    def complexity(self, variant: Variant) -> tuple[int, int]:
        """Of two variants that tie, the one that is lower in this wins."""
        return len(self.permissions(variant.knobs)), len(variant.knobs)
