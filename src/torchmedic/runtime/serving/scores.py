"""Scores a lossy graph on the calls that are checked."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import leaves, tensors
from torchmedic.catalog.metrics import Answer, Misfit, get_metric
from torchmedic.runtime.context import Context


def add_score(context: Context, module: nn.Module, arguments: Any, got: Any, expected: Any) -> None:
    """Adds to the model's score. If that falls short, its graphs are exact from then on."""
    policy, counts = context.policy, context.counts
    metric = get_metric(policy.metric or counts.metric)
    request = SimpleNamespace(args=arguments[0], kwargs=arguments[1])
    batch_sizes = {len(tensor) for tensor in tensors(arguments) if tensor.dim()}

    def extract(output: Any) -> Any:
        found = {path: leaf.detach() for path, leaf in leaves(output) if isinstance(leaf, Tensor)}
        return metric.extract(Answer(module, request, output, found, {}, batch_sizes))

    problem = None
    try:
        with torch.no_grad():
            samples = metric.compare(extract(expected), extract(got), request)
    except Misfit as misfit:
        samples, problem = [], f"{metric.name} does not fit its output ({misfit})"
    scores = [sample.score for sample in samples if sample.count]
    counts.metric = metric.name
    counts.scored += len(scores)
    counts.score_sum += sum(scores)
    if policy.min_score is None:
        return
    if counts.scored and not counts.score_sum / counts.scored >= policy.min_score:
        problem = (
            f"its {metric.name} is {counts.score_sum / counts.scored:.4f}, under {policy.min_score}"
        )
    if problem:
        context.tell(f" goes back from {context.options.precision} to its exact graph: {problem}")
        context.options = replace(context.options, precision=None)
