"""What `agreement` and `tokens` share: both compare the top class at each position."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchmedic.catalog.metrics import Answer, Metric, require_same_shapes
from torchmedic.records.scores import Sample

if TYPE_CHECKING:
    from torch import Tensor

# In place of a class: at padding, and where the scores hold a NaN. No label is this low.
_PADDING, _NO_CLASS = -(2**31), -(2**31) + 1
# Only the few likeliest classes can take the top one's place.
_RIVALS = 5
_WORST_HARM = 1e6


class TopClass(Metric):
    is_share = True

    def heads(self, answer: Answer) -> dict[str, int | None]:
        """The paths to compare, each with its dimension of classes. None is for ready labels."""
        raise NotImplementedError

    def _scores(self, answer: Answer, path: str, dim: int) -> tuple[Tensor, Tensor]:
        """As [samples, positions, classes], and which positions are real."""
        scores = answer.tensors[path]
        padding = answer.padding.get(path, scores.new_zeros(()).bool()).expand_as(scores)
        if scores.dim() == 1:
            scores, padding = scores[None], padding[None]
        scores, padding = (
            each.movedim(dim, -1).reshape(len(each), -1, each.shape[dim])
            for each in (scores, padding)
        )
        if path in answer.padding:
            # Where the classes are the tokens, as for the start of an answer, padding is no class.
            scores = scores.masked_fill(padding, float("-inf"))
        return scores, ~padding.all(-1)

    def extract(self, answer: Answer) -> dict[str, Tensor]:
        """The classes, as [samples, positions]."""
        classes = {}
        for path, dim in self.heads(answer).items():
            if dim is None:
                labels = answer.tensors[path].int()
                if path in answer.padding:
                    labels = labels.masked_fill(answer.padding[path], _PADDING)
                classes[path] = labels.reshape(len(labels) if labels.dim() else 1, -1).clone()
                continue
            scores, real = self._scores(answer, path, dim)
            best, top = scores.max(-1)
            top = top.int().masked_fill(best.isnan(), _NO_CLASS)
            classes[path] = top.masked_fill(~real, _PADDING)
        return classes

    def compare(
        self, reference: dict[str, Tensor], output: dict[str, Tensor], request: Any
    ) -> list[Sample]:
        import torch

        require_same_shapes(reference, output)
        expected = torch.cat(list(reference.values()), dim=1)
        got = torch.cat([output[path] for path in reference], dim=1)
        real = expected > _NO_CLASS
        hits, counts = ((got == expected) & real).sum(1).tolist(), real.sum(1).tolist()
        return [Sample(hit / max(1, n), n) for hit, n in zip(hits, counts, strict=True)]

    def harm(self, reference: Answer, output: Answer) -> list[float]:
        """How far the likeliest classes move against each other, however sure the model is."""
        import torch

        heads = {path: dim for path, dim in self.heads(reference).items() if dim is not None}
        if not heads:
            return super().harm(reference, output)
        distances = []
        for path, dim in heads.items():
            expected, real = self._scores(reference, path, dim)
            got, _ = self._scores(output, path, dim)
            likeliest, classes = expected.topk(min(_RIVALS, expected.shape[-1]))
            moves = (got.gather(-1, classes) - likeliest).masked_fill(~likeliest.isfinite(), 0)
            distance = moves.double().var(-1).nan_to_num(_WORST_HARM)
            distances.append((distance * real).sum(1) / real.sum(1).clamp(min=1))
        return torch.stack(distances).mean(0).tolist()
