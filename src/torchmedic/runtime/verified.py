"""The inputs that a recipe was verified on."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from torchmedic.runtime.structure import dtype_name
from torchmedic.workloads.shapes import parse_input

# Groups of (input, dimension) whose sizes were equal in every verified call.
Tied = Sequence[Sequence[Sequence[int]]]


class VerifiedInputs:
    def __init__(self, inputs: Sequence[str], tied: Tied) -> None:
        self.specs = [parse_input(text) for text in inputs]
        self.tied = tied
        self.has_warned = False
        self._last_checked: list[Any] = []

    def admit(self, inputs: Sequence[Any]) -> bool:
        """Whether these, one for each spec and in their order, are tensors that were verified."""
        if not all(self._fits(value, index) for index, value in enumerate(inputs)):
            return False
        return self._keeps_ties(dict(enumerate(inputs)))

    def _keeps_ties(self, inputs: dict[int, Tensor]) -> bool:
        sizes = ({inputs[i].shape[dim] for i, dim in group if i in inputs} for group in self.tied)
        return all(len(seen) <= 1 for seen in sizes)

    def _kinds(self, indices: Iterable[int]) -> set[tuple[Any, ...]]:
        """The items of a list, such as a detector's images, are of one kind."""
        return {(self.specs[i].name, len(self.specs[i].dims), self.specs[i].dtype) for i in indices}

    def _fits(self, value: Any, index: int) -> bool:
        spec = self.specs[index]
        if not isinstance(value, Tensor) or value.is_nested:
            return False
        return spec.admits(value.shape) and spec.dtype in (None, dtype_name(value.dtype))

    def objection(self, given: list[Tensor]) -> str | None:
        """Why a call with these tensors was not verified. Keywords may come in any order."""
        forms = [((), t.dtype) if t.is_nested else (t.shape, t.dtype) for t in given]
        if forms == self._last_checked:
            return None
        self._last_checked = forms
        unmatched, matched = list(given), {}
        for index in range(len(self.specs)):
            for position, tensor in enumerate(unmatched):
                if self._fits(tensor, index):
                    matched[index] = unmatched.pop(position)
                    break
        # A list may be shorter than the longest that was verified.
        has_each_kind = self._kinds(matched) == self._kinds(range(len(self.specs)))
        if not unmatched and has_each_kind and self._keeps_ties(matched):
            return None
        seen = ", ".join(f"{'x'.join(map(str, s))}:{dtype_name(d)}" for s, d in forms)
        verified = ", ".join(map(str, self.specs)) + (", with tied sizes" if self.tied else "")
        return (
            f"the input {seen} is outside what the recipe verified ({verified}); "
            "run the doctor again, on inputs that include it"
        )
