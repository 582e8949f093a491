"""A small output is a view of a large tensor, so whoever keeps it keeps all of that tensor.

`hidden[:, 0]` copies nothing. A list of such embeddings then holds every token's state, and looks
like a leak although the model keeps nothing.

Evidence: each output's size against that of the memory behind it. It fires where that memory was
made during the request, is 4 times the size of the outputs that share it, and is 32 KiB more.

Cost: the bytes that each kept output holds beyond its own.

Fix: return a .clone() of the view. .contiguous() copies nothing where the batch is 1.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import where
from torchmedic.core.units import KIB, format_size

_LEAST_RATIO, _LEAST_BYTES = 4, 32 * KIB
_EXAMPLE_OUTPUTS = 1000


def check(evidence: Evidence) -> Symptoms:
    found = evidence.before.pinned
    if not found or found.held < max(_LEAST_RATIO * found.size, found.size + _LEAST_BYTES):
        return
    message = (
        f"the output{found.path} of {found.size:,} bytes, cut {where(found.module, found.line)}, "
        f"is a view that holds {found.held:,} bytes"
    )
    fix = (
        f"Fix: add .clone() there. {_EXAMPLE_OUTPUTS:,} kept outputs then hold "
        f"{format_size(_EXAMPLE_OUTPUTS * found.size)} in place of "
        f"{format_size(_EXAMPLE_OUTPUTS * found.held)}."
    )
    yield Symptom(found.module, message, asdict(found), size=found.held - found.size, edit=fix)
