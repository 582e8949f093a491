"""`torchmedic.optimize` and `torchmedic.stats`."""

import sys
from types import FrameType
from typing import Any, TypeVar, overload

from torch import nn

from torchmedic.core.bootstrap import is_off
from torchmedic.core.errors import TorchmedicError
from torchmedic.graph.options import Options
from torchmedic.runtime import interception
from torchmedic.runtime.context import Policy
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.generation import take_generation
from torchmedic.runtime.model import Runtime, runtime_of, site_of
from torchmedic.runtime.stats import Stats

Model = TypeVar("Model", bound=nn.Module)
# What each new model of the process gets, once that has been asked for.
_for_all: list[tuple[Options, Policy]] = []


@overload
def optimize(
    model: Model,
    *,
    quantize: str | None = None,
    metric: str | None = None,
    min_score: float | None = None,
) -> Model: ...
@overload
def optimize(
    model: None = None,
    *,
    quantize: str | None = None,
    metric: str | None = None,
    min_score: float | None = None,
) -> None: ...
def optimize(
    model: Any = None,
    *,
    quantize: str | None = None,
    metric: str | None = None,
    min_score: float | None = None,
) -> Any:
    """Serve the calls of `model` from graphs that are checked against its own Python.

    It returns `model`, of which nothing changes. Without a model, it does so for every model that
    this process calls from now on. `quantize` accepts a loss; if `metric` then falls under
    `min_score`, the model goes back to its exact graphs.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TorchmedicError(
            f"optimize() takes an nn.Module, not a {type(model).__name__}",
            "pass the module within it, such as a pipeline's .model, or pass nothing",
        )
    options = _options(quantize, metric, min_score)
    policy = Policy(waits=model is None, metric=metric, min_score=min_score)
    if is_off():
        return model
    if model is None:
        optimize_all(options, policy)
        interception.watch_existing_classes()
        return None
    runtime = runtime_of(model)
    if runtime and runtime.follows_a_recipe:
        raise TorchmedicError("the model has a recipe already", "optimize the original model")
    if not runtime or (runtime.context.options, runtime.context.policy) != (options, policy):
        end_threads_before_fork()
        take_generation()
        Runtime(model, options, policy).adopt(replacing=True)
    return model


def _options(quantize: str | None, metric: str | None, min_score: float | None) -> Options:
    if (metric is None) != (min_score is None) or (metric and not quantize):
        raise TorchmedicError("metric and min_score go together, and only with quantize")
    if quantize is None:
        return Options()
    from torchmedic.catalog.knobs import get_knob
    from torchmedic.catalog.metrics import get_metric

    if metric:
        get_metric(metric)
    if min_score is not None and not 0 < min_score <= 1:
        raise TorchmedicError(f"min_score {min_score} is out of range", "give above 0, and up to 1")
    precision = str(get_knob("quantize").parse(quantize))
    return Options(precision=None if precision == "off" else precision)


def optimize_all(options: Options, policy: Policy) -> None:
    is_watching = bool(_for_all)
    _for_all[:] = [(options, policy)]
    if not is_watching:
        end_threads_before_fork()
        take_generation(of_all_models=True)
        interception.watch(_adopt, lambda _: ["forward"], lambda _: take_generation())


def _adopt(call: interception.Call) -> Any:
    if id(call.module) not in interception.servers and call.method == "forward" and not is_ours():
        Runtime(call.module, *_for_all[0])
    return call.run()


def is_ours() -> bool:
    """The copies that `apply` and the accuracy check run must stay as they are."""
    frame: FrameType | None = sys._getframe()
    callers = "torchmedic.worker.", "torchmedic.runtime.tuning"
    while frame and not frame.f_globals.get("__name__", "").startswith(callers):
        frame = frame.f_back
    return frame is not None


def stats(model: nn.Module) -> Stats:
    """What became of the calls of a model under `optimize`, `apply` or `torchmedic run`."""
    if isinstance(model, nn.Module) and (site := site_of(model)) and not site.name:
        return site.runtime.context.counts.stats()
    if isinstance(model, nn.Module) and (is_off() or _for_all or id(model) in interception.servers):
        return Stats(0, 0, {})
    raise TorchmedicError(
        "stats() takes a model that torchmedic has optimized, and this one is not"
    )
