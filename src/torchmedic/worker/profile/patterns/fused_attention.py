"""Finds the call of `scaled_dot_product_attention` that equals a written-out attention.

The steps between the two products are treated as a black box. If they are a scale, a mask and a
softmax, then the logarithm of what they make of zero scores is the mask, and what they make of
other scores gives the scale. Whether that was so is then checked on the real result.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.cures.recording import Experiment
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.patterns.attention import AttentionFinder
from torchmedic.worker.profile.tracing import OperatorCall, Site

# A scale or a bias that is this near to the default one is taken for it.
_NEAR = 1e-4


class _Product(NamedTuple):
    """An operator seen as `left @ right`. `arrange` puts its result into that product's shape."""

    left: Tensor
    right: Tensor
    arrange: Callable[[Tensor], Tensor]


def _as_product(call: OperatorCall, left: Tensor, right: Tensor) -> _Product:
    if call.name != "einsum":
        return _Product(left, right, lambda result: result)
    # An ellipsis counts as one letter, which no equation can hold.
    terms, _, result = call.args[0].replace(" ", "").replace("...", "*").partition("->")
    first, second = terms.split(",")
    (inner,) = set(first) & set(second) - set(result)
    row = [letter for letter in first if letter not in second][-1]
    column = [letter for letter in second if letter not in first][-1]
    batch = [letter for letter in result if letter not in (row, column)]

    def ordered(tensor: Tensor, letters: str, last_two: str) -> Tensor:
        wanted = "".join(letter for letter in batch if letter in letters) + last_two
        tensor = torch.einsum(f"{letters}->{wanted}".replace("*", "..."), tensor)
        # Multi-query attention has one key for all heads.
        for missing in (i for i, letter in enumerate(batch) if letter not in letters):
            tensor = tensor.unsqueeze(missing)
        return tensor

    return _Product(
        ordered(left, first, row + inner),
        ordered(right, second, inner + column),
        lambda tensor: ordered(tensor, result, row + column),
    )


def _replay(calls: list[OperatorCall], new: dict[int, Tensor]) -> dict[int, Tensor]:
    """Run `calls` again. `new` maps the id of a recorded tensor to the one in its place."""
    for call in calls:
        result = call.repeat(lambda tensor: new.get(id(tensor), tensor))
        new[id(call.outputs[0])] = result if isinstance(result, Tensor) else result[0]
    return new


def _run_again(calls: list[OperatorCall]) -> Tensor:
    """As `_replay`, but each tensor is freed after its last use, as it is in the model."""
    last_use = {id(tensor): step for step, call in enumerate(calls) for tensor in call.inputs}
    new: dict[int, Tensor] = {}
    for step, call in enumerate(calls[:-1]):
        new = {key: x for key, x in _replay([call], new).items() if last_use.get(key, 0) > step}
    return _replay(calls[-1:], new)[id(calls[-1].outputs[0])]


def _four_dimensions(tensor: Tensor) -> Tensor:
    """The fused kernel takes only batch x heads x length x size, with the last one dense."""
    tensor = tensor[(None,) * max(0, 4 - tensor.dim())].flatten(0, -4)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _mask_argument(bias: Tensor) -> dict[str, Any]:
    """The simplest argument that has the effect of `bias`, whose rows each have a top of 0."""
    for dim in range(bias.dim() - 1):
        first = bias.narrow(dim, 0, 1)
        if torch.equal(first.expand_as(bias), bias):
            bias = first
    keep = bias.isfinite()
    if bias.where(keep, 0).min() < -_NEAR:
        return {"attn_mask": bias.contiguous()}
    if keep.all():
        return {}
    if keep.shape[-2] > 1 and torch.equal(keep, torch.ones_like(keep).tril()):
        return {"is_causal": True}
    return {"attn_mask": keep}


