"""Joins each run of native layers in a graph into one stretch, which is one call from the graph."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import fx, nn

from torchmedic.kernels.native import max_pool, mean_pool
from torchmedic.kernels.native.base import NativeConvKernel
from torchmedic.kernels.native.chain import Chain
from torchmedic.kernels.native.stretch import Step, Stretch
from torchmedic.runtime.entry import Run
from torchmedic.runtime.groups import FusedGroup
from torchmedic.runtime.layers import obstacle, packed_layer
from torchmedic.runtime.native import modules
from torchmedic.runtime.native.chains import ChainedLayers
from torchmedic.runtime.packed import PackedLayer
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.tracing.graph import Trace


class StretchOfLayers(nn.Module):
    """`one_by_one` runs the same kernels as separate steps, and gives the same bits."""

    # While this is above 0, someone watches the calls of single layers.
    watchers: ClassVar[int] = 0

    def __init__(self, stretch: Stretch, layers: list[PackedLayer], one_by_one: Run) -> None:
        super().__init__()
        self.stretch, self.layers, self.one_by_one = stretch, layers, one_by_one
        # The stretch points into these kernels' weights. A layer may be given another later.
        self.kernels = [layer.kernel for layer in layers]
        self.training = False

    def forward(self, *inputs: Any) -> Any:
        outputs = None
        if not self.watchers and [layer.kernel for layer in self.layers] == self.kernels:
            outputs = self.stretch.run(inputs)
        return self.one_by_one(*inputs) if outputs is None else outputs


@contextmanager
def layer_by_layer() -> Iterator[None]:
    """For checks and profiles: each layer of a stretch is called, as it would be outside one."""
    StretchOfLayers.watchers += 1
    try:
        yield
    finally:
        StretchOfLayers.watchers -= 1


@dataclass(frozen=True)
class _Member:
    """A node as a step of a stretch. Without a chain, it concatenates its sources."""

    chain: Chain | None
    sources: tuple[Any, ...]
    channels: int
    layer: PackedLayer | None = None


def join_stretches(plan: Plan, trace: Trace) -> int:
    """A graph pass, which comes after all others. Returns the number of stretches."""
    runs: list[dict[fx.Node, _Member]] = [{}]
    for node in trace.graph.nodes:
        member = _weighted(plan, trace, node) or _following(trace, node, runs[-1])
        if member:
            runs[-1][node] = member
        elif runs[-1]:
            runs.append({})
    stretches = [members for members in runs if len(members) > 1]
    # From the end, since a replacement takes nodes away that later members have as sources.
    for members in reversed(stretches):
        _replace(trace, members)
    return len(stretches)


def _weighted(plan: Plan, trace: Trace, node: fx.Node) -> _Member | None:
    """A conv, with whatever was fused into it or chained to it."""
    step = trace.target(node)
    if node.kwargs or not all(isinstance(source, fx.Node) for source in node.args):
        return None
    if isinstance(step, ChainedLayers):
        return _Member(step.chain, node.args, step.chain.out_channels)
    if isinstance(step, FusedGroup) and not step.tests_inputs:
        layer = step.layer
    elif type(step) is nn.Conv2d and len(node.args) == 1 and _is_on_a_kernel(plan, trace, step):
        layer = packed_layer(plan, step)
        layer.add_guards(trace.guards)
    else:
        return None
    if layer.rank != 4 or layer.outer_padding or not isinstance(layer.kernel, NativeConvKernel):
        return None
    return _Member(layer.kernel.chain, node.args, layer.kernel.out_channels, layer)


def _is_on_a_kernel(plan: Plan, trace: Trace, conv: nn.Conv2d) -> bool:
    if conv not in plan.swapped or obstacle(plan, conv):
        return False
    return not trace.is_touched(conv.parameters(), ())


def _following(trace: Trace, node: fx.Node, members: dict[fx.Node, _Member]) -> _Member | None:
    """An operator that keeps its input's layout. It joins only where the stretch made that."""
    step, sources = trace.target(node), node.all_input_nodes
    if not sources or not all(source in members for source in sources):
        return None
    if step is torch.cat:
        given: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
        parts = given.pop("tensors", None)
        if given != {"dim": 1} or not isinstance(parts, tuple | list) or {*parts} != {*sources}:
            return None
        return _Member(None, tuple(parts), sum(members[part].channels for part in parts))

    if node.kwargs or node.args[0] is not sources[0]:
        return None
    chain = _chain_of(trace, step, node.args[1:], members[sources[0]].channels)
    return _Member(chain, node.args[:1], chain.out_channels) if chain else None


def _chain_of(trace: Trace, step: Any, settings: tuple[Any, ...], channels: int) -> Chain | None:
    """`settings` are the call's arguments after the image."""
    if step is F.adaptive_avg_pool2d and len(settings) == 1 and mean_pool.is_global(*settings):
        return mean_pool.chain(channels)
    if settings:
        return None
    if type(step) is nn.AdaptiveAvgPool2d and modules.guarded_is_global(step, trace.guards):
        return mean_pool.chain(channels)
    if type(step) is nn.MaxPool2d and (windows := modules.guarded_windows(step, trace.guards)):
        return max_pool.chain(windows, channels)
    if type(step) is nn.ConvTranspose2d and not trace.is_touched(step.parameters(), ()):
        return modules.pack_transposed(step, trace.guards)
    return None


def _replace(trace: Trace, members: dict[fx.Node, _Member]) -> None:
    sources = dict.fromkeys(source for member in members.values() for source in member.sources)
    inputs = [source for source in sources if source not in members]
    outputs = [node for node in members if node.users.keys() - members.keys()]
    numbers = {node: number for number, node in enumerate([*inputs, *members])}
    steps = [Step(m.chain, tuple(numbers[s] for s in m.sources)) for m in members.values()]
    stretch = Stretch(len(inputs), steps, [numbers[node] for node in outputs])

    separate = fx.Graph()
    copies = {node: separate.placeholder("x") for node in inputs}
    for node in members:
        copies[node] = separate.node_copy(node, copies.__getitem__)
    separate.output([copies[node] for node in outputs])
    layers = [member.layer for member in members.values() if member.layer]
    name = f"{StretchOfLayers.__name__}{len(trace.objects)}"
    trace.objects[name] = StretchOfLayers(stretch, layers, trace.compile(separate))

    graph = trace.graph
    with graph.inserting_before([*members][-1].next):
        call = graph.call_module(name, tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in reversed(members):
        graph.erase_node(node)
