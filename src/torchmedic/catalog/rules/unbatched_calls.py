"""The program calls a model on one sample at a time, where a batch would be faster.

Each call pays for its Python, and reads all of the weights, whether it has one sample or many.

Evidence: at least 32 calls of one sample, from a loop whose source hands nothing from one call's
result to the next call. The recorded calls are joined into batches of 4, 16, 64 and 256, padded
with zeros where they differ in length. It fires where every sample keeps its output, and the best
size is twice as fast.

Cost: the time in those calls.

Fix: call the model on batches of the size that the finding gives.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing

LEAST_CALLS, _LEAST_GAIN = 32, 2.0


def check(evidence: Evidence) -> Symptoms:
    for model in evidence.program.models:
        cure, size = model.replays.cures.get("unbatched-calls"), model.replays.batch_size
        if cure and cure.speedup >= _LEAST_GAIN:
            yield costing(
                evidence.program,
                f"{model.name} gets {model.calls:,} calls of one sample{at(model.line)}",
                model.line,
                model.seconds,
                f"call it on {cure.change} of {size}, which gave each sample the same output",
                [
                    f"for start in range(0, len(samples), {size}):",
                    f"    batch = samples[start : start + {size}]  # one call for all of these",
                ],
                cure=cure,
                batch_size=size,
                model=model.name,
            )
