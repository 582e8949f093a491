"""Saves the original's answers to the user's requests, and scores a variant's against them."""

import functools
import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchmedic.calls.difference import dense
from torchmedic.calls.trees import leaves
from torchmedic.catalog.metrics import (
    USER_FORM,
    Answer,
    Metric,
    Misfit,
    all_metrics,
    get_metric,
    is_users_own,
)
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.protocol.score import (
    ListRealCalls,
    MeasureHarm,
    RealCalls,
    SaveReference,
    ScoreCall,
)
from torchmedic.records.scores import Sample
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.padding import find_padding_id
from torchmedic.worker.load.requests import Given
from torchmedic.worker.score.answers import Asker, as_one_pass
from torchmedic.worker.score.function import UserMetric
from torchmedic.worker.state import State
from torchmedic.worker.verify.generation import Steps


@functools.cache
def _padding_id(state: State) -> int | None:
    return find_padding_id(state.original, state.requests.get(0))


@functools.cache
def _metric(state: State, name: str) -> Metric:
    """A worker imports the user's file once."""
    return UserMetric(name) if is_users_own(name) else get_metric(name)


def _asker(state: State, request: int, follows_tokens: bool) -> Asker:
    return Asker(state.original, state.requests.get(request), _padding_id(state), follows_tokens)


def _digest(call: Call) -> bytes:
    """An opaque object, such as an image, shows its address, and so makes its call distinct."""
    digest = hashlib.sha256(call.method.encode())
    for path, value in leaves((call.args, call.kwargs)):
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
            value = value.shape
        elif isinstance(value, Tensor):
            values = dense(value).resolve_conj().contiguous().flatten()
            digest.update(values.view(torch.uint8).numpy().data)
            value = None if value.is_nested else value.shape
        digest.update(repr((path, value)).encode())
    return digest.digest()


def _suitable_metric(answer: Answer) -> str | None:
    for metric in all_metrics().values():
        with suppress(Misfit):
            metric.extract(answer)
            if metric.suits(answer):
                return metric.name
    return None


@contextmanager
def _explaining_misfit(metric: Metric, answer: Answer) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        suitable = _suitable_metric(answer)
        other = f"--metric {suitable}, or " if suitable not in (None, metric.name) else ""
        got = "" if answer.generated else f"; it got {answer.describe()}"
        raise TorchmedicError(
            f"--metric {metric.name} does not fit this model: {misfit}{got}",
            f"give {other}your own function as --metric {USER_FORM}",
        ) from None


@handles(ListRealCalls)
@torch.inference_mode()
def list_real_calls(state: State) -> RealCalls:
    if not isinstance(state.requests, Given):
        return RealCalls([], None)
    first_of_each: dict[bytes, int] = {}
    for number, call in enumerate(state.requests.calls):
        first_of_each.setdefault(_digest(call), number)
    answer, _ = _asker(state, 0, follows_tokens=True).ask_original()
    return RealCalls(list(first_of_each.values()), _suitable_metric(answer))


@handles(SaveReference)
@torch.inference_mode()
def save_reference(state: State, metric: str, request: int, path: str) -> list[Sample]:
    judge = _metric(state, metric)
    answer, steps = _asker(state, request, judge.follows_tokens).ask_original()
    with _explaining_misfit(judge, answer):
        kept = judge.extract(answer)
        try:
            torch.save((kept, steps), path)
        except (pickle.PicklingError, AttributeError, TypeError):
            torch.save(None, path)  # Such an output is computed anew each time.
        return judge.compare(kept, kept, answer.request)


@handles(ScoreCall)
@torch.inference_mode()
def score_call(state: State, metric: str, request: int, path: str) -> list[Sample]:
    judge = _metric(state, metric)
    asker = _asker(state, request, judge.follows_tokens)
    # A worker of this run wrote the file, in the run's private folder.
    saved = torch.load(path, weights_only=False)
    if saved is None:
        original, steps = asker.ask_original()
        saved = judge.extract(original), steps
    reference, steps = saved
    answer = asker.ask(state.model, steps, state.prepare)
    with _explaining_misfit(judge, answer):
        return judge.compare(reference, judge.extract(answer), answer.request)


@functools.cache
def _harm_reference(state: State, request: int) -> tuple[Asker, Answer, Steps]:
    """Harm is measured on the same few requests again and again."""
    asker = _asker(state, request, follows_tokens=True)
    answer, steps = asker.ask_original()
    if one_pass := as_one_pass(answer):
        asker.call = one_pass
        answer, steps = asker.ask_original()
    # The model may write its next output over this one.
    copies = {path: tensor.clone() for path, tensor in answer.tensors.items()}
    return asker, replace(answer, tensors=copies), steps


@handles(MeasureHarm)
@torch.inference_mode()
def measure_harm(state: State, metric: str, request: int) -> list[float]:
    asker, reference, steps = _harm_reference(state, request)
    return _metric(state, metric).harm(reference, asker.ask(state.model, steps, state.prepare))
