"""The changes that the doctor's search may make, in the order of their promise."""

from collections.abc import Collection

from torchmedic.catalog.knobs import active, all_knobs, get_knob
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.records import Knobs, Variant

# These choose the kernels, and pay mostly together, so they are tried as whole combinations.
_KERNEL_KNOBS = ("layout", "prepack", "fuse", "winograd", "onednn", "runtime")
# Only for varying shapes, where weights that are packed for one size may lose at another.
_UNPACKED: Knobs = {"layout": "channels_last", "fuse": "on"}
_LEADING: list[Knobs] = [
    {"layout": "channels_last", "prepack": "on", "fuse": "on"},
    _UNPACKED,
    {"layout": "channels_last"},
]
_OTHERS: list[Knobs] = [
    {"prepack": "on", "fuse": "on"},
    {"layout": "blocked", "fuse": "on"},
    {"onednn": "off"},
]


def instead(combination: Knobs) -> Knobs:
    """The change that sets `combination` and clears every other choice of kernels."""
    cleared = {name: get_knob(name).default or "" for name in _KERNEL_KNOBS}
    if "runtime" in combination:  # It manages its own memory, and OpenVINO aborts under tcmalloc.
        cleared |= {"tile": "off", "allocator": "system"}
    return cleared | combination


def moved(variant: Variant, change: Knobs) -> Variant:
    defaults = [name for name, value in change.items() if value == get_knob(name).default]
    return variant.plus(change).without(*defaults)


def setup_time(knobs: Knobs) -> float:
    return sum(get_knob(name).setup_time(value) for name, value in knobs.items())


class Moves:
    """`first` decides which kernels exist; then come `leading`, `likely` and `unlikely`."""

    def __init__(self, info: ModelInfo, fixed: Knobs, allow: Collection[str]) -> None:
        self.info, self.allow = info, allow
        knobs = sorted(all_knobs().values(), key=lambda knob: -knob.promise)
        free = [knob for knob in knobs if knob.in_recipes and knob.name not in fixed]
        proposed = [{knob.name: value} for knob in free for value in knob.propose(info)]

        def suited(combinations: list[Knobs]) -> list[Knobs]:
            parts = [{k: v for k, v in c.items() if {k: v} in proposed} for c in combinations]
            return [instead(part) for part in parts if part]

        singles = [instead(change) if "runtime" in change else change for change in proposed]
        self.forbidden = [change for change in singles if self.needs(change)]
        allowed = [change for change in singles if not self.needs(change)]
        self.first = [c for c in allowed if "dtype" in c and not _permissions(c, info)]
        self.leading = suited([c for c in _LEADING if info.varying or c != _UNPACKED])
        self.leading += [change for change in allowed if "runtime" in change]
        rest = [c for c in allowed if c not in self.first and not c.keys() & set(_KERNEL_KNOBS)]
        # A knob's later values, such as a third allocator, seldom beat its first two.
        self.likely = [
            change
            for i, change in enumerate(rest)
            if get_knob(next(iter(change))).promise > 0
            and sum(earlier.keys() == change.keys() for earlier in rest[:i]) < 2
        ]
        others = [change for change in suited(_OTHERS) if change not in self.leading]
        self.unlikely = [change for change in rest if change not in self.likely] + others

    def one_each(self, changes: list[Knobs], taken: Collection[str]) -> list[Knobs]:
        """The first of `changes` for each knob, except what is lossy or moves the threads."""
        steps, seen = [], {"threads", *taken}
        for change in map(active, changes):
            if change and not change.keys() & seen and not _permissions(change, self.info):
                steps.append(change)
                seen.update(change)
        return steps

    def needs(self, change: Knobs) -> set[str]:
        """The permissions that `change` needs and the user has not given."""
        return _permissions(change, self.info) - set(self.allow)


def _permissions(change: Knobs, info: ModelInfo) -> set[str]:
    needs = (get_knob(name).permission(value, info) for name, value in change.items())
    return set(filter(None, needs))
