"""The search space: the changes that the doctor may try, in the order of their promise."""

from collections.abc import Collection, Iterable, Sequence

from torchmedic.catalog.knobs import active, all_knobs, get_knob, suits_training
from torchmedic.catalog.knobs.graph import DEFAULTS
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


def setup_time(knobs: Knobs) -> float:
    return sum(get_knob(name).setup_time(value) for name, value in knobs.items())


def _in_group(change: Knobs, group: str) -> bool:
    return any(get_knob(name).group == group for name in change)


def _distinct(changes: Iterable[Knobs]) -> list[Knobs]:
    return list({tuple(sorted(change.items())): change for change in changes}.values())


class SearchSpace:
    """`fixed` are the knob values that every variant keeps. `allow` are the user's permissions."""

    def __init__(self, info: ModelInfo, fixed: Knobs, allow: Collection[str]) -> None:
        self.info, self.fixed, self.allow = info, fixed, set(allow)
        self._likely: list[Knobs] = []
        self._unlikely: list[Knobs] = []
        for knob in sorted(all_knobs().values(), key=lambda knob: -knob.promise):
            for place, value in enumerate(knob.propose(info)):
                likely = knob.promise > 0 and place < _LIKELY_VALUES
                (self._likely if likely else self._unlikely).append({knob.name: value})
        # The changes that a diagnosis proposes.
        self.hints: Sequence[Knobs] = ()
        # Another model of the same program may have settled the settings of the process.
        self.process_settled = False

    def permissions(self, change: Knobs) -> set[str]:
        needed = (get_knob(name).permission(value, self.info) for name, value in change.items())
        return {permission for permission in needed if permission}

    def _possible(self, changes: Iterable[Knobs]) -> list[Knobs]:
        return [
            change
            for change in _distinct(changes)
            if not change.keys() & self.fixed.keys()
            and compatible(self.fixed, change) == self.fixed
            and not (self.process_settled and active(change, process=True))
            and (not self.info.train or suits_training(change))
        ]

    def defaults(self) -> list[Knobs]:
        """What `run` does without a recipe, unless the model trains."""
        return self._possible([DEFAULTS])

    def exact(self, thorough: bool) -> list[Knobs]:
        """The other changes that need no permission; the unlikely ones only if `thorough`."""
        changes = self._possible([*self.hints, *self._likely, *(self._unlikely * thorough)])
        return [each for each in changes if each != DEFAULTS and not self.permissions(each)]

    def _needing_permission(self) -> list[Knobs]:
        """What needs no set-up comes first, so a runtime never leaves it without time."""
        changes = self._possible([*self.hints, *self._likely, *self._unlikely])
        return sorted(filter(self.permissions, changes), key=setup_time)

    def permitted(self) -> list[Knobs]:
        """A narrower float type is tried by itself, and again on each runtime."""
        allowed = [c for c in self._needing_permission() if self.permissions(c) <= self.allow]
        runtimes = [change for change in allowed if _in_group(change, "runtime")]
        types = [change for change in allowed if _in_group(change, "storage")]
        exact_again = {name: get_knob(name).default or "" for change in types for name in change}
        singles = [exact_again | change if change in runtimes else change for change in allowed]
        return singles + [runtime | change for runtime in runtimes for change in types]

    def lossy(self) -> list[Knobs]:
        """The permitted changes that lose precision, and need no other permission."""
        return [change for change in self.permitted() if self.permissions(change) == {"lossy"}]

    def forbidden(self) -> list[Knobs]:
        return [c for c in self._needing_permission() if not self.permissions(c) <= self.allow]

    def complexity(self, variant: Variant) -> tuple[int, int]:
        """Of two variants that tie, the one that is lower in this wins."""
        return len(self.permissions(variant.knobs)), len(variant.knobs)
