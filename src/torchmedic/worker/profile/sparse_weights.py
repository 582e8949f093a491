"""Sparse and pruned weights, each timed in every format."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchmedic.kernels.sparse import density, is_sparse, own_tensors, to_csr, worth_csr
from torchmedic.records.observation import SparseWeight
from torchmedic.worker.profile.memory_tracker import size_of
from torchmedic.worker.profile.operator_kinds import format_of
from torchmedic.worker.profile.rates import fastest, steady_clock

_DENSITIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
# A larger weight is timed on its first rows, so that its dense form always fits.
_MOST_ELEMENTS = 2**22


def _candidates(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    for module_name, module in model.named_modules():
        for name, tensor in own_tensors(module):
            pruned = name == "weight" and worth_csr(module)
            if tensor.dim() == 2 and tensor.numel() and (is_sparse(tensor) or pruned):
                yield module_name, name, tensor.detach()


def time_formats(
    model: nn.Module, columns: Mapping[str, int], seconds: float
) -> list[SparseWeight]:
    """One entry for each weight that a product used. Alike weights are timed once."""
    found, deadline = [], time.perf_counter() + seconds
    timed: dict[object, SparseWeight] = {}
    used = [entry for entry in _candidates(model) if entry[0] in columns]
    for module, name, weight in sorted(used, key=lambda entry: -entry[2].numel()):
        share = density(weight)
        key = weight.shape, format_of(weight), round(math.log(max(share, 1e-6)), 1), columns[module]
        if key not in timed and (not timed or time.perf_counter() < deadline):
            timed[key] = _time_formats(module, name, weight, columns[module], seconds / 30)
        if key in timed:
            found.append(replace(timed[key], module=module, name=name, density=share))
    return found


def _time_formats(
    module: str, name: str, weight: Tensor, columns: int, each: float
) -> SparseWeight:
    rows = min(len(weight), max(1, _MOST_ELEMENTS // weight.shape[1]))
    part = weight
    if rows < len(weight):
        if is_sparse(weight):
            part = weight.to_sparse_coo().narrow_copy(0, 0, rows)
            part = part if weight.is_sparse else part.to_sparse_csr()
        else:
            part = weight[:rows].clone()
    dense = part.to_dense().float()
    forms = {"asis": part.float(), "dense": dense, "csr": to_csr(dense)}
    x = torch.randn(weight.shape[1], min(columns, 512))

    def timed(matrix: Tensor) -> float:
        return min(fastest(lambda: matrix @ x, each / 2, steady_clock()) for _ in range(2))

    seconds = {form: timed(matrix) for form, matrix in forms.items()}
    curve: list[tuple[float, float]] = []
    draws = torch.rand(dense.shape)
    for share in _DENSITIES:
        curve.append((share, timed(to_csr((draws < share).float()))))
        if curve[-1][1] > seconds["dense"]:
            break
    return SparseWeight(
        module,
        name,
        format_of(weight),
        density(weight),
        seconds,
        bytes={form: size_of([matrix]) for form, matrix in forms.items()},
        break_even=break_even(curve, seconds["dense"]),
        shape=list(weight.shape),
        rows=rows,
        columns=x.shape[1],
        curve=curve,
    )


def break_even(curve: list[tuple[float, float]], dense: float) -> float | None:
    """Where CSR's time, which is linear between densities, passes `dense`; None if it starts so."""
    if curve[0][1] > dense:
        return None
    for (low, faster), (high, slower) in itertools.pairwise(curve):
        if slower > dense:
            return low + (high - low) * (dense - faster) / (slower - faster)
    return curve[-1][0]
