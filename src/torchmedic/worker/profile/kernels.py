"""Names the kernels that a call ran on."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchmedic.worker.profile.native_output import output_to
from torchmedic.worker.profile.onednn_log import parse

_MOST = 3


@contextmanager
def watch_kernels(wanted: bool = True) -> Iterator[list[str]]:
    """On exit, the list holds oneDNN's kernels or, if none ran, the operators that took longest."""
    names: list[str] = []
    if not wanted:
        yield names
        return
    with tempfile.TemporaryFile() as log:
        with ExitStack() as stack:
            if torch.backends.mkldnn.is_available():
                stack.enter_context(output_to(log))
                stack.enter_context(torch.backends.mkldnn.verbose(1))
            profile = stack.enter_context(torch.autograd.profiler.profile())
            yield names
        log.seek(0)
        runs = parse(log.read().decode(errors="replace"))
    found = [f"oneDNN {run.primitive} {run.kernel}" for run in runs if run.primitive != "reorder"]
    events = [event for event in profile.function_events if "::" in event.name]
    # A fused path is the outermost operator; a conv's backend is the innermost that does the work.
    fused = [event.name for event in events if event.name.endswith(("_layer_fwd", "_attention"))]
    longest = sorted(events, key=lambda event: -event.self_cpu_time_total)[:1]
    names += list(dict.fromkeys(fused[:1] or found or [event.name for event in longest]))[:_MOST]
