"""The figures of a generating workload, and a fair comparison of texts of unlike length."""

import statistics
from collections.abc import Mapping, Sequence

from torchmedic.records.protocol.measure import Samples
from torchmedic.records.run import Metric


def token_metrics(samples: Mapping[str, Sequence[float]]) -> dict[str, Metric]:
    """The median time to the first token, and the tokens a second after it."""
    if not any(samples.get("tokens", ())):
        return {}
    rows = zip(samples["latency"], samples["first_token"], samples["tokens"], strict=True)
    latency, first, tokens = zip(*(row for row in rows if row[-1]), strict=True)
    metrics = {
        "first_token": Metric(statistics.median(first), "s"),
        "tokens": Metric(statistics.fmean(tokens), ""),
    }
    if later_tokens := sum(tokens) - len(tokens):
        seconds = sum(latency) - sum(first)
        metrics["tokens_per_second"] = Metric(later_tokens / seconds, "")
    return metrics


def seconds_for_equal_work(own: Samples, baseline: Samples) -> float:
    """What a block would have taken with as many tokens in each request as the baseline wrote.

    A variant must not win by ending its text sooner, nor lose by going on for longer.
    """
    total = 0.0
    requests = zip(
        own["latency"], own["first_token"], own["tokens"], baseline["tokens"], strict=True
    )
    for latency, first, written, wanted in requests:
        if written == wanted or not (written and wanted):
            total += latency
        elif written == 1:
            # No later step was timed. The first, which also reads the prompt, is no quicker.
            total += latency * wanted
        else:
            total += first + (latency - first) * (wanted - 1) / (written - 1)
    return total
