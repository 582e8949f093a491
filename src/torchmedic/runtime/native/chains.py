"""Runs neighbouring layers as one chain, so that the images between them stay in the cache.

These are the layers of an inverted residual block, and a network's first conv with its pool.
"""

from typing import Any

from torch import Tensor, fx, nn

from torchmedic.kernels.native import max_pool
from torchmedic.kernels.native.base import NativeConvKernel
from torchmedic.kernels.native.chain import Chain, can_chain
from torchmedic.kernels.native.library import CKernel, CLayer
from torchmedic.kernels.operation import NO_ACTIVATION
from torchmedic.runtime.groups import FusedGroup
from torchmedic.runtime.native.modules import guarded_windows
from torchmedic.runtime.origin import Origin
from torchmedic.runtime.overrides import is_plain
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.tracing.graph import Trace

# Each of these pairs hands over an image that is large for the arithmetic done on it.
_PAIRS = {
    (CKernel.STEM, CKernel.MAX_POOL),
    (CKernel.STEM, CKernel.DEPTHWISE),
    (CKernel.CONV, CKernel.DEPTHWISE),
    (CKernel.DEPTHWISE, CKernel.CONV),
}
# Every band of rows reads all the weights, so they must stay in the cache too.
_MAX_WEIGHTS = 64 * 1024


class ChainedLayers(nn.Module):
    """Stands for `steps`, which run one by one for inputs that the chain does not take."""

    def __init__(self, layers: list[CLayer], steps: list[nn.Module]) -> None:
        super().__init__()
        # The chain points into these kernels' weights.
        self.kernels = [step.layer.kernel for step in steps if isinstance(step, FusedGroup)]
        last = steps[-1] if isinstance(steps[-1], FusedGroup) else None
        self.chain = Chain(layers, last.layer.activation if last else NO_ACTIVATION)
        self.may_overwrite_residual = bool(last and last.may_overwrite_residual)
        self.steps = steps
        self.training = False

    def forward(self, x: Any, *residual: Any) -> Tensor:
        output = None
        if all(map(is_plain, residual)):
            added = residual[0] if residual else None
            output = self.chain.run(x, added, self.may_overwrite_residual)
        if output is not None:
            return output
        for step in self.steps[:-1]:
            x = step.forward(x)
        result: Tensor = self.steps[-1].forward(x, *residual)
        return result


def chain_layers(plan: Plan, trace: Trace) -> int:
    """A graph pass, which comes after fusion. Returns the number of chains."""
    count = 0
    taken: set[fx.Node] = set()
    for start in list(trace.graph.nodes):
        if start in taken:
            continue
        nodes, layers = _longest_chain(trace, start)
        if len(nodes) > 1:
            taken.update(nodes)
            _replace(plan, trace, nodes, layers)
            count += 1
    return count


def _longest_chain(trace: Trace, node: fx.Node) -> tuple[list[fx.Node], list[CLayer]]:
    nodes: list[fx.Node] = []
    layers: list[CLayer] = []
    while layer := _describe(trace, node, layers[-1] if layers else None):
        longer = [*layers, layer]
        if not can_chain(longer) or sum(map(_weight_count, longer)) > _MAX_WEIGHTS:
            break
        if layers and (layers[-1].kernel, layer.kernel) not in _PAIRS:
            break
        nodes.append(node)
        layers.append(layer)
        # Only the last layer can take a residual, and only its output is kept.
        after = node.next
        takes_residual = len(node.args) > 1
        if takes_residual or list(node.users) != [after] or after.args.count(node) != 1:
            break
        if after.args[0] is not node:
            break
        node = after
    return nodes, layers


def _weight_count(layer: CLayer) -> int:
    if layer.kernel == CKernel.MAX_POOL:
        return 0
    taps = layer.y.size * layer.x.size
    return int(taps * layer.in_channels // layer.groups * layer.out_channels)


def _describe(trace: Trace, node: fx.Node, before: CLayer | None) -> CLayer | None:
    """The layer that `node` calls, as the C code sees it, if that can run it."""
    step = trace.target(node)
    if node.kwargs:
        return None
    if isinstance(step, FusedGroup):
        layer, kernel = step.layer, step.layer.kernel
        if isinstance(kernel, NativeConvKernel) and layer.rank == 4 and not layer.outer_padding:
            return kernel.describe(layer.activation)
    elif type(step) is nn.MaxPool2d and before is not None:
        windows = guarded_windows(step, trace.guards)
        return max_pool.describe(windows, before.out_channels) if windows else None
    return None


def _replace(plan: Plan, trace: Trace, nodes: list[fx.Node], layers: list[CLayer]) -> None:
    residual = nodes[-1].args[1:]
    inputs: list[Any] = [nodes[0].args[0], *residual]
    steps = [trace.target(node) for node in nodes]
    module = ChainedLayers(layers, steps)
    origin = _joined_origin([plan.origins[step] for step in steps], bool(residual))
    plan.origins[module] = origin
    trace.replace(nodes, module, inputs)


def _joined_origin(origins: list[Origin], has_residual: bool) -> Origin:
    graph = fx.Graph()
    value: Any = graph.placeholder("x")
    residual: Any = graph.placeholder("residual") if has_residual else None
    for origin in origins:
        if origin.graph is None:
            value = graph.call_module(origin.name, (value,))
        else:
            inputs = origin.graph.find_nodes(op="placeholder")
            value = graph.graph_copy(
                origin.graph, dict(zip(inputs, (value, residual), strict=False))
            )
    graph.output(value)
    return Origin(origins[0].name, graph)
