"""A call of `generate`, seen as its steps. Each is one forward pass that gives the next logits."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchmedic.calls.generators import seed_all
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.worker.call import Call, Enough
from torchmedic.worker.hooks import wrapped

# Gets the logits of a step, and may return others for `generate` to choose from.
OnStep = Callable[[Tensor], Tensor | None]


@contextmanager
def watching_steps(model: nn.Module, on_step: OnStep) -> Iterator[None]:
    """The steps may be those of a model within, as when a captioner hands over to its decoder."""
    is_within_step = False

    def step(module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        nonlocal is_within_step
        if is_within_step:
            return call.to(forward)
        is_within_step = True
        try:
            output = call.to(forward)
        finally:
            is_within_step = False
        logits = _logits_in(output, call)
        others = None if logits is None else on_step(logits)
        if others is None:
            return output
        return map_tensors(lambda tensor: others if tensor is logits else tensor, output)

    generators = [module for module in model.modules() if hasattr(type(module), "generate")]
    with wrapped([model, *generators], step):
        yield


def _logits_in(output: Any, call: Call) -> Tensor | None:
    """Outside transformers, they are the first output of a pass that was given token ids."""
    if isinstance(output, Mapping) and "logits" in output:
        logits = output["logits"]
    elif any(not tensor.is_floating_point() for tensor in tensors(call)):
        logits = next(iter(tensors(output)), None)
    else:
        return None
    is_scores = isinstance(logits, Tensor) and logits.is_floating_point()
    return logits if is_scores and logits.dim() in (2, 3) else None


def first_steps(call: Call, count: int) -> Call:
    """`call`, but ended after `count` steps. It then returns None."""

    def run(inner: Call, model: nn.Module) -> Any:
        left = count

        def count_down(logits: Tensor) -> None:
            nonlocal left
            left -= 1
            if not left:
                raise Enough

        with suppress(Enough), watching_steps(model, count_down):
            return inner._replace(runner=call.runner).to(model)
        return None

    return call._replace(runner=run)


class TimedGeneration(NamedTuple):
    latency: float
    first_token: float
    # The tokens of one sequence. A step gives each sequence of a batch one more.
    tokens: int


def time_generation(model: nn.Module, call: Call, seed: int) -> TimedGeneration:
    """Every variant gets the same `seed` for a request, so that they sample alike."""
    ends: list[float] = []
    seed_all(seed)
    watching = watching_steps(model, lambda logits: ends.append(time.perf_counter()))
    with watching if call.generates else nullcontext():
        start = time.perf_counter()
        call.to(model)
        latency = time.perf_counter() - start
    return TimedGeneration(latency, ends[0] - start if ends else latency, len(ends))
