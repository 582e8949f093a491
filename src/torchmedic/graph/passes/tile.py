"""Chains of local operators, computed in strips along the first spatial dimension.

Each strip carries the rows that its outputs depend on, so the result is that of the whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls.layout import memory_order
from torchmedic.graph.constants import is_constant
from torchmedic.graph.ir import Graph, Node

# Where the stride, the padding and the dilation stand among each operator's arguments.
_WINDOWS = {
    **{f"conv{n}d": (3, 4, 5) for n in (1, 2, 3)},
    **{f"max_pool{n}d": (2, 3, 4) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": (2, 3, None) for n in (1, 2, 3)},
}
_POINTWISE = {
    *("add", "mul", "batch_norm", "relu", "relu6", "hardtanh", "leaky_relu", "silu", "gelu"),
    *("hardswish", "hardsigmoid", "sigmoid", "tanh"),
}
# The halo is computed twice, so a chain ends before it passes this share of a strip.
_HALO_SHARE = 1 / 8


@dataclass(frozen=True)
class Reach:
    """Output row `i` depends on input rows from `i * stride - above` to `i * stride + below`."""

    stride: int = 1
    above: int = 0
    below: int = 0

    def then(self, step: "Reach") -> "Reach":
        above, below = self.above + step.above * self.stride, self.below + step.below * self.stride
        return Reach(self.stride * step.stride, above, below)

    def round_up(self, rows: int) -> int:
        return -(-rows // self.stride) * self.stride

    @property
    def halo(self) -> tuple[int, int]:
        """In whole strides, so that every layer's grid falls where it does on the whole input."""
        return self.round_up(self.above), self.round_up(max(0, self.below - self.stride + 1))


class Tiled:
    def __init__(self, body: Callable[[Tensor], Tensor], reach: Reach, rows: int) -> None:
        self.body, self.reach = body, reach
        self.rows = reach.round_up(max(rows, 2 * (reach.above + reach.below + reach.stride)))

    def __call__(self, x: Tensor) -> Any:
        strips = round(x.shape[2] / self.rows)
        if strips < 2:
            return self.body(x)
        (above, below), stride = self.reach.halo, self.reach.stride
        output = None
        # The last strip takes the remainder. It goes first, since it tells the output's size.
        for top in reversed(range(0, strips * self.rows, self.rows)):
            start = max(0, top - above)
            end = None if output is None else top + self.rows + below
            part = self.body(x[:, :, start:end])[:, :, (top - start) // stride :]
            if output is None:
                shape = (*part.shape[:2], top // stride + part.shape[2], *part.shape[3:])
                output = torch.empty_permuted(shape, memory_order(part), dtype=part.dtype)
            else:
                part = part[:, :, : self.rows // stride]
            output[:, :, top // stride : top // stride + part.shape[2]] = part
        return output


def _window(node: Node) -> Reach | None:
    """The reach of a conv or a pool on a batch."""
    if node.name not in _WINDOWS or not node.is_tensor or node.meta.rank != int(node.name[-2]) + 2:
        return None

    def first(place: int | None, keyword: str, default: Any) -> Any:
        is_given = place is not None and place < len(node.args)
        value = node.args[place or 0] if is_given else node.kwargs.get(keyword)
        return (
            default
            if value in (None, (), [])
            else value[0]
            if type(value) in (tuple, list)
            else value
        )

    is_conv = node.name.startswith("conv")
    taps = node.args[1].meta.shape[2] if is_conv else first(1, "kernel_size", 1)
    defaults = 1 if is_conv else taps, 0, 1
    names = "stride", "padding", "dilation"
    stride, padding, dilation = map(first, _WINDOWS[node.name], names, defaults)
    span = dilation * (taps - 1)
    padding = {"same": span // 2, "valid": 0}.get(padding, padding)
    return Reach(stride, padding, max(0, span - padding))


def _reach(node: Node, known: dict[Node, Reach]) -> Reach | None:
    """The reach of `node` back to the chain's input; None if it is not a local operator."""
    variables = [source for source in node.inputs if not is_constant(source)]
    if node.op != "torch" or node.pinned or not variables or not known.keys() >= set(variables):
        return None
    reaches = [known[source] for source in variables]
    if window := _window(node):
        return reaches[0].then(window) if variables == [node.args[0]] else None
    name, rank = node.name.removesuffix("_"), variables[0].meta.rank
    if (
        name not in _POINTWISE
        or len({(reach.stride, v.meta.shape) for reach, v in zip(reaches, variables, strict=True)})
        > 1
    ):
        return None
    if name == "batch_norm":
        return None if node.args[5] else reaches[0]
    for constant in filter(is_constant, node.inputs):
        if constant.meta.rank >= rank - 2 and constant.meta.shape[2 - rank] != 1:
            return None
    return Reach(reaches[0].stride, max(r.above for r in reaches), max(r.below for r in reaches))


def _chain(
    nodes: list[Node], last_read: dict[Node, int], start: int, rows: int
) -> tuple[int, Reach]:
    """Where the longest run of nodes ends of which only the last is read outside, and its reach."""
    known = {nodes[start].args[0]: Reach()}
    best = False, start, Reach()
    for end in range(start, len(nodes)):
        reach = _reach(nodes[end], known)
        if reach is None or (best[1] > start and sum(reach.halo) > _HALO_SHARE * rows):
            break
        entry_open, *inner_open = (last_read[node] > end for node in known)
        known[nodes[end]] = reach
        # An end within a residual block would leave the rest of it out of every chain.
        if not any(inner_open) and (not entry_open or not best[0]):
            best = not entry_open, end + 1, reach
    return best[1], best[2]


def tile(
    graph: Graph, rows: int, compile_strip: Callable[[Graph], Callable[[Tensor], Tensor]]
) -> int:
    """Returns the number of chains. It works on torch's functions, after constants are folded."""
    constants = [node for node in graph.nodes if is_constant(node)]
    nodes = [node for node in graph.nodes if not is_constant(node)]
    last_read = {source: index for index, node in enumerate(nodes) for source in node.inputs}
    last_read |= dict.fromkeys(graph.outputs, len(nodes))
    graph.nodes, chains, start = constants[:], 0, 0
    while start < len(nodes):
        is_window = (
            nodes[start].op == "torch" and len(nodes[start].inputs) <= 3 and _window(nodes[start])
        )
        end, reach = _chain(nodes, last_read, start, rows) if is_window else (start, Reach())
        # One operator alone has no map in between to save.
        if end - start < 2:
            graph.nodes.append(nodes[start])
            start += 1
            continue
        x, last, body = nodes[start].args[0], nodes[end - 1], Graph()
        entry = body.add("input", target=0, meta=x.meta)
        body.nodes += [*constants, *nodes[start:end]]
        for node in nodes[start:end]:
            node.args = tuple(entry if each is x else each for each in node.args)
        body.outputs = [body.add("materialise", last, meta=last.meta)]
        tiled = Tiled(compile_strip(body.copy()), reach, rows)
        # The chain's last node stays the one that others read.
        last.args, last.kwargs, last.target, last.name = (x,), {}, tiled, "tiled"
        last.writes, last.base = False, None
        graph.nodes.append(last)
        chains, start = chains + 1, end
    graph.remove_unused()
    return chains
