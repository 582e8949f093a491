"""Times changes to the program around a model, on the calls that the program made."""

import copy
import cProfile
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.generators import seed_all
from torchmedic.calls.trees import tensors
from torchmedic.core.machine import usable_cores
from torchmedic.records.observation import Cure
from torchmedic.records.program import Replays
from torchmedic.records.protocol.profile import TryCures
from torchmedic.records.recording import Tool
from torchmedic.runtime.structure import float_dtype
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.recorded import calls_in_order
from torchmedic.worker.profile.batches import numbers
from torchmedic.worker.profile.cures.batching import best_batch
from torchmedic.worker.profile.cures.compare import Candidate, compare, race
from torchmedic.worker.profile.prefixes import repeated_share
from torchmedic.worker.state import State

# Tables with a smaller share of the trained weights cannot take much of a step.
_LEAST_TABLE_SHARE = 0.2
# A cache is not worth timing where less of the work is repeated.
_LEAST_REPEATED = 0.2
# These take sparse gradients as they are. SparseAdam stands in for any other optimizer.
_TAKE_SPARSE = ("SGD", "Adagrad")


@handles(TryCures)
def try_cures(
    state: State, seconds: float, independent_calls: int, tools: list[Tool], optimizer: str
) -> Replays:
    model, calls, train = state.original, calls_in_order(state.workload), state.workload.train
    call = state.requests.probe("data", "typical")
    cures: dict[str, Cure] = {}
    size, repeated, tables = 0, 0.0, _tables(model) if optimizer else {}

    def attempt(rule: str, trial: Callable[..., Cure], *args: Any) -> None:
        # A cure is a guess, and torch or the user's model may refuse it in any way.
        with suppress(Exception):
            cures[rule] = trial(model, call, seconds, *args)

    with torch.set_grad_enabled(train):
        if torch.get_num_threads() > usable_cores():
            attempt("oversubscription", _fewer_threads)
        if tools:
            attempt("debug-mode", _without_tools, tools)
        if float_dtype(model) == torch.float64:
            attempt("slow-dtype", _in_float32)
        if tables:
            attempt("dense-gradients", _sparse_gradients, list(tables), optimizer)
        if not train:
            repeated = repeated_share(model, calls, seconds)
        if repeated >= _LEAST_REPEATED:
            attempt("recomputed-prefix", _with_cache if call.generates else _with_past)
        if best := best_batch(model, calls, independent_calls, seconds):
            size, cures["unbatched-calls"] = best
    wide = any(tensor.dtype == torch.float64 for tensor in tensors(call))
    return Replays(cures, size, repeated, tables, wide)


def _run(model: nn.Module, call: Call) -> list[Tensor]:
    """With a backward pass, in training. Each run draws the same random numbers."""
    seed_all()
    outputs = numbers(call.copy().to(model))
    if ends := [output.sum() for output in outputs if output.requires_grad]:
        model.zero_grad()
        torch.autograd.backward(ends)
    return [output.detach() for output in outputs]


def _in_float32(model: nn.Module, call: Call, seconds: float) -> Cure:
    narrow = copy.deepcopy(model).float()
    cast = call.copy(lambda tensor: tensor.float() if tensor.dtype == torch.float64 else tensor)
    candidate = Candidate("float32", lambda: _run(model, call), lambda: _run(narrow, cast))
    return compare(candidate, seconds)


def _with_cache(model: nn.Module, call: Call, seconds: float) -> Cure:
    cached = call._replace(kwargs=call.kwargs | {"use_cache": True})
    candidate = Candidate("use_cache=True", lambda: _run(model, call), lambda: _run(model, cached))
    return compare(candidate, seconds)


def _with_past(model: nn.Module, call: Call, seconds: float) -> Cure:
    """For a loop around a model of transformers: the last token alone, on a cache of the others."""
    [ids] = [*call.args, *(value for name, value in call.kwargs.items() if name == "input_ids")]
    cache = model(ids[:, :-1], use_cache=True).past_key_values

    def cured() -> Any:
        output = model(ids[:, -1:], past_key_values=cache, use_cache=True)
        cache.crop(-1)
        return output[0][:, -1]

    whole = Candidate("past_key_values", lambda: call.to(model)[0][:, -1], cured)
    return compare(whole, seconds)


def _fewer_threads(model: nn.Module, call: Call, seconds: float) -> Cure:
    """Leaves the better count set, so that the other cures get no credit for this one."""
    many, step = torch.get_num_threads(), partial(_run, model, call)

    def start_pool(threads: int) -> None:
        torch.set_num_threads(threads)
        step()

    cures = []
    for few in {1, usable_cores()}:
        around = partial(_between, partial(start_pool, many), partial(start_pool, few))
        cures.append(race(Candidate(str(few), step, step), seconds / 2, around_original=around))
    best = min(cures, key=lambda cure: cure.seconds / cure.speedup)
    torch.set_num_threads(int(best.change))
    return best


@contextmanager
def _between(start: Callable[[], object], stop: Callable[[], object]) -> Iterator[None]:
    start()
    try:
        yield
    finally:
        stop()


def _trace_nothing(*event: object) -> None:
    """What the program's own function takes beyond this call is known from its recording."""


_TOOLS: dict[Tool, Callable[[], AbstractContextManager[Any]]] = {
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "torch's profiler": torch.autograd.profiler.profile,
    "tracemalloc": lambda: _between(tracemalloc.start, tracemalloc.stop),
    "a tracing function": lambda: _between(
        lambda: sys.settrace(_trace_nothing), lambda: sys.settrace(None)
    ),
    "a profiling function": cProfile.Profile,
}


def _without_tools(model: nn.Module, call: Call, seconds: float, tools: list[Tool]) -> Cure:
    """Starting and stopping a tool is not timed, since the program does that once."""

    @contextmanager
    def turned_on() -> Iterator[None]:
        with ExitStack() as stack:
            for tool in _TOOLS.keys() & tools:
                stack.enter_context(_TOOLS[tool]())
            yield

    step = partial(_run, model, call)
    step()
    return race(Candidate("turn it off", step, step), seconds, around_original=turned_on)


def _tables(model: nn.Module) -> dict[str, int]:
    tables = [
        (name, module.weight)
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if module.weight.requires_grad and not module.sparse
    ]
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if sum(weight.numel() for _, weight in tables) < _LEAST_TABLE_SHARE * trained:
        return {}
    return {name: len(weight) for name, weight in sorted(tables, key=lambda t: -t[1].numel())}


def _sparse_gradients(
    model: nn.Module, call: Call, seconds: float, names: list[str], optimizer: str
) -> Cure:
    """Whole steps. A table that a linear layer shares stays dense, which SparseAdam refuses."""
    tables: list[Any] = [model.get_submodule(name) for name in names]
    weights = dict.fromkeys(table.weight for table in tables)
    others = [weight for weight in model.parameters() if weight not in weights]
    sparse_name = optimizer if optimizer in _TAKE_SPARSE else "SparseAdam"
    kind, tiny = getattr(torch.optim, optimizer, torch.optim.Adam), 1e-12
    rest = [kind(others, lr=tiny)] if others else []
    dense = kind(list(weights), lr=tiny)
    sparse = getattr(torch.optim, sparse_name)(list(weights), lr=tiny)

    def step(own: Any) -> None:
        for table in tables:
            table.sparse = own is sparse
        _run(model, call)
        for each in (own, *rest):
            each.step()

    step(dense)
    step(sparse)
    return race(Candidate(sparse_name, lambda: step(dense), lambda: step(sparse)), seconds)
