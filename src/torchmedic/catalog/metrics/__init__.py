"""What a metric is. Each file beside this one defines a subclass, and documents it."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchmedic.catalog import instances
from torchmedic.core.errors import unknown
from torchmedic.records.scores import Sample

if TYPE_CHECKING:
    from torch import Tensor, nn

USER_FORM = "file.py:name"
# The paths in an output that hold a decoder's cache, which is no answer to the caller.
_CACHE = re.compile(r"past_key_values|cache|\.layers\.\d+\.(keys|values)$")


class Misfit(Exception):
    """The output is not of the kind that the metric compares. The message says what it lacks."""


@dataclass(frozen=True)
class Answer:
    """What the original or a variant gave for one of the user's requests."""

    # The user's own model, and the request's `args` and `kwargs`.
    model: nn.Module
    request: Any
    output: Any
    # The output's tensors by their paths, such as `.logits`. A bare tensor has the empty path.
    tensors: Mapping[str, Tensor]
    # For some of those, a mask that is True at the padding and broadcasts to the tensor.
    padding: Mapping[str, Tensor]
    # How many samples the request may hold, which tells one value for each from one vector.
    batch_sizes: Collection[int] = ()
    # Whether the tensors are the logits of a generation, along the original's tokens.
    generated: bool = False

    def floats(self) -> dict[str, Tensor]:
        return {
            path: tensor
            for path, tensor in self.tensors.items()
            if tensor.is_floating_point() and tensor.dim() and tensor.numel()
            if not _CACHE.search(path)
        }

    def describe(self, most: int = 3) -> str:
        parts = [
            f"output{path} of {'x'.join(map(str, tensor.shape)) or 'one'} "
            + str(tensor.dtype).removeprefix("torch.")
            for path, tensor in self.tensors.items()
            if not _CACHE.search(path)
        ]
        more = f" and {len(parts) - most} more" if parts[most:] else ""
        return ", ".join(parts[:most]) + more or f"a {type(self.output).__name__} with no tensor"


class Metric:
    """Compares a variant's answer with the original's, sample by sample. 1 is agreement."""

    name: str
    # Whether a score is a share of hits, and what is counted where a sample has several.
    is_share = False
    unit = "position"
    # Whether it needs a generation to follow the original's tokens.
    follows_tokens = True
    # Of the metrics that suit a model, the lowest in this order is suggested.
    order = 100

    @property
    def doc(self) -> str:
        return (sys.modules[type(self).__module__].__doc__ or "").strip()

    def extract(self, answer: Answer) -> Any:
        """The part of an answer that is compared, as small as it can be. May raise `Misfit`."""
        raise NotImplementedError

    def compare(self, reference: Any, output: Any, request: Any) -> list[Sample]:
        """Takes what `extract` gave for the original and for the variant."""
        raise NotImplementedError

    def harm(self, reference: Answer, output: Answer) -> list[float]:
        """For each sample, a distance that shows the effect of one layer, which a count may not."""
        samples = self.compare(self.extract(reference), self.extract(output), output.request)
        return [1 - sample.score if sample.count else 0.0 for sample in samples]

    def suits(self, answer: Answer) -> bool:
        """Whether to suggest it for an answer that it fits."""
        return True


def require_same_shapes(reference: Mapping[str, Tensor], output: Mapping[str, Tensor]) -> None:
    for path, tensor in reference.items():
        if path not in output or output[path].shape != tensor.shape:
            raise Misfit(f"output{path} does not have the original's shape")


@functools.cache
def all_metrics() -> dict[str, Metric]:
    return {metric.name: metric for metric in sorted(instances(Metric), key=lambda m: m.order)}


def is_users_own(name: str) -> bool:
    return ":" in name


def get_metric(name: str) -> Metric:
    if name not in all_metrics():
        raise unknown("--metric", name, [*all_metrics(), USER_FORM])
    return all_metrics()[name]
