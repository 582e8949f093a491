"""The settings of a model that trains, which gets no graph.

They change how activations lie in memory and how the CPU treats subnormal numbers, and nothing
else. Parameters, buffers and gradients stay as they are, so optimizers and checkpoints see an
ordinary model.
"""

from typing import Any

from torch import nn

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.errors import Unavailable
from torchmedic.graph.options import Options
from torchmedic.records.run import Variant
from torchmedic.runtime.context import Policy
from torchmedic.runtime.denormals import flush_denormals, require_flush
from torchmedic.runtime.model import Run, Runtime
from torchmedic.runtime.training.backward import flush_during_backward
from torchmedic.runtime.training.channels_last import to_channels_last


def tune_for_training(model: nn.Module, variant: Variant) -> Runtime:
    """`skipped` of the result names the knobs that have no effect."""
    runtime = Runtime(model, Options.of(variant), Policy())
    runtime.adopt(replacing=True)
    runtime.wants_graphs, runtime.follows_a_recipe = False, True
    for name, value in active(variant.knobs, process=False).items():
        try:
            if not get_knob(name).suits_training(value):
                raise Unavailable("it is for inference, and this model trains")
            if name == "layout":
                to_channels_last(runtime)
            else:
                require_flush()
                runtime.contexts.append(flush_denormals)
                runtime.wrappers.append(_flush_backward_too)
        except Unavailable as error:
            runtime.skipped[name] = error.message
    return runtime


def _flush_backward_too(run: Run, args: Any, kwargs: Any) -> Any:
    output = run(*args, **kwargs)
    flush_during_backward(output)
    return output
