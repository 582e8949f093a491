"""Matches the rows of two ranked outputs, such as detections, whose tied scores sorted unalike."""

import torch
from torch import Tensor

from torchmedic.calls.difference import Flat, largest

# Matching compares every row with every other.
_MOST_ROWS = 2000
# Scores, labels and boxes identify a row. Wider tensors, such as masks, only follow it.
_MOST_COLUMNS = 16


def in_expected_order(got: Flat, expected: Flat, allowed: float) -> Flat | None:
    """`got` with its tied rows in the order of `expected`; None if no row moves.

    The tensors of one container that have equally many rows are taken as one table. Both outputs
    must have the same structure and shapes.
    """
    tables: dict[tuple[str, int], list[int]] = {}
    for place, (path, value) in enumerate(expected):
        if isinstance(value, Tensor) and value.dim() and value.numel() and not value.is_complex():
            tables.setdefault((path.rpartition(".")[0], len(value)), []).append(place)
    result, moved = list(got), False
    for places in tables.values():
        ours = [got[place][1] for place in places]
        theirs = [expected[place][1] for place in places]
        reordered = _reorder(ours, theirs, allowed) or _reorder_batch(ours, theirs, allowed)
        if reordered:
            moved = True
            for place, tensor in zip(places, reordered, strict=True):
                result[place] = got[place][0], tensor
    return result if moved else None


def _reorder_batch(got: list[Tensor], expected: list[Tensor], allowed: float) -> list[Tensor]:
    """For tables of the shape [batch, rows, ...]. Each sample's rows are matched on their own."""
    rows = next((tensor.shape[1] for tensor in expected if tensor.dim() > 1), None)
    ranked = [place for place, t in enumerate(expected) if t.dim() > 1 and t.shape[1] == rows]
    if not ranked or len(expected[0]) > _MOST_ROWS:
        return []
    result = list(got)
    for sample in range(len(expected[0])):
        ours = [got[place][sample] for place in ranked]
        theirs = [expected[place][sample] for place in ranked]
        for place, tensor in zip(ranked, _reorder(ours, theirs, allowed), strict=False):
            if result[place] is got[place]:
                result[place] = got[place].clone()
            result[place][sample] = tensor
    return [] if all(new is old for new, old in zip(result, got, strict=True)) else result


def _reorder(got: list[Tensor], expected: list[Tensor], allowed: float) -> list[Tensor]:
    """The tensors of one table with their rows moved; empty if ties explain no move."""
    rows = len(expected[0])
    narrow = [p for p, tensor in enumerate(expected) if tensor.numel() <= rows * _MOST_COLUMNS]
    if not narrow or not 1 < rows <= _MOST_ROWS:
        return []
    ours = torch.cat([_columns(got[place], expected[place]) for place in narrow], 1)
    theirs = torch.cat([_columns(expected[place], expected[place]) for place in narrow], 1)
    floats = torch.tensor(
        [expected[p].is_floating_point() for p in narrow for _ in range(expected[p][0].numel())]
    )
    # A score is a column that is sorted, and that is the same on both sides as it stands.
    steps = theirs.diff(dim=0)
    in_order = (steps <= 0).all(0) | (steps >= 0).all(0)
    if not (floats & in_order & ((ours - theirs).abs() <= allowed).all(0)).any():
        return []
    distances = torch.cdist(theirs, ours, p=float("inf"))
    order = []
    for row in distances:
        order.append(int(row.argmin()))
        distances[:, order[-1]] = torch.inf
    if order == list(range(rows)) or len(set(order)) < rows:
        return []
    return [tensor[order] for tensor in got]


def _columns(tensor: Tensor, expected: Tensor) -> Tensor:
    """Floats are scaled as errors are. Integers stay, so that unequal ones are far apart."""
    scale = largest(expected) if expected.is_floating_point() else 1
    return tensor.double().reshape(len(tensor), -1) / (scale or 1)
