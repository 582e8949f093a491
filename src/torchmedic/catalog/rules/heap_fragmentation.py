"""The allocator holds much more freed memory than any request needs.

glibc returns memory only from the top of a heap, so one small, live block pins all the free space
below it. It looks like a leak from outside, and no tensor accounts for it.

Evidence: resident memory after the requests, less what glibc counts as live, in a fresh process.
It fires where that is 32 MiB more than twice the largest request's activations. Where kernel
caches are the cause, shape-churn is reported in its place.

Cost: the freed memory that the allocator has not given back.

Fix: another `allocator`. What calling threads add is reported as thread-growth.
"""

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, shape_churn, thread_growth
from torchmedic.catalog.rules._heap import LEAST_BYTES, working_set
from torchmedic.core.units import format_size
from torchmedic.records.run import Knobs

INFERENCE_ONLY = True
_FIXES: list[Knobs] = [{"allocator": name} for name in ("jemalloc", "tcmalloc", "mimalloc")]


def check(evidence: Evidence) -> Symptoms:
    memory = evidence.memory
    if not memory or memory.free is None:
        return
    if memory.free - working_set(memory) - thread_growth.added_bytes(evidence) < LEAST_BYTES:
        return
    if any(symptom.size for symptom in shape_churn.check(evidence)):
        return
    message = (
        f"after {memory.requests} requests the allocator keeps {format_size(memory.free)} of freed "
        f"memory, though one request's activations take only {format_size(memory.activations)}"
    )
    details = {"free": memory.free, "growth": memory.growth, "activations": memory.activations}
    yield Symptom(None, message, details, size=memory.free, fixes=_FIXES)
