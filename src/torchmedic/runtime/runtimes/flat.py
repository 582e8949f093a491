"""A model as a function from tensors to tensors, which is all that a runtime takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.workloads.shapes import InputSpec


class Flat(nn.Module):
    """`model` with one positional tensor for each of `specs`, and a flat tuple as its output.

    `keywords` are further arguments that are no tensors.
    """

    def __init__(
        self,
        model: nn.Module,
        specs: Sequence[InputSpec],
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.specs, self.keywords = model, specs, dict(keywords or {})
        self.training = False

    def nested(self, *inputs: Tensor) -> Any:
        given = [(spec.name, x) for spec, x in zip(self.specs, inputs, strict=True)]
        positional = [x for name, x in given if not name]
        return self.model(*positional, **{name: x for name, x in given if name}, **self.keywords)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors(self.nested(*inputs)))

    def example_inputs(self) -> tuple[Tensor, ...]:
        """Small, but never of size 1 where the size varies: an export would take that as fixed."""
        examples = []
        for spec in self.specs:
            shape = [next((n for n in sizes if n > 1), 1) for sizes in spec.sizes]
            examples.append(torch.ones(shape, dtype=getattr(torch, spec.dtype or "float32")))
        return tuple(examples)


def varying_dims(spec: InputSpec) -> list[int]:
    return [dim for dim, sizes in enumerate(spec.sizes) if len(sizes) > 1]
