"""Time goes into moving tensors between memory layouts.

oneDNN computes convs in layouts of its own. With contiguous tensors it reorders each conv's input,
weight and output on every call. Channels-last spares the activations, until a call such as
contiguous() or reshape() drops that layout and the next conv has to restore it.

Evidence: the reorders in oneDNN's log, and each module after which a conv gets contiguous input
that was channels-last. It fires where reorders take 15% of the time, or a drop takes 2%.

Cost: the time of the reorders, and of restoring the layout.

Fix: graph=on, which keeps one layout. In a module that drops the layout, remove the call or
give it memory_format=torch.channels_last.
"""

from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.records.observation import Observation

INFERENCE_ONLY = True
_LEAST_REORDER_SHARE, _LEAST_DROP_SHARE = 0.15, 0.02


def _drops(seen: Observation) -> Symptoms:
    seconds = sum(seen.drops.values())
    if seconds and seconds >= _LEAST_DROP_SHARE * seen.seconds:
        worst = max(seen.drops, key=lambda module: seen.drops[module])
        more = f" (and {len(seen.drops) - 1} more)" if len(seen.drops) > 1 else ""
        message = (
            f"{place(worst)}{more} drops channels-last before a conv; restoring it takes "
            f"{seconds / seen.seconds:.0%} of the time"
        )
        advice = "Keep the layout there."
        yield Symptom(worst, message, {"drops": seen.drops}, seconds / seen.seconds, advice=advice)


def check(evidence: Evidence) -> Symptoms:
    before = evidence.before
    if before.reorder_share >= _LEAST_REORDER_SHARE:
        share = before.reorder_share
        message = f"oneDNN reorders {before.reorders} tensors a request, in {share:.0%} of the time"
        details = {"reorders": before.reorders, "reorder_share": share}
        yield Symptom(None, message, details, share, fixes=[DEFAULTS])
    yield from _drops(before)