class FusedAttention(Experiment):
    def __init__(self, first_product: Site, in_model: float) -> None:
        self.in_model = in_model
        self._finder = AttentionFinder(record=first_product)
        self._calls: list[OperatorCall] = []

    def see_operator(self, call: OperatorCall) -> None:
        given = bool(call.inputs) and owner(call.outputs[0]) is owner(call.inputs[0])
        self._finder.see(call, computes=call.in_place or not given)
        for chain in self._finder.found:
            if chain.calls:
                self._calls, self.ready = chain.calls, True

    def _second_product(self, scores: Tensor) -> _Product:
        """The weights that `scores` lead to on the left, and the values on the right."""
        first, *steps, last = self._calls
        start = scores.clone()
        if first.name == "baddbmm":
            beta, alpha = (first.kwargs.get(name, 1) for name in ("beta", "alpha"))
            start = alpha * start + beta * first.inputs[0] if beta else alpha * start
        new = _replay(steps, {id(first.outputs[0]): start})
        left, right = last.inputs[-2:]
        product = _as_product(last, new.get(id(left), left), new.get(id(right), right))
        if id(left) in new:
            return product
        return _Product(product.right.mT, product.left.mT, lambda x: product.arrange(x).mT)

    def candidates(self) -> Iterator[Candidate]:
        first = self._calls[0]
        scores = _as_product(first, *first.inputs[-2:])
        weights, values, arrange = self._second_product(torch.zeros_like(first.outputs[0]))
        bias = (weights / weights.amax(-1, keepdim=True)).log()
        probe = torch.rand_like(first.outputs[0])
        effect = self._second_product(probe).left.log() - bias
        probe = scores.arrange(probe)

        def original() -> Tensor:
            return _four_dimensions(arrange(_run_again(self._calls)))

        # The softmax may run over either side of the scores.
        sides = (scores.left, scores.right.mT, probe), (scores.right.mT, scores.left, probe.mT)
        for query, key, given in sides:
            if given.shape[-2:] != bias.shape[-2:]:
                continue
            options = _mask_argument(_four_dimensions(bias))
            scale = _slope(given.reshape(bias.shape), effect)
            if not math.isclose(scale, query.shape[-1] ** -0.5, rel_tol=_NEAR):
                options["scale"] = float(f"{scale:.6g}")
            batch = bias.shape[:-2]
            inputs = [_with_batch(t, given.shape[:-2], batch) for t in (query, key)]
            inputs.append(values.expand(*batch, *values.shape[-2:]))
            yield Candidate(_spelling(options, query.dim()), original, _fused(inputs, options))


def _with_batch(tensor: Tensor, broadcast: torch.Size, batch: torch.Size) -> Tensor:
    matrix = tensor.shape[-2:]
    return tensor.expand(*broadcast, *matrix).reshape(*batch, *matrix)


def _slope(given: Tensor, effect: Tensor) -> float:
    """How `effect` rises with `given`, along the row that has the fewest masked entries."""
    given, effect = given.flatten(0, -2), effect.flatten(0, -2)
    row = int(effect.isfinite().sum(-1).argmax())
    keep = effect[row].isfinite()
    x, y = given[row][keep].double(), effect[row][keep].double()
    x = x - x.mean()
    return float((x * y).sum() / (x * x).sum())


def _fused(inputs: list[Tensor], options: dict[str, Any]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        query, key, value = map(_four_dimensions, inputs)
        return functional.scaled_dot_product_attention(query, key, value, **options)

    return run


def _spelling(options: dict[str, Any], rank: int) -> str:
    words = ["q", "k", "v"]
    for name, value in options.items():
        if isinstance(value, Tensor):
            words.append(f"{name}={'keep' if value.dtype == torch.bool else 'bias'}")
        else:
            words.append(f"{name}={value:.4g}" if name == "scale" else f"{name}={value}")
    shape = "" if rank == 4 else " on 4-D tensors"
    return f"call F.scaled_dot_product_attention({', '.join(words)}){shape}"
