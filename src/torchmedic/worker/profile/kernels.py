"""Names the kernels that a call ran on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchmedic.worker.profile.onednn_log import listening

_MOST = 3


@contextmanager
def watch_kernels(wanted: bool = True) -> Iterator[list[str]]:
    """On exit, the list holds oneDNN's kernels or, if none ran, the operators that took longest."""
    names: list[str] = []
    if not wanted:
        yield names
        return
    with listening() as logged, torch.autograd.profiler.profile() as profile:
        yield names
        runs = [event for event in logged() if event.action == "exec"]
    found = [f"oneDNN {run.primitive} {run.kernel}" for run in runs if run.primitive != "reorder"]
    events = [event for event in profile.function_events if "::" in event.name]
    # A fused path is the outermost operator; a conv's backend is the innermost that does the work.
    fused = [event.name for event in events if event.name.endswith(("_layer_fwd", "_attention"))]
    longest = sorted(events, key=lambda event: -event.self_cpu_time_total)[:1]
    names += list(dict.fromkeys(fused[:1] or found or [event.name for event in longest]))[:_MOST]
