"""Each new input shape builds new oneDNN kernels, which cost time and pin the heap.

oneDNN and ideep each keep up to 1024 kernels, one for each layer and shape. These small,
long-lived blocks land between large, short-lived activations, so freed memory can be neither
reused nor returned. torch.profiler shows none of it.

Evidence: the kernels built for a new shape, from oneDNN's log, and the growth of a fresh process
over the requests. It fires where building takes 5% of the time, or where the process holds 32 MiB
more than its largest request explains.

Cost: that growth, and the time spent building.

Fix: graph=on, whose kernels build nothing per shape; or a small `cache`, often with another
`allocator`; or `bucket`, which pads to a few shapes and needs --allow pad. `--goal memory` shows
what each costs in latency.
"""

from dataclasses import asdict

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, thread_growth
from torchmedic.catalog.rules._heap import LEAST_BYTES, unexplained
from torchmedic.core.units import format_size, format_time
from torchmedic.records.run import Knobs

_LEAST_SHARE = 0.05
_FIXES: list[Knobs] = [DEFAULTS, {"cache": 16}, {"cache": 128}, {"bucket": "pow2"}]


def check(evidence: Evidence) -> Symptoms:
    churn, memory = evidence.before.churn, evidence.memory
    if not churn or not churn.kernels:
        return
    # Only a request of a new size builds anything.
    sizes, requests = (memory.sizes, memory.requests) if memory else (1, 1)
    share = churn.share * sizes / max(1, requests)
    held = unexplained(memory) - thread_growth.added_bytes(evidence) if memory else 0
    # The profile does not see the activations that a backward pass keeps.
    grows = sizes > 8 and held >= LEAST_BYTES and not evidence.train
    if memory and not grows and share < _LEAST_SHARE:
        return
    kernels = "a kernel" if round(churn.kernels) <= 1 else f"{churn.kernels:.0f} kernels"
    message = (
        f"each new input shape makes oneDNN build {kernels}, which takes "
        f"{format_time(churn.seconds)} ({share:.0%} of the time)"
    )
    details = asdict(churn) | {"sizes": sizes, "requests": requests}
    if memory and grows:
        message += f". Over {requests} requests of {sizes} sizes, memory grows by "
        message += format_size(memory.growth)
        if memory.caches is not None:
            message += f", and only {format_size(memory.caches + memory.kept)} of that is in use"
        details |= {"growth": memory.growth, "live": memory.caches, "free": memory.free}
    yield Symptom(None, message, details, share, memory.growth if memory and grows else 0, _FIXES)
