"""Merge a conv or linear layer with the batch norm, residual add and activation after it.

A group is a run of consecutive nodes, so fusing never changes the order of operators.
"""

import operator
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite import activations
from torchmedic.rewrite.layers import CONVS, Absorbed, Conv, Layer, lower
from torchmedic.rewrite.plan import Origin, Plan
from torchmedic.rewrite.trace import Trace, has_hooks, subgraph

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_NO_OPS = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# Layers whose output is a new tensor, and which neither change their input nor keep it.
_PURE = (*CONVS, *NORMS, nn.Linear, nn.MaxPool2d, nn.AvgPool2d)
ADDS = (operator.add, operator.iadd, torch.add)


def rewrite(plan: Plan, value: Value) -> None:
    groups = 0
    for trace in plan.traces:
        drop_no_ops(plan, trace)
        uses = Counter(
            str(node.target).rpartition(".")[0] if node.op == "get_attr" else node.target
            for node in trace.graph.nodes
        )
        calls = [node for node in trace.graph.nodes if node.op == "call_module"]
        starts = [node for node in calls if uses[node.target] == 1 and len(node.args) == 1]
        groups += sum(_fuse_from(plan, trace, node) for node in starts if not node._erased)
    if not groups:
        raise Unavailable(
            "no conv or linear layer is followed by a batch norm, an add or an activation "
            "in a part of the model that can be traced"
        )


def plain_target(plan: Plan, trace: Trace, node: fx.Node) -> Any:
    """What `node` calls; None for a module that must be called as it is."""
    target = trace.target(node)
    if node.op == "call_module" and (has_hooks(target) or plan.left_alone(trace.full_name(node))):
        return None
    return None if node.op in ("placeholder", "output", "get_attr") else target


def drop_no_ops(plan: Plan, trace: Trace) -> None:
    """Remove what does nothing in eval mode, and the rank checks that stand in a group's way."""
    for node in list(trace.graph.nodes):
        target = plain_target(plan, trace, node)
        if type(target) in _NO_OPS and len(node.args) == 1:
            node.replace_all_uses_with(node.args[0])
            trace.graph.erase_node(node)
        elif target is getattr and not node.users:
            trace.graph.erase_node(node)
        elif target is torch._assert and getattr(node.args[0], "target", None) is operator.eq:
            check = node.args[0]
            rank = check.args[0]
            if getattr(rank, "target", None) is getattr and rank.args[1] == "ndim":
                for unused in (node, check, rank):
                    if not unused.users:
                        trace.graph.erase_node(unused)


def _follower(node: fx.Node) -> fx.Node | None:
    """The next operator, if it is the only user of `node`."""
    after = node.next
    while after.op == "get_attr":
        after = after.next
    return after if list(node.users) == [after] else None


def _norm_terms(plan: Plan, trace: Trace, node: fx.Node) -> tuple[Tensor, Tensor] | None:
    """The scale and shift of a batch norm that uses its running statistics."""
    norm = plain_target(plan, trace, node)
    if type(norm) in NORMS:
        terms = [norm.running_mean, norm.running_var, norm.weight, norm.bias]
        eps = norm.eps
    elif norm is F.batch_norm:
        names = ("input", "mean", "variance", "weight", "bias", "training", "momentum", "eps")
        given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
        sources = [given.get(name) for name in names[1:5]]
        if given.get("training") or any(s and s.op != "get_attr" for s in sources):
            return None
        terms, eps = [s and trace.target(s) for s in sources], given.get("eps", 1e-5)
    else:
        return None
    mean, variance, gain, bias = (None if t is None else t.detach().double() for t in terms)
    if mean is None or variance is None:
        return None
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    return scale, (0 if bias is None else bias) - mean * scale


def _channel_rank(layer: Layer) -> int | None:
    """The input rank at which the layer's channels are dimension 1, where a norm looks for them."""
    rank = layer.rank if isinstance(layer, Conv) else 2
    known = rank > 3 or (layer.shape is not None and len(layer.shape) == rank)
    return rank if known else None


def _is_pure(plan: Plan, trace: Trace, node: fx.Node) -> bool:
    target = plain_target(plan, trace, node)
    return type(target) in _PURE or (isinstance(target, Layer) and len(node.args) == 1)


def _is_private(plan: Plan, trace: Trace, value: Any, add: fx.Node) -> bool:
    """Whether nothing but `add` could notice a write to `value`."""
    if not isinstance(value, fx.Node):
        return False
    made_here = _is_pure(plan, trace, value) or isinstance(plain_target(plan, trace, value), Layer)
    others = value.users.keys() - {add}
    return made_here and all(user < add and _is_pure(plan, trace, user) for user in others)


def _fuse_from(plan: Plan, trace: Trace, start: fx.Node) -> bool:
    name = trace.full_name(start)
    layer = lower(plan, name)
    if layer is None:
        return False
    group, inputs = [start], list(start.all_input_nodes)
    rank = _channel_rank(layer)
    if (after := _follower(start)) and rank and (terms := _norm_terms(plan, trace, after)):
        layer.fold(*terms, rank)
        group.append(after)
    # Kernels for blocked tensors take no further operators.
    if plan.knobs.get("layout") != "blocked":
        after = _follower(group[-1])
        if after and after.target in ADDS and len(after.all_input_nodes) == 2 and not after.kwargs:
            [other] = [node for node in after.all_input_nodes if node is not group[-1]]
            private = other not in inputs and _is_private(plan, trace, other, after)
            writes_other = after.target is operator.iadd and after.args[0] is other
            if private or not writes_other:
                layer.may_overwrite_residual = private
                group.append(after)
                inputs.append(other)
        after = _follower(group[-1])
        if after and (found := activations.recognise(after, plain_target(plan, trace, after))):
            layer.activation = found
            group.append(after)
    if len(group) == 1:
        return False

    original = subgraph(group, inputs)
    plan.replace(name, stub := Absorbed(name, layer))
    del plan.origins[stub]
    plan.origins[layer] = Origin(name, trace.name, original)
    with trace.graph.inserting_after(group[-1]):
        fused = trace.graph.call_module(f"{start.target}.layer", tuple(inputs))
    group[-1].replace_all_uses_with(fused)
    for node in reversed(group):
        attributes = [source for source in node.all_input_nodes if source.op == "get_attr"]
        for unused in (node, *attributes):
            if not unused.users:
                trace.graph.erase_node(unused)
    trace.changed = True
    return True
