"""Which positions of an output are padding, as trials of the model show. In doubt, none is.

A name does not tell: `padding_mask` marks the padding for some models, and the rest for others.
"""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import Flat, difference, floor, is_discrete
from torchmedic.worker.call import Call
from torchmedic.worker.load.padding import padded_inputs
from torchmedic.worker.repeatable import run_once

# For each output that follows an input, the value by which that input marks padding.
_Marks = dict[str, int]
# By a model's method and the name of its input. The trials take up to six calls.
_known: WeakKeyDictionary[nn.Module, dict[tuple[str, str], _Marks]] = WeakKeyDictionary()


def output_masks(
    output: Flat, model: nn.Module, call: Call, padding_id: int | None
) -> dict[str, Tensor]:
    """By path, a tensor that is True at the padding, and broadcasts to that output."""
    masks, known = {}, _known.setdefault(model, {})
    for name, marker, is_mask in [] if call.generates else padded_inputs(model, call, padding_id):
        following = {path: value for path, value in output if _follows(value, marker)}
        if following and (call.method, name) not in known:
            known[call.method, name] = {}
            with suppress(Exception):  # The model may refuse a trial's input.
                trials = _Trials(model, call, marker)
                known[call.method, name] = trials.of_mask() if is_mask else trials.of_id(padding_id)
        for path, value in following.items():
            if (mark := known[call.method, name].get(path)) is not None:
                padding = marker == mark
                if not is_mask:  # Only a run at the end, since the id may also end a text.
                    padding = padding.flip(-1).cummin(-1).values.flip(-1)
                masks[path] = _spread(padding, value)
    return masks


def _follows(value: object, marker: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[: marker.dim()] == marker.shape


def _spread(positions: Tensor, over: Tensor) -> Tensor:
    return positions.reshape(*positions.shape, *[1] * (over.dim() - positions.dim()))


def _same(one: Tensor, other: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Two calls of one shape round alike, so only those of two shapes need their `dtype`."""
    allowed = 0 if is_discrete(one) else floor(dtype)
    return not difference([("", one)], [("", other)], allowed).exceeds(allowed)


def _disturbed(values: Tensor) -> Tensor:
    if is_discrete(values):
        return ((values + 1) % (values.max() + 1)).to(values.dtype)
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    return (values + noise * (values.abs().max() + 1)).to(values.dtype)


class _Trials:
    """They mark one half of each sample, so that every call of a model gives the same verdict."""

    def __init__(self, model: nn.Module, call: Call, marker: Tensor) -> None:
        self._model, self._call, self._marker = model, call, marker
        self._half = marker.shape[-1] // 2
        self._first = (torch.arange(marker.shape[-1]) < self._half).expand_as(marker)

    def _run(self, marker: Tensor, change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """With `marker`, and with `change` made to each other input that follows it."""

        def replace(tensor: Tensor) -> Tensor:
            if tensor is self._marker:
                return marker.to(tensor.dtype)
            return change(tensor) if _follows(tensor, self._marker) else tensor

        with torch.inference_mode():
            values = run_once(self._model, self._call.copy(replace))[1]
        return {path: value for path, value in values if isinstance(value, Tensor)}

    def of_mask(self) -> _Marks:
        """The one value that hides its positions from the others, at either end of a sample."""
        verdicts: dict[str, set[int]] = {}
        for mask in self._first, ~self._first:
            before = self._run(mask, lambda tensor: tensor)
            after = [self._disturb(mask, mask == mark) for mark in (0, 1)]
            for path, old in before.items():
                if _follows(old, mask):
                    hiding = _hiding_marks(mask, old, [each[path] for each in after])
                    verdicts[path] = verdicts.get(path, hiding) & hiding
        return {path: marks.pop() for path, marks in verdicts.items() if len(marks) == 1}

    def _disturb(self, mask: Tensor, where: Tensor) -> dict[str, Tensor]:
        return self._run(mask, lambda old: torch.where(_spread(where, old), _disturbed(old), old))

    def of_id(self, padding_id: int | None) -> _Marks:
        """The id is padding if a text with it at its end gives what it gives without."""
        assert padding_id is not None

        def cut(tensor: Tensor) -> Tensor:
            return tensor.narrow(self._marker.dim() - 1, 0, self._half)

        padded = self._run(self._marker.masked_fill(~self._first, padding_id), lambda same: same)
        short = self._run(cut(self._marker), cut)
        return {
            path: padding_id
            for path, value in padded.items()
            if _follows(value, self._marker) and _same(cut(value), short[path], value.dtype)
        }


def _hiding_marks(mask: Tensor, before: Tensor, after: list[Tensor]) -> set[int]:
    """`after` has the output for each mark, once the inputs with that mark were disturbed."""

    def moves(disturbed: int, watched: int) -> bool:
        return not _same(after[disturbed][mask == watched], before[mask == watched])

    # What follows only the other positions is an answer, such as a forecast or a class's score.
    return {
        mark
        for mark in (0, 1)
        if not moves(mark, 1 - mark) and (moves(mark, mark) or not moves(1 - mark, mark))
    }
