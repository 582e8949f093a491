"""The share of detections that have a partner with the same label and an IoU of 0.5 or more.

Both sides' detections count, in any order, and each weighs as much as its confidence. So a
faint box that comes and goes costs little, and a confident one much. It reads torchvision's
dicts, DETR's `logits` and `pred_boxes`, and rows of (x1, y1, x2, y2, confidence, label).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from torchmedic.catalog.metrics import Answer, Metric, Misfit
from torchmedic.records.scores import Sample

if TYPE_CHECKING:
    from torch import Tensor

# PASCAL VOC's threshold, which COCO reports as AP50.
_LEAST_IOU = 0.5
_ROW_WIDTH = 6


class Detections(NamedTuple):
    """Of one image. A box is (x1, y1, x2, y2)."""

    boxes: Tensor
    labels: Tensor
    confidences: Tensor


def _from_dicts(answer: Answer) -> list[Detections]:
    images: list[Detections] = []
    for path, boxes in answer.tensors.items():
        if path.endswith(".boxes") and boxes.dim() in (2, 3) and boxes.shape[-1] == 4:
            stem = path.removesuffix("boxes")
            ones = boxes.new_ones(boxes.shape[:-1])
            parts = boxes, *(answer.tensors.get(stem + key, ones) for key in ("labels", "scores"))
            images += [Detections(*parts)] if boxes.dim() == 2 else map(Detections, *parts)
    return images


def _from_queries(answer: Answer) -> list[Detections]:
    import torch

    boxes = answer.tensors.get(".pred_boxes")
    logits = answer.tensors.get(".logits", answer.tensors.get(".pred_logits"))
    if boxes is None or logits is None:
        return []
    # DETR has one more class, for "no object". Its successors give each class a sigmoid.
    classes = getattr(getattr(answer.model, "config", None), "num_labels", None)
    chances = logits.sigmoid() if logits.shape[-1] == classes else logits.softmax(-1)[..., :-1]
    confidences, labels = chances.max(-1)
    centres, sizes = boxes.split(2, dim=-1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)
    return list(map(Detections, corners, labels, confidences))


def _from_rows(answer: Answer) -> list[Detections]:
    tables: list[Tensor] = []
    for tensor in answer.tensors.values():
        if tensor.dim() in (2, 3) and tensor.shape[-1] == _ROW_WIDTH:
            labels = tensor[..., 5]
            # Logits for six classes have the same shape, but end in no whole numbers.
            if tensor.is_floating_point() and (labels == labels.round()).all():
                tables += [tensor] if tensor.dim() == 2 else tensor.unbind()
    return [Detections(rows[:, :4], rows[:, 5], rows[:, 4]) for rows in tables]


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each box of `first` with each of `second`."""
    first, second = first.double()[:, None], second.double()[None]
    lower, upper = first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])
    common = (upper - lower).clamp(min=0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    overlaps: Tensor = (common / (areas[0] + areas[1] - common)).nan_to_num(0, 0, 0)
    # A box with no area still matches itself.
    return overlaps.masked_fill((first == second).all(-1), 1)


def _match(reference: Detections, output: Detections, by_overlap: bool = False) -> Sample:
    """With `by_overlap`, a pair counts only as far as its boxes cover each other."""
    from scipy.optimize import linear_sum_assignment

    ours, theirs = (side.confidences.double().nan_to_num(1.0) for side in (reference, output))
    total = float(ours.sum() + theirs.sum())
    if not total:
        return Sample(0.0, 0)
    overlaps = _overlaps(reference.boxes, output.boxes)
    allowed = (overlaps >= _LEAST_IOU) & (reference.labels[:, None] == output.labels[None])
    weights = (ours[:, None] + theirs[None]) * allowed * (overlaps if by_overlap else 1)
    rows, columns = linear_sum_assignment(weights.numpy(), maximize=True)
    # Rounded, so that sums in two orders still give exactly 1 where all is matched.
    return Sample(round(float(weights[rows, columns].sum()) / total, 12))


class Boxes(Metric):
    name = "boxes"
    order = 20

    def extract(self, answer: Answer) -> list[Detections]:
        images = _from_dicts(answer) or _from_queries(answer) or _from_rows(answer)
        if not images:
            raise Misfit("it needs `boxes` and `labels`, `pred_boxes` and `logits`, or rows of six")
        return [Detections(*(tensor.clone() for tensor in image)) for image in images]

    def compare(
        self, reference: list[Detections], output: list[Detections], request: Any
    ) -> list[Sample]:
        if len(reference) != len(output):
            raise Misfit("the output has another number of images than the original's")
        return list(map(_match, reference, output))

    def harm(self, reference: Answer, output: Answer) -> list[float]:
        pairs = zip(self.extract(reference), self.extract(output), strict=True)
        samples = [_match(ours, theirs, by_overlap=True) for ours, theirs in pairs]
        # Squared, since the effects of several layers add up as variances do.
        return [(1 - sample.score) ** 2 if sample.count else 0.0 for sample in samples]
