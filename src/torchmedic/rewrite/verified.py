"""The inputs that a recipe was verified on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchmedic.core.shapes import parse_input
from torchmedic.rewrite.structure import dtype_name

# Groups of (input, dimension) whose sizes were equal in every verified call.
Tied = Sequence[Sequence[Sequence[int]]]


class VerifiedInputs:
    def __init__(self, inputs: Sequence[str], tied: Tied) -> None:
        self.specs = [parse_input(text) for text in inputs]
        self.tied = tied
        self._last_checked: list[Any] = []

    def admit(self, inputs: Sequence[Any]) -> bool:
        """Whether these, one for each spec and in their order, are tensors that were verified."""
        if not all(self._fits(value, index) for index, value in enumerate(inputs)):
            return False
        return all(len({inputs[i].shape[dim] for i, dim in group}) == 1 for group in self.tied)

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
        unmatched, ordered = list(given), []
        for index in range(len(self.specs)):
            for position, tensor in enumerate(unmatched):
                if self._fits(tensor, index):
                    ordered.append(unmatched.pop(position))
                    break
        if not unmatched and len(ordered) == len(self.specs) and self.admit(ordered):
            return None
        seen = ", ".join(f"{'x'.join(map(str, s))}:{dtype_name(d)}" for s, d in forms)
        verified = ", ".join(map(str, self.specs)) + (", with tied sizes" if self.tied else "")
        return (
            f"the input {seen} is outside what the recipe verified ({verified}); "
            "run the doctor again, on inputs that include it"
        )
