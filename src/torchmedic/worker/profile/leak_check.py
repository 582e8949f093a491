"""What a model does from one request to the next: tensors kept, kernels built, graphs saved."""

import functools
import gc
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.rewrite.nested import tensors
from torchmedic.worker.load.requests import Call
from torchmedic.worker.profile import onednn_log
from torchmedic.worker.profile.operators import Ledger, size_of
from torchmedic.worker.profile.rates import fastest
from torchmedic.worker.state import State

_MOST_REPEATS = 300
_MOST_NEW_SHAPES = 12
_STOCHASTIC = ("Dropout", "DropPath", "StochasticDepth", "RReLU")


def _held(model: nn.Module) -> dict[tuple[str, str], int]:
    return {
        (name, attribute): size_of(tensors(list(value) if type(value) in (deque, set) else value))
        for name, module in model.named_modules()
        for attribute, value in (*vars(module).items(), *module._buffers.items())
        if not attribute.startswith(("_modules", "_parameters", "_buffers"))
    }


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Have the collector pass over the million objects that torch's import left."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_quick_collections()
def kept(
    model: nn.Module, call: Call, running: Callable[[], str], seconds: float
) -> dict[str, Any] | None:
    """The bytes that stay alive for each repeat of `call`, if they still rise at the end."""
    ledger, before, totals = Ledger(running), _held(model), [0]
    deadline = time.perf_counter() + seconds
    while len(totals) <= 4 or (len(totals) <= _MOST_REPEATS and time.perf_counter() < deadline):
        with ledger:
            call.copy().to(model)
        if len(totals) <= 4:
            gc.collect()
        totals.append(ledger.live.total())
        if totals[-1] <= totals[max(0, len(totals) - 3)]:
            return None
    gc.collect()
    calls = len(totals) - 1
    each = (ledger.live.total() - totals[calls // 2]) / (calls - calls // 2)
    if each <= 0:
        return None
    grown = {key: size - before.get(key, 0) for key, size in _held(model).items()}
    module, attribute = max(grown, key=lambda key: grown[key])
    if grown[module, attribute] < each * calls / 2:
        module, attribute = ledger.live.most_common(1)[0][0], ""
    return {"module": module, "attribute": attribute, "per_request": each, "calls": calls}


def churn(state: State, seen: Call, seconds: float) -> dict[str, Any] | None:
    """The kernels that a request of a new shape builds, their time, and its share of the call."""
    shapes = {tuple(t.shape for t in tensors(seen))}
    rows: list[tuple[int, float, float]] = []
    most = 4 * sum(tensor.numel() for tensor in tensors(seen))
    deadline = time.perf_counter() + seconds
    with onednn_log.listening() as events:
        for index in range(100):
            call = state.requests.get(index)
            shape = tuple(t.shape for t in tensors(call))
            if shape not in shapes and sum(t.numel() for t in tensors(call)) <= most:
                shapes.add(shape)
                took = fastest(functools.partial(call.to, state.model), 0)
                built = [e.seconds for e in events() if e.action == "create:cache_miss"]
                rows.append((len(built), sum(built), sum(built) / took))
            if len(rows) == _MOST_NEW_SHAPES or (rows and time.perf_counter() > deadline):
                break
    if not rows:
        return None
    middles = map(statistics.median, zip(*rows, strict=True))
    return dict(zip(("kernels", "seconds", "share"), middles, strict=True))


def training(state: State, call: Call, seconds: float) -> dict[str, Any] | None:
    """What the mode that the model came in would change, and what gradients would cost."""
    model = state.model
    # An exported program's flag stays set whatever its mode.
    modules = {n: m for n, m in model.named_modules() if n in state.in_training and not m.training}
    changed = [name for name, module in modules.items() if _depends_on_mode(module)]
    if not changed and "" not in modules:
        return None
    saved: list[Tensor] = []

    def timed(grad: bool) -> float:
        with torch.inference_mode(not grad):
            given = call.copy()
            return fastest(lambda: given.to(model), seconds / 6)

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    try:
        with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(keep, _same):
            call.copy().to(model)
        size = size_of([*saved, *model.parameters()]) - size_of(model.parameters())
        saved.clear()
        pairs = [(timed(grad=True), timed(grad=False)) for _ in range(2)]
    except RuntimeError:  # It holds tensors from inference mode, which autograd refuses.
        return {"changed": changed, "saved_bytes": 0, "grad_ratio": None}
    with_grad, without = map(min, zip(*pairs, strict=True))
    return {"changed": changed, "saved_bytes": size, "grad_ratio": with_grad / without}


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _depends_on_mode(module: nn.Module) -> bool:
    if any(kind in type(module).__name__ for kind in _STOCHASTIC):
        return bool(getattr(module, "p", getattr(module, "drop_prob", 1)))
    rate = getattr(module, "dropout", 0)
    return getattr(module, "track_running_stats", False) or (type(rate) is float and rate > 0)
