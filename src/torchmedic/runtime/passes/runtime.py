"""Serve the verified calls from torch.compile, ONNX Runtime or OpenVINO."""

import copy
from dataclasses import replace

from torchmedic.calls.layout import OutputLayout, is_channels_last
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Value
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.runtimes.served import Served
from torchmedic.runtime.structure import dtype_name


def rewrite(plan: Plan, value: Value) -> None:
    entry, inputs = plan.entry, copy.copy(plan.entry.verified)
    if not inputs.specs:
        raise Unavailable("a runtime needs the shapes in the recipe's [verified] inputs")
    if any(spec.in_list for spec in inputs.specs):
        raise Unavailable("a runtime takes tensors, and the model takes a list of them")
    if clash := [name for name in ("prepack", "fuse", "winograd") if plan.knobs.get(name) == "on"]:
        raise Unavailable(f"a runtime brings its own kernels, and cannot be used with {clash[0]}")
    if entry.cast:  # The runtime gets the inputs after the cast.
        outer = dtype_name(entry.cast.outer) if entry.cast.outer else "float32"
        inputs.specs = [
            replace(spec, dtype=dtype_name(entry.cast.inner))
            if (spec.dtype or "float32") == outer
            else spec
            for spec in inputs.specs
        ]
    served = Served(plan.root, str(value), inputs, entry.calls)
    try:
        served.prepare()
    except Unavailable as error:
        entry.calls.standing_reason = error.message
        raise
    plan.wrap(plan.root, served.attach)
    channels_last = any(map(is_channels_last, plan.root.parameters()))
    entry.layout = entry.layout or OutputLayout(plan.hint("", "output_order", []), channels_last)
    # Its layers are out of reach, so the accuracy check can judge only the whole.
    plan.origins = {plan.root: plan.origins[plan.root]}
