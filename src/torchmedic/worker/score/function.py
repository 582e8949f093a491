"""`--metric file.py:name`: the user's own function as a metric."""

import math
import numbers
from typing import Any

import numpy as np
from torch import Tensor

from torchmedic.catalog.metrics import Answer, Metric
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.scores import Sample
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.targets import import_name

_HINT = "write name(reference, output, request), and return one number; higher is better"


class UserMetric(Metric):
    """It gets whole outputs, so a request is one sample, and a generation runs freely."""

    follows_tokens = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = import_name(name)
        if not callable(self.function):
            kind = type(self.function).__name__
            raise TorchmedicError(f"--metric {name} is a {kind}, and no function", _HINT)

    def extract(self, answer: Answer) -> Any:
        return answer.output

    def compare(self, reference: Any, output: Any, request: Any) -> list[Sample]:
        try:
            score = self.function(reference, output, request.copy())
        except (Exception, SystemExit) as error:
            message = f"--metric {self.name} raised {summarise(error)}"
            raise TorchmedicError(message, _HINT) from error
        if isinstance(score, Tensor | np.ndarray | np.generic) and math.prod(score.shape) == 1:
            score = score.item()
        if not isinstance(score, numbers.Real):
            kind = type(score).__name__
            raise TorchmedicError(f"--metric {self.name} returned a {kind}, not a number", _HINT)
        if not math.isfinite(score):
            raise TorchmedicError(f"--metric {self.name} returned {score}", _HINT)
        return [Sample(float(score))]

    def harm(self, reference: Answer, output: Answer) -> list[float]:
        """The function may be a step, so the relative squared error of the floats stands in."""
        errors = []
        for path, expected in reference.floats().items():
            got = output.tensors.get(path)
            if got is None or got.shape != expected.shape:
                errors.append(1.0)
                continue
            gap, size = (got - expected).double().nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
            if path in reference.padding:
                gap, size = (each.masked_fill(reference.padding[path], 0) for each in (gap, size))
            errors.append(float((gap.norm() / size.double().norm()).square().nan_to_num(0, 1)))
        if errors:
            return [sum(errors)]
        [perfect] = self.compare(reference.output, reference.output, output.request)
        [reached] = self.compare(reference.output, output.output, output.request)
        return [max(0.0, perfect.score - reached.score)]
