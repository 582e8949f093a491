"""Profiles a model with the real worker function, in the test's own process."""

from unittest import mock

from torch import nn

from torchmedic.records.channel import decode, encode
from torchmedic.records.run import Variant
from torchmedic.worker.load import variant
from torchmedic.worker.load.hubs import Target
from torchmedic.worker.profile import rates
from torchmedic.worker.profile.observe import observe
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

# Measuring these would take most of each test's time.
MACHINE = {
    "peak_gflops": lambda seconds, dtype=None: 80.0,
    "contention": lambda seconds: 1.0,
    "bandwidth": lambda: 8e9,
    "seconds_per_fault": lambda: 1e-6,
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def hold(model, inputs=None, shapes=(), knobs=None):
    state = State(None)
    with mock.patch.object(variant, "load_target", lambda workload: Target(model, inputs)):
        variant.build(state, Workload("net.py:build", shapes))
    variant.rewrite(state, Variant(knobs or {}))
    return state


def profile(model, inputs=None, shapes=(), knobs=None, seconds=0.05, latency=0.0):
    state = hold(model, inputs, shapes, knobs)
    with mock.patch.multiple(rates, **MACHINE):
        reply = observe(state, seconds, knobs is None, latency, check_mode=True)
    return decode(encode(reply)).observation


def line_of(function, offset=0):
    """The end of a `line` that points into `function`."""
    code = function.__code__
    return f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno + offset}"
