"""Whether a sample's output depends on its neighbours in the batch, or on its padding."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import sensitivity_limit
from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import leaves, tensors
from torchmedic.records.program import Mixing
from torchmedic.records.protocol.profile import FindMixing
from torchmedic.runtime.structure import float_dtype
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.recorded import calls_in_order
from torchmedic.worker.profile.batches import across, is_texts, numbers
from torchmedic.worker.profile.cures.compare import likeness
from torchmedic.worker.profile.masks import find_real_positions
from torchmedic.worker.state import State

# Full batches, a remainder and a single sample. With more sizes, the dimension may be a length.
_MOST_BATCH_SIZES = 3


@handles(FindMixing)
@torch.no_grad()
def find_mixing(state: State) -> Mixing | None:
    model, calls = state.model, calls_in_order(state.workload)
    limit = sensitivity_limit(float_dtype(state.original))
    # A smaller batch may take other kernels under a recipe, whose rounding is no mixing.
    resizes = model is state.original
    # A call that cannot be cut up, or whose outputs have no row for each sample, shows nothing.
    with suppress(Exception):
        call = min((call for call in calls if _size(call) > 1), key=_size)
        size, outputs = _size(call), _rows(model, call)
        last, order = [output[-1] for output in outputs], [size - 1] * size
        if _error(last, [output[-1] for output in _rows(model, call)]) > limit:
            return None  # It draws random numbers.
        error = _error(last, [output[0] for output in _rows(model, _take(call, order))])
        alone = None
        with suppress(Exception):
            alone = _error(last, [output[0] for output in _rows(model, _take(call, order[:1]))])
        error = max(error, alone or 0.0) if resizes else error
        if error > limit:
            shown = alone is not None and _are_samples(model, calls, call, outputs)
            return Mixing("neighbours", error, _blame(model, call), shown)
    with suppress(Exception):
        if resizes and (error := _padding_error(model, calls)) > limit:
            return Mixing("padding", error, None, True)
    return None


def _size(call: Call) -> int:
    """0 where the rows come with indices of another length, as a graph's nodes do."""
    if texts := next(filter(is_texts, (*call.args, *call.kwargs.values())), None):
        return len(texts)
    first, *others = [tensor for tensor in tensors(call) if tensor.dim()]
    indexed = any(t.dtype == torch.int64 and len(t) not in (1, len(first)) for t in others)
    return 0 if indexed else len(first)


def _take(call: Call, rows: list[int]) -> Call:
    size = _size(call)

    def take(values: Sequence[Any]) -> Any:
        [value] = values
        if is_texts(value):
            return [value[row] for row in rows]
        return value[rows] if isinstance(value, Tensor) and value.shape[:1] == (size,) else value

    return across(take, [call])


def _rows(model: nn.Module, call: Call) -> list[Tensor]:
    """Integers are left out, since rounding may turn a near tie."""
    outputs = numbers(call.copy().to(model))
    return [
        each for each in outputs if each.shape[:1] == (_size(call),) and each.is_floating_point()
    ]


def _error(expected: list[Tensor], got: list[Tensor]) -> float:
    """An output that loses some padding along with its neighbours is not compared."""
    pairs = [(a, b) for a, b in zip(expected, got, strict=True) if a.shape == b.shape]
    return max(likeness([a], [b])[1] for a, b in pairs)


def _are_samples(model: nn.Module, calls: list[Call], call: Call, outputs: list[Tensor]) -> bool:
    """The first dimension may also be time, or the members of a set, which are meant to mix."""
    if not tensors(call) or find_real_positions(model, calls)[1]:
        return True
    sizes, first = Counter(map(_size, calls)), tensors(call)[0]
    few = len(sizes) <= _MOST_BATCH_SIZES
    if few and _regrouped([tensors(each)[0] for each in calls]):
        return True
    if len(sizes) == 1 or (first.dim() == 3 and first.shape[1] == 1):
        return False
    if first.dim() > 1 and outputs[0].shape[1:2] == first.shape[1:2]:
        with suppress(Exception):
            column = call.copy(lambda t: t[:, -1:] if t.shape[:2] == first.shape[:2] else t)
            if likeness([outputs[0][:, -1:]], _rows(model, column)[:1])[0]:
                return False  # The samples lie along the second dimension.
    return first.dim() > 2 or (few and sizes[max(sizes)] > 1)


def _regrouped(batches: list[Tensor]) -> bool:
    """Whether all the rows of one call come again in another call, among other neighbours."""
    groups = {
        frozenset(hash(row.contiguous().flatten().view(torch.uint8).numpy().tobytes()) for row in b)
        for b in batches
    }
    return any(small < large for small in groups for large in groups)


def _padding_error(model: nn.Module, calls: list[Call]) -> float:
    """The most padded sample, against itself without padding. Padding to one length is steady."""
    masks = find_real_positions(model, calls)[1]
    if len({mask.shape[1] for mask in masks}) < 2:
        return 0.0
    call, mask = max(zip(calls, masks, strict=True), key=lambda pair: int((~pair[1]).sum(1).max()))
    row = int(mask.sum(1).argmin())
    real, padded = mask[row], _take(call, [row])
    cut = padded.copy(lambda t: t[:, real] if t.shape[:2] == (1, len(real)) else t)
    pairs = list(zip(_rows(model, padded), _rows(model, cut), strict=True))
    return _error(
        [b for _, b in pairs], [a if a.shape == b.shape else a[:, real] for a, b in pairs]
    )


def _blame(model: nn.Module, call: Call) -> str | None:
    """The first module to spoil the last sample, as it gets other neighbours.

    A module may keep its samples in any layout, so this counts the values that stay the same.
    """
    size = _size(call)
    runs: list[list[tuple[str, Tensor, Tensor]]] = []

    def keep(name: str, args: Any, output: Any) -> None:
        given, made = (next((t for _, t in leaves(v) if is_dense(t)), None) for v in (args, output))
        if given is not None and made is not None:
            runs[-1].append((name, given.clone(), made.clone()))

    def survives(old: Tensor, new: Tensor) -> bool:
        same = torch.isclose(old.double(), new.double(), atol=0) & (old != 0)
        return int(same.sum()) >= math.floor(int(old.count_nonzero()) / size / 2)

    with ExitStack() as stack, suppress(Exception):
        for name, module in model.named_modules():
            hook = module.register_forward_hook(lambda _, *both, name=name: keep(name, *both))
            stack.enter_context(hook)
        for each in call, _take(call, [size - 1] * size):
            runs.append([])
            each.copy().to(model)
        for (name, *old), (_, *new) in zip(runs[0], runs[1], strict=True):
            if survives(old[0], new[0]) and not survives(old[1], new[1]):
                return name
    return None
