"""Merge a conv or linear layer with the batch norm, residual add and activation after it.

A group is a run of consecutive nodes, so fusing never changes the order of operators.
"""

import operator

from torch import fx, nn

from torchmedic.kernels.operation import NO_ACTIVATION
from torchmedic.records.run import Value
from torchmedic.runtime import activations
from torchmedic.runtime.finite import finite_nodes, has_finite_weights, is_finite
from torchmedic.runtime.gelu import join_gelus
from torchmedic.runtime.groups import FusedGroup
from torchmedic.runtime.layers import LAYERS, obstacle, packed_layer
from torchmedic.runtime.norms import norm_after
from torchmedic.runtime.origin import Origin
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import NORMS
from torchmedic.runtime.tracing.graph import ADDS, Trace, follower, subgraph

NO_EFFECT = "no conv or linear layer is followed by a batch norm, an add or an activation"
# Layers whose output is a new tensor, and which neither change their input nor keep it.
_PURE = (*LAYERS, *NORMS, nn.MaxPool2d, nn.AvgPool2d)


def rewrite(plan: Plan, value: Value) -> None:
    plan.add_graph_pass("fuse", fuse, NO_EFFECT)


def fuse(plan: Plan, trace: Trace) -> int:
    join_gelus(trace)
    starts = [node for node in trace.graph.nodes if _can_start(plan, trace, node)]
    count = sum(_fuse_from(plan, trace, node) for node in starts)
    _keep_nan(trace)
    return count


def _keep_nan(trace: Trace) -> None:
    groups = [(node, trace.target(node)) for node in trace.graph.nodes]
    losing = [
        (node, group)
        for node, group in groups
        if isinstance(group, FusedGroup) and not group.layer.kernel.keeps_nan
    ]
    finite = finite_nodes(trace) if losing else set()
    for node, group in losing:
        if node in finite:
            trace.needs_finite_inputs = True
        else:
            group.tests_inputs = True


def _can_start(plan: Plan, trace: Trace, node: fx.Node) -> bool:
    module = trace.target(node)
    if not isinstance(module, LAYERS) or node.kwargs or len(node.all_input_nodes) != 1:
        return False
    if reason := obstacle(plan, module):
        plan.reasons[plan.names[module]] = reason
    return reason is None and not trace.is_touched(module.parameters(), ())


def _is_pure(trace: Trace, node: fx.Node) -> bool:
    target = trace.target(node)
    return type(target) in _PURE or (isinstance(target, FusedGroup) and len(node.args) == 1)


def _is_private(trace: Trace, value: fx.Node, add: fx.Node) -> bool:
    """Whether nothing but `add` could notice a write to `value`."""
    made_here = _is_pure(trace, value) or isinstance(trace.target(value), FusedGroup)
    others = value.users.keys() - {add}
    return made_here and all(user < add and _is_pure(trace, user) for user in others)


def _fuse_from(plan: Plan, trace: Trace, start: fx.Node) -> bool:
    module, inputs = trace.target(start), list(start.all_input_nodes)
    norm_nodes, norm = norm_after(plan, trace, start)
    nodes, activation, may_overwrite = [start, *norm_nodes], NO_ACTIVATION, False
    # Kernels for blocked tensors take no further operators.
    if plan.knobs.get("layout") != "blocked":
        after = follower(nodes[-1])
        if after and after.target in ADDS and len(after.all_input_nodes) == 2 and not after.kwargs:
            [other] = [node for node in after.all_input_nodes if node is not nodes[-1]]
            may_overwrite = other not in inputs and _is_private(trace, other, after)
            writes_other = after.target is operator.iadd and after.args[0] is other
            if len(after.args) == 2 and (may_overwrite or not writes_other):
                nodes.append(after)
                inputs.append(other)
        after = follower(nodes[-1])
        if after and (found := activations.recognise(after, trace.target(after))):
            activation = found
            nodes.append(after)
    if len(nodes) == 1 or not has_finite_weights(module):
        return False
    if norm and not all(map(is_finite, norm.scale_and_shift())):
        return False

    layer = packed_layer(plan, module, norm, activation)
    layer.add_guards(trace.guards)
    as_written = subgraph(nodes, inputs)
    group = FusedGroup(layer, trace.compile(as_written), may_overwrite)
    plan.origins[group] = Origin(plan.names[module], as_written)
    trace.replace(nodes, group, inputs)
    return True
