"""Cuts a failing case down, by lowering its sizes and settings while it still fails."""

import copy
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from torchmedic.records.case import Case, is_tensor, tensors_of

# A number in a case: its container, its key there, and whether it is a tensor's size.
_Slot = tuple[Any, Any, bool]
# New values for some of the slots, by their place.
_Move = dict[int, int]


def _slots(case: Case) -> list[_Slot]:
    def walk(holder: Any) -> Iterator[_Slot]:
        for key, value in enumerate(holder) if isinstance(holder, list) else holder.items():
            if is_tensor(value):
                yield from ((value["shape"], dim, True) for dim in range(len(value["shape"])))
            elif isinstance(value, list):
                yield from walk(value)
            elif type(value) is int:
                yield holder, key, False

    return [slot for part in ("args", "kwargs", "init") for slot in walk(case.get(part, []))]


def _lower(value: int, least: int) -> list[int]:
    steps = (least, 1, 2, value // 4, value // 2, value * 3 // 4, value - 1)
    return sorted({step for step in steps if least <= step < value})


def _moves(case: Case) -> Iterator[_Move]:
    """Sizes are tied to each other in ways unknown here, so related ones move together."""
    slots = _slots(case)
    values = [holder[key] for holder, key, _ in slots]
    sizes = [place for place, slot in enumerate(slots) if slot[2] and values[place] > 1]
    for value in sorted({value for value in values if value > 0}, reverse=True):
        equal = [place for place, other in enumerate(values) if other == value]
        counts = {len(equal), 1, 2, 3} if value > 1 else {1}
        for count in sorted(counts, reverse=True):
            for places in combinations(equal, count):
                holder, _, is_size = slots[places[0]]
                least = int(count > 1 or is_size or holder is case.get("init"))
                yield from (dict.fromkeys(places, lower) for lower in _lower(value, least))
    # A count of groups or heads divides some sizes, and so does a size per group.
    for place, value in enumerate(values):
        multiples = [p for p in sizes if value > 1 and p != place and values[p] % value == 0]
        for count in (3, 2, 1):
            for places in combinations(multiples[:8], count):
                for kept in range(1, min(value, 3)):
                    yield {place: kept} | {p: values[p] // value * kept for p in places}


def _candidates(case: Case) -> Iterator[Case]:
    for move in _moves(case):
        smaller = copy.deepcopy(case)
        for place, (holder, key, _) in enumerate(_slots(smaller)):
            holder[key] = move.get(place, holder[key])
        yield smaller
    for place, value in enumerate(case["args"]):
        if is_tensor(value) and len(tensors_of(case)) > 1:
            yield case | {"args": [*case["args"][:place], None, *case["args"][place + 1 :]]}


def shrink(case: Case, fails: Callable[[Case], bool], go_on: Callable[[], bool]) -> list[Case]:
    """Ever smaller cases that fail, from `case` itself to the smallest that was found."""
    steps, tried = [case], {repr(case)}
    # After a success the scan resumes about where it was, since what did not help seldom will.
    start = 0
    while go_on():
        candidates = list(_candidates(steps[-1]))
        for place in [*range(start, len(candidates)), *range(min(start, len(candidates)))]:
            if not go_on():
                return steps
            if repr(candidates[place]) not in tried:
                tried.add(repr(candidates[place]))
                if fails(candidates[place]):
                    steps.append(candidates[place])
                    start = max(0, place - 6)
                    break
        else:
            break
    return steps
