"""Which kernel suits each layer.

The model's graphs are lowered once for each kernel, with that on every layer that can have it, and
the executor times each layer in its place. These times only steer: the choice is then checked and
timed like any other variant.
"""

import time
from collections import defaultdict
from dataclasses import replace

from torchmedic.kernels.registry import all_kernels
from torchmedic.records.protocol.measure import ChooseKernels
from torchmedic.records.run import Layers, Variant
from torchmedic.runtime.model import runtime_of
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.variant import tuned
from torchmedic.worker.settling import time_nodes, typical_request, versions_for
from torchmedic.worker.state import State

# To beat the noise of so few calls, a rival must take less than this share of the default's time.
_MAX_WINNING_RATIO = 0.93
_MIN_CALLS, _MAX_CALLS = 3, 15


@handles(ChooseKernels)
def choose(state: State, variant: Variant, seconds: float, lean: bool = False) -> Layers:
    model = tuned(state, variant)
    runtime = runtime_of(model)
    assert runtime is not None
    request = typical_request(state)
    layers = [layer for each in versions_for(model, request) for layer in each.lowered.layers]
    options = runtime.context.options
    families = (*options.families, "torch")
    names = {
        kind.name
        for kind in all_kernels()
        if kind.family in families and not (lean and kind.grows_weights)
    }
    # By layer and kernel: the least time that it took.
    best: defaultdict[str, dict[str, float]] = defaultdict(dict)
    defaults: dict[str, str] = {}
    for name in (None, *sorted(names)) if layers else ():
        hints = {layer.name: {"kernel": name} for layer in layers if name}
        runtime.lower_again(
            replace(options, lean=lean, hints=Variant({}, options.hints).with_layers(hints).layers)
        )
        kernels = {
            layer.name: layer.kernel.name
            for graphs in runtime.all_graphs()
            for version in graphs.versions
            for layer in version.lowered.layers
        }
        defaults = defaults or kernels
        deadline = time.perf_counter() + seconds / (len(names) + 1)
        for count in range(_MAX_CALLS if name is None or kernels != defaults else 0):
            if count >= _MIN_CALLS and time.perf_counter() > deadline:
                break
            spent: defaultdict[str, float] = defaultdict(float)
            for node, taken in time_nodes(model, request)[0].items():
                spent[node.place.module] += taken
            for layer, kernel in kernels.items():
                best[layer][kernel] = min(best[layer].get(kernel, spent[layer]), spent[layer])

    own = {layer.name: layer.kernel.name for layer in layers}
    choices = {}
    for layer, times in best.items():
        winner = min(times, key=lambda kernel: times[kernel])
        if not times[winner] < _MAX_WINNING_RATIO * times[defaults[layer]] or not all(
            times.values()
        ):
            winner = defaults[layer]
        if winner != own[layer]:
            choices[layer] = {"kernel": winner}
    return choices
