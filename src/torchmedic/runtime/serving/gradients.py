"""Calls that are made with gradients on. Most only lack `torch.no_grad()`, and take none.

The graph serves them, and each output gets a backward that runs the traced operators in torch. It
depends on just the weights, inputs and other outputs that the Python's output depended on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.interpreter import run_nodes
from torchmedic.graph.ir import Node, NoGraph
from torchmedic.graph.trace.record import Trace

# In elements. Copying a larger buffer, such as a table of positions, would slow each call.
_MAX_KEPT_BUFFER = 4096


class _Part:
    """What computes one output from the inputs, the weights and the outputs before it."""

    def __init__(self, output: Node, nodes: list[Node], known: set[Node]) -> None:
        needed, flowing = {output}, {output}
        for node in reversed(nodes):
            if node in needed and node not in known:
                needed.update(node.inputs)
                if (
                    node in flowing
                    and node.grad_enabled
                    and node.op != "size"
                    and node.name != "detach"
                ):
                    flowing.update(node.inputs)
        self.output = output
        self.nodes = [node for node in nodes if node in needed and node not in known]
        ends = [node for node in nodes if node in needed and (node in known or node.op == "weight")]
        self.sources = [node for node in ends if node in flowing and node.is_tensor]
        self.others = [node for node in ends if node not in self.sources]


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *sources: Tensor) -> Any:
        output, ctx.part, ctx.others, ctx.on_backward = state
        ctx.save_for_backward(*sources)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        ctx.on_backward()
        is_higher_order = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views, since a gradient that is taken for a weight itself would run its hooks.
            sources = [source.view_as(source) for source in ctx.saved_tensors]
            values = ctx.others | dict(zip(ctx.part.sources, sources, strict=True))
            (output,) = run_nodes(ctx.part.nodes, values, [ctx.part.output])
        wanted = [source for source in sources if source.requires_grad]
        found = iter(
            torch.autograd.grad(
                output, wanted, incoming, create_graph=is_higher_order, allow_unused=True
            )
        )
        return None, *(next(found) if source.requires_grad else None for source in sources)


class Gradients:
    def __init__(self, trace: Trace, on_backward: Callable[[], None]) -> None:
        graph, self._on_backward = trace.graph, on_backward
        places = {
            node: place
            for place, node in enumerate(graph.outputs)
            if trace.requires_grad[place] and node.op not in ("input", "weight")
        }
        roots = [node.root for node in places]
        is_shared = len(set(roots)) < len(roots) or any(
            root.op in ("input", "weight") for root in roots
        )
        if places and (is_shared or any(node.pinned for node in graph.nodes)):
            raise NoGraph("gradients are on, and it writes to views or gives several of one tensor")
        self._inputs = [node for node in graph.nodes if node.op == "input"]
        self._parts: list[tuple[int, _Part]] = []
        known = set(self._inputs)
        for node in graph.nodes:
            if node in places:
                self._parts.append((places[node], _Part(node, graph.nodes, known)))
                known.add(node)

    def attach(self, inputs: Sequence[Any], results: list[Any]) -> None:
        """Replaces those of `results` that require gradients."""
        values = {node: inputs[node.target] for node in self._inputs}
        kept: dict[Node, Any] = {}

        def keep(node: Node) -> Any:
            """The program may write to inputs, outputs and buffers before the backward pass."""
            if node.op == "weight":
                weight = values[node] = node.target
                if type(weight) is not Tensor or weight.numel() > _MAX_KEPT_BUFFER:
                    return weight
            if node not in kept:
                kept[node] = values[node].clone() if node.is_tensor else values[node]
            return kept[node]

        for place, part in self._parts:
            state = (
                results[place],
                part,
                {node: keep(node) for node in part.others},
                self._on_backward,
            )
            values[part.output] = results[place] = _Recompute.apply(state, *map(keep, part.sources))
