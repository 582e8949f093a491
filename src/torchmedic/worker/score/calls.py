"""Saves the original's answers to the user's requests, and scores a variant's against them."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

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


@dataclass
class _Known:
    """What a worker has learnt of the user's model."""

    padding_id: int | None
    # The few requests that harm is measured on, again and again, with the original's answers.
    harm_references: dict[int, tuple[Call, Answer, Steps]] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)


_known: WeakKeyDictionary[State, _Known] = WeakKeyDictionary()


def _known_to(state: State) -> _Known:
    if state not in _known:
        _known[state] = _Known(find_padding_id(state.original, state.requests.get(0)))
    return _known[state]


def _metric(state: State, name: str) -> Metric:
    metrics = _known_to(state).metrics
    if name not in metrics:
        metrics[name] = UserMetric(name) if is_users_own(name) else get_metric(name)
    return metrics[name]


def _asker(state: State, request: int, follows_tokens: bool) -> Asker:
    call = state.requests.get(request)
    return Asker(state.original, call, _known_to(state).padding_id, follows_tokens)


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


@handles(MeasureHarm)
@torch.inference_mode()
def measure_harm(state: State, metric: str, request: int) -> list[float]:
    judge, references = _metric(state, metric), _known_to(state).harm_references
    asker = _asker(state, request, follows_tokens=True)
    if request not in references:
        answer, steps = asker.ask_original()
        if one_pass := as_one_pass(answer):
            asker.call = one_pass
            answer, steps = asker.ask_original()
        # The model may write its next output over this one.
        copies = {path: tensor.clone() for path, tensor in answer.tensors.items()}
        references[request] = asker.call, replace(answer, tensors=copies), steps
    asker.call, reference, steps = references[request]
    return judge.harm(reference, asker.ask(state.model, steps, state.prepare))
