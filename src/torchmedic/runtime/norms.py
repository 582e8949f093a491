"""Finds the batch norm after a layer in a graph, however the model has written it."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchmedic.runtime.packed import Norm
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import NORMS
from torchmedic.runtime.tracing.graph import Trace, follower, function_name, require_rank, subgraph

# What a frozen batch norm does to its statistics to get a scale and a shift.
_ARITHMETIC = {"reshape", "view", "getitem", "add", "sub", "mul", "truediv", "sqrt", "rsqrt"}


def norm_after(plan: Plan, trace: Trace, start: fx.Node) -> tuple[list[fx.Node], Norm | None]:
    """The nodes of a norm over the channels of the layer `start`, and that norm."""
    nodes, norm = _batch_norm_after(plan, trace, start)
    return (nodes, norm) if norm else _frozen_norm_after(trace, start)


def _batch_norm(plan: Plan, trace: Trace, node: fx.Node) -> Norm | None:
    """The batch norm that `node` applies, if that uses its running statistics."""
    target = trace.target(node)
    if type(target) in NORMS and not target.training:
        owner = target
        terms = [target.running_mean, target.running_var, target.weight, target.bias, target.eps]
    elif target is F.batch_norm:
        names = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum")
        given: dict[str, Any] = dict(zip((*names, "eps"), node.args, strict=False)) | node.kwargs
        sources = [given.get(name) for name in names[1:5]]
        stored = all(source is None or source.op == "get_attr" for source in sources)
        if given.get("training", False) is not False or not stored or sources[0] is None:
            return None
        owner = plan.root.get_submodule(sources[0].target.rpartition(".")[0])
        terms = [source and trace.objects[source.target] for source in sources]
        terms.append(given.get("eps", 1e-5))
    else:
        return None
    mean, variance, gain, bias, eps = terms
    if mean is None or variance is None or isinstance(eps, fx.Node):
        return None
    norm = Norm(mean, variance, gain, bias, eps, owner._buffers.get("num_batches_tracked"))
    return None if trace.is_touched(norm.tensors, [node]) else norm


def _batch_norm_after(
    plan: Plan, trace: Trace, start: fx.Node
) -> tuple[list[fx.Node], Norm | None]:
    module, nodes = trace.target(start), []
    rank, after = module.weight.dim(), follower(start)
    if after and after.target is require_rank and after.args[1] == rank:
        nodes.append(after)
        after = follower(after)
    norm = _batch_norm(plan, trace, after) if after else None
    if after is None or norm is None or norm.mean.shape != module.weight.shape[:1]:
        return [], None
    # A norm looks for channels in dimension 1. A linear layer has them there only at rank 2.
    usual_shape = plan.hint(plan.names[module], "shape")
    ranks = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
    if rank not in ranks.get(type(trace.target(after)), (rank,)):
        return [], None
    if usual_shape and len(usual_shape) != rank:
        return [], None
    return [*nodes, after], norm


def _frozen_norm_after(trace: Trace, start: fx.Node) -> tuple[list[fx.Node], Norm | None]:
    """`x * scale + shift`, with both computed from stored tensors, as detectors write it."""
    nodes: list[fx.Node] = []
    constants = set(trace.graph.find_nodes(op="get_attr"))
    # Each term with the nodes that compute it.
    terms: list[list[fx.Node]] = []
    value = node = start
    for step in (operator.mul, operator.add):
        while (node := node.next) in constants or _is_arithmetic_on(constants, node):
            if node not in constants:
                constants.add(node)
                nodes.append(node)
        if node.target is not step or list(value.users) != [node] or node.args[0] is not value:
            return [], None
        if not isinstance(node.args[1], fx.Node) or node.args[1] not in constants.intersection(
            nodes
        ):
            return [], None
        computing = [n for n in nodes if n in constants]
        terms.append(computing[: computing.index(node.args[1]) + 1])
        nodes.append(value := node)

    reads = [source for n in nodes for source in n.all_input_nodes if source.op == "get_attr"]
    stored = [trace.objects[str(read.target)] for read in reads]
    escapes = any(user not in nodes for n in nodes[:-1] for user in n.users)
    if escapes or trace.is_touched(stored, nodes):
        return [], None
    scale, shift = (trace.compile(subgraph(term, []))() for term in terms)
    weight = trace.target(start).weight
    if not all(_is_per_channel(term, weight) for term in (scale, shift)):
        return [], None
    for tensor in stored:
        trace.guards.values_of(tensor)
    gain, bias = scale.flatten(), shift.flatten()
    return nodes, Norm(torch.zeros_like(gain), torch.ones_like(gain), gain, bias, 0.0, None)


def _is_arithmetic_on(constants: set[fx.Node], node: fx.Node) -> bool:
    known = function_name(node) in _ARITHMETIC and not node.kwargs
    return known and constants.issuperset(node.all_input_nodes)


def _is_per_channel(term: Any, weight: Tensor) -> bool:
    """Whether `term` lines up with the channels of a conv's output, and leaves its type alone."""
    shape = (1, weight.shape[0], *[1] * (weight.dim() - 2))
    fits = isinstance(term, Tensor) and term.dtype == weight.dtype
    return fits and weight.dim() > 2 and term.shape in (shape, shape[1:])
