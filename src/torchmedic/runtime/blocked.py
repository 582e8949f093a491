"""oneDNN's blocked tensors: kept from conv to conv, and made dense for any other operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.operation import Operation
from torchmedic.runtime.finite import finite_nodes, has_finite_weights
from torchmedic.runtime.groups import FusedGroup
from torchmedic.runtime.layers import no_layers, obstacle, packed_layer, require_onednn, swap_layers
from torchmedic.runtime.origin import Origin
from torchmedic.runtime.packed import conv_geometry
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.tracing.graph import ADDS, Trace, subgraph, writes_in_place


class BlockedConv(Kernel):
    """Gives blocked output for blocked input, and dense for dense.

    No recipe names it: the knob `layout` brings it along, so it is not in the registry.
    """

    family = "onednn"

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        vars(self)["name"] = "blocked"
        assert operation.geometry is not None
        self._geometry, self._bias = operation.geometry, operation.bias
        self._in_channels, self._kernel_size = operation.in_channels, operation.weight.shape[2:]
        reorder: Any = torch._C._nn.mkldnn_reorder_conv2d_weight
        weight = operation.weight.contiguous().to_mkldnn()
        self._weight: Tensor = reorder(weight, *self._geometry, operation.input_shape)

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        blocked = to_blocked(x)
        if not blocked.is_mkldnn or x.dtype != self._weight.dtype:
            return None
        size = self._geometry.output_size(x.shape[2:], self._kernel_size)
        if x.shape[1] != self._in_channels or min(size) < 1:
            return None
        output = torch.mkldnn_convolution(blocked, self._weight, self._bias, *self._geometry)
        return output if x.is_mkldnn else output.to_dense()

    def weight(self) -> Tensor:
        return self._weight.to_dense()


def to_blocked(x: Any) -> Any:
    """Whatever has no blocked form stays as it is, so each later step takes both forms."""
    plain = type(x) is Tensor and x.dim() == 4 and not x.requires_grad
    if plain and operators.is_dense(x, x.dtype) and operators.supports(x.dtype):
        return x.to_mkldnn()
    return x


def add(one: Tensor, other: Tensor) -> Tensor:
    """Blocked tensors do not broadcast."""
    if one.is_mkldnn and other.is_mkldnn and one.shape == other.shape:
        return one + other
    return one.to_dense() + other.to_dense()


def convert(plan: Plan) -> None:
    require_onednn(plan)
    convs = swap_layers(plan, (nn.Conv2d,), accept=_can_be_blocked)
    if not convs:
        lack = "the model has no 2-D conv with zero padding, which blocked tensors need"
        raise no_layers(plan, lack)
    plan.kinds |= dict.fromkeys(convs, BlockedConv)
    plan.add_graph_pass("layout", keep_blocked)


def _can_be_blocked(conv: Any) -> bool:
    """Blocked tensors cannot be padded outside the conv."""
    return operators.supports(conv.weight.dtype) and conv_geometry(conv)[1] is None


def keep_blocked(plan: Plan, trace: Trace) -> int:
    """A value stays blocked only if all its users take it so, and none can tell it from a copy."""
    convs = _as_groups(plan, trace)
    finite = finite_nodes(trace)

    def takes_blocked(node: fx.Node) -> bool:
        return node in convs or _works_on_blocked(trace, node, node in finite)

    able = {node for node in trace.graph.nodes if takes_blocked(node)}
    blocked: set[fx.Node] = set()
    for node in list(trace.graph.nodes):
        sources = node.all_input_nodes
        if node in convs and sources[0] not in blocked:
            with trace.graph.inserting_before(node):
                node.args = (trace.graph.call_function(to_blocked, node.args),)
        elif node not in convs and not (node in able and blocked.issuperset(sources)):
            for source in blocked.intersection(sources):
                with trace.graph.inserting_before(node):
                    node.replace_input_with(source, trace.graph.call_method("to_dense", (source,)))
            continue
        elif node not in convs:
            trace.needs_finite_inputs |= node in finite
            if node.target in ADDS:
                node.target = add
        if able.issuperset(node.users):
            blocked.add(node)
            continue
        with trace.graph.inserting_after(node):
            dense = trace.graph.call_method("to_dense", (node,))
        node.replace_all_uses_with(dense, lambda user, dense=dense: user is not dense)
    return len(convs)


def _as_groups(plan: Plan, trace: Trace) -> set[fx.Node]:
    """The calls of blocked convs. Each becomes a group, which has a fall-back for blocked input."""
    for node in list(trace.graph.nodes):
        module = trace.target(node)
        one_input = len(node.all_input_nodes) == 1 and not node.kwargs
        is_conv = isinstance(module, nn.Conv2d) and plan.kinds.get(module) is BlockedConv
        if one_input and is_conv and not obstacle(plan, module) and has_finite_weights(module):
            layer = packed_layer(plan, module)
            layer.add_guards(trace.guards)
            as_written = subgraph([node], node.all_input_nodes)
            group = FusedGroup(layer, trace.compile(as_written), may_overwrite_residual=False)
            plan.origins[group] = Origin(layer.name, as_written)
            trace.replace([node], group, node.all_input_nodes)
    return {
        node
        for node in trace.graph.nodes
        if isinstance(group := trace.target(node), FusedGroup)
        and group.layer.options.kind is BlockedConv
        and not group.layer.outer_padding
    }


def _works_on_blocked(trace: Trace, node: fx.Node, is_finite: bool) -> bool:
    target, sources = trace.target(node), node.all_input_nodes
    # A write is harmless only to a value that nothing looks at afterwards.
    if not sources or (writes_in_place(node, target) and max(sources[0].users) is not node):
        return False
    if target in ADDS:
        return len(sources) == 2 and not node.kwargs
    if type(target) is nn.BatchNorm2d:
        return bool(target.affine and target.running_mean is not None and not target.training)
    # oneDNN's ReLU and max pool lose a NaN.
    if type(target) is nn.MaxPool2d:
        return is_finite and target.dilation in (1, (1, 1))
    return is_finite and (type(target) is nn.ReLU or target in (F.relu, torch.relu))
