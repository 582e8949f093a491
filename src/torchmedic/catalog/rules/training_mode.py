"""The target hands over its model in training mode.

A new module is in training mode until eval() is called. Dropout then drops values, and batch norm
uses and stores each batch's statistics, so the answers change. Apart from that, a call outside
no_grad() or inference_mode() keeps activations for a backward pass that never comes.

torchmedic measures every model in eval() under inference_mode(), so no speed-up that it reports
comes from these two. If your service runs the model as the target builds it, it pays for both.

Evidence: the modules in training mode, and those among them that then compute something else.

Cost: the request timed with gradients on, and the bytes that autograd saves.

Fix: call model.eval(), and serve under torch.inference_mode().
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.core.units import format_size

INFERENCE_ONLY = True


def check(evidence: Evidence) -> Symptoms:
    if not (training := evidence.before.training):
        return
    changed, ratio = training.changed, training.grad_ratio
    message = "the model came in training mode"
    if changed:
        more = f" and {len(changed) - 1} more" if changed[1:] else ""
        message += f", which changes the results of {place(changed[0])}{more}"
    if ratio:
        message += (
            f"; a forgotten no_grad would hold {format_size(training.saved_bytes)} a request "
            f"and take {ratio:.2f}x the time"
        )
    yield Symptom(
        changed[0] if changed else "",
        message,
        asdict(training),
        max(0, 1 - 1 / ratio) if ratio else 0,
        training.saved_bytes,
        advice="Use eval() and inference_mode(), as these figures do.",
        wrong=bool(changed),
    )
