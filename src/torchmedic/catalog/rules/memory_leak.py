"""The model keeps tensors from every request, so memory grows without end.

The usual holders are a list of outputs kept for debugging, a forward hook that appends, and a
state that is concatenated and never reset.

Evidence: the tensors made during a request that are still alive once its output is dropped. The
same request is repeated, so a cache by shape does not count, and it fires only if the total still
rises in the second half of the repeats. A bounded history that is longer than the repeats looks
the same, so the finding gives their number, and is dropped if the replay's growth refutes it.

Cost: the bytes kept for each request.

Fix: no knob helps. Clear or bound the holder, which is named if it is a module's attribute.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.core.units import MIB, format_size

# Less than this can hide in memory that the process already had.
_CLEAR_BYTES = 32 * MIB


def check(evidence: Evidence) -> Symptoms:
    if not (kept := evidence.before.kept):
        return
    memory = evidence.memory
    expected = kept.per_request * memory.requests if memory else 0
    if memory and expected > _CLEAR_BYTES and memory.kept < expected / 4:
        return  # It stopped, later than the repeats could see.
    size, where = format_size(kept.per_request), place(kept.module)
    if kept.attribute:
        message = f"{where} keeps {size} more in .{kept.attribute} with each request"
    else:
        message = f"{size} made in {where} stays alive after each request"
    message += f", and still did after {kept.calls}"
    total = memory.kept if memory else kept.per_request * kept.calls
    advice = "Clear or bound what holds it."
    yield Symptom(kept.module, message, asdict(kept), size=total, advice=advice)
