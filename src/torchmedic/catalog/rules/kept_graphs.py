"""Tensors that are kept across steps hold their graphs, with all the activations in them.

The usual holders are a running sum of losses, a list of outputs that were made outside no_grad(),
and a recurrent state that is never detached.

Evidence: after each call, the program's resident memory and the number of calls whose graphs are
alive. Calls that wait for the same backward pass count once. It fires where that number rises by
8, and memory by 32 MiB with it. The holder is the variable from which the most nodes are reached.

Cost: the growth of the program's own process.

Fix: keep a number or a detached tensor, and evaluate under torch.no_grad().
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._heap import LEAST_BYTES
from torchmedic.catalog.rules._wording import at
from torchmedic.core.units import format_size

_LEAST_GRAPHS = 8
_CODE = ["total += loss.item()", "outputs.append(output.detach())"]


def check(evidence: Evidence) -> Symptoms:
    kept = evidence.program.graphs
    if kept and kept.count >= _LEAST_GRAPHS and kept.growth >= LEAST_BYTES:
        message = (
            f"{kept.holder or 'the program'}{at(kept.line)} keeps the graphs of {kept.count:,} "
            f"calls alive, and memory grew by {format_size(kept.growth)} with them, "
            f"{kept.growth / evidence.program.peak:.0%} of the program's peak"
        )
        fix = "Fix: keep .item() or .detach() of it, or make it under torch.no_grad()."
        yield Symptom(None, message, asdict(kept) | {"code": _CODE}, size=kept.growth, edit=fix)
