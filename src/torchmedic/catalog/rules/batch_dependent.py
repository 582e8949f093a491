"""A sample's answer depends on its neighbours in the batch, or on its padding.

The usual causes are attention or a recurrent layer without batch_first, a mean or a softmax over
the wrong dimension, and pooling that takes no notice of the mask.

Evidence: one sample of a recorded batch is run alone, in another row and among other neighbours,
and the most padded sample without its padding. It fires where a float output changes by 1e-3 of
its largest value, and the program's own calls show that the first dimension holds independent
samples. They do so by a list of texts, by a padding mask, by rows that come again in another
batch, or by batches of several sizes. Time steps, a set and a graph's nodes are meant to mix.

`torchmedic check -- COMMAND` exits with 1 for it. Under --recipe it does so only if the model as
it is does not have the fault.

Fix: keep the samples apart in the module that the finding names, and mask the padding.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.catalog.rules._wording import at

_CURES = {
    "neighbours": (
        "keep the samples apart: give such a layer batch_first=True, and never reduce over dim 0",
        "nn.MultiheadAttention(..., batch_first=True)  # or nn.LSTM, nn.TransformerEncoderLayer",
    ),
    "padding": (
        "pass the mask to attention, and leave the padding out of each mean or maximum",
        "pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)",
    ),
}


def check(evidence: Evidence) -> Symptoms:
    for model in evidence.program.models:
        found = model.replays.mixing
        if not (found and found.shown):
            continue
        line = (found.module and model.births.get(found.module)) or model.line
        message = (
            f"a sample's output from {model.name} changes by {found.error:.2%} of its largest "
            f"value with its {found.cause}"
        )
        message += f", first in {place(found.module)}" if found.module else ", in the call"
        fix, code = _CURES[found.cause]
        details = asdict(found) | {"line": line, "code": [code], "model": model.name}
        yield Symptom(found.module, message + at(line), details, edit=f"Fix: {fix}.", wrong=True)
