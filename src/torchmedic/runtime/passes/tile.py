"""Chains of local operators, computed in strips along the first spatial dimension.

Each strip carries the rows that its outputs depend on, so the result is that of the whole.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchmedic.calls.layout import dimension_order
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Value
from torchmedic.runtime import activations
from torchmedic.runtime.entry import Run
from torchmedic.runtime.groups import FusedGroup
from torchmedic.runtime.origin import Origin
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import CONVS, NORMS
from torchmedic.runtime.tracing.graph import ADDS, Trace, require_rank, subgraph, writes_in_place

_POOLS: dict[type, int] = {
    **dict.fromkeys((nn.MaxPool1d, nn.AvgPool1d), 3),
    **dict.fromkeys((nn.MaxPool2d, nn.AvgPool2d), 4),
    **dict.fromkeys((nn.MaxPool3d, nn.AvgPool3d), 5),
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


class Tiled(nn.Module):
    def __init__(self, body: Run, reach: Reach, rows: int, rank: int) -> None:
        super().__init__()
        self.body, self.reach, self.rank = body, reach, rank
        self.rows = reach.round_up(max(rows, 2 * (reach.above + reach.below + reach.stride)))
        self.training = False

    def forward(self, x: Tensor) -> Any:
        strips = round(x.shape[2] / self.rows) if x.dim() == self.rank else 0
        if strips < 2:
            return self.body(x)
        (above, below), stride = self.reach.halo, self.reach.stride
        output = None
        # The last strip takes the remainder. It goes first, since it tells the output's size.
        for top in reversed(range(0, strips * self.rows, self.rows)):
            start = max(0, top - above)
            end = None if output is None else top + self.rows + below
            # A copy, since the chain may write to its input, which the neighbours share.
            part = self.body(x[:, :, start:end].clone())[:, :, (top - start) // stride :]
            if output is None:
                shape = (*part.shape[:2], top // stride + part.shape[2], *part.shape[3:])
                output = torch.empty_permuted(shape, dimension_order(part), dtype=part.dtype)
            else:
                part = part[:, :, : self.rows // stride]
            output[:, :, top // stride : top // stride + part.shape[2]] = part
        return output


def _first(value: Any) -> int:
    return int(value if isinstance(value, int) else value[0])


def _window(target: Any) -> tuple[Reach, int] | None:
    """The reach of a conv or a pool, and the rank of its batched input."""
    if isinstance(target, FusedGroup):
        target = target.layer.module
    if type(target) in CONVS and target.padding_mode != "circular":
        rank = len(target.kernel_size) + 2
    elif type(target) in _POOLS and not getattr(target, "return_indices", False):
        rank = _POOLS[type(target)]
    else:
        return None
    span = _first(getattr(target, "dilation", 1)) * (_first(target.kernel_size) - 1)
    named = {"same": span // 2, "valid": 0}
    padding = named[target.padding] if isinstance(target.padding, str) else _first(target.padding)
    # Reflection reads as many rows inside the edge as it pads outside.
    reflected = padding if getattr(target, "padding_mode", "") == "reflect" else 0
    return Reach(_first(target.stride), padding, max(0, span - padding, reflected)), rank


def _reach(target: Any, node: fx.Node, known: dict[fx.Node, Reach]) -> Reach | None:
    """The reach of `node` back to the chain's input; None if it is not a local operator."""
    sources = [known.get(source) for source in node.all_input_nodes]
    reaches = [reach for reach in sources if reach]
    if not reaches or len(reaches) < len(sources):
        return None
    # Strips are copies, so a write to the chain's input would be lost.
    overwrites = writes_in_place(node, target) and node.args[0] is next(iter(known))
    if overwrites or "out" in node.kwargs:
        return None
    if window := _window(target):
        reaches[0] = reaches[0].then(window[0])
    elif not (
        target in (*ADDS, operator.mul, require_rank)
        or (type(target) in NORMS and target.running_mean is not None and not target.training)
        or activations.recognise(node, target)
    ):
        return None
    if len({reach.stride for reach in reaches}) > 1:
        return None
    return Reach(reaches[0].stride, max(r.above for r in reaches), max(r.below for r in reaches))


def _chain(trace: Trace, start: fx.Node, rows: int) -> tuple[list[fx.Node], Reach]:
    """The longest run of nodes from `start` of which only the last is used outside."""
    known, nodes, node = {start.all_input_nodes[0]: Reach()}, [], start
    best: tuple[bool, list[fx.Node], Reach] = (False, [], Reach())
    while reach := _reach(trace.target(node), node, known):
        if best[1] and sum(reach.halo) > _HALO_SHARE * rows:
            break
        known[node] = reach
        nodes.append(node)
        entry_open, *inner_open = (any(user > node for user in n.users) for n in list(known)[:-1])
        # An end within a residual block would leave the rest of it out of every chain.
        if not any(inner_open) and (not entry_open or not best[0]):
            best = (not entry_open, list(nodes), reach)
        node = node.next
    return best[1], best[2]


def _as_written(plan: Plan, trace: Trace, chain: fx.Graph) -> fx.Graph:
    """`chain` over the user's own modules, with its fused groups spelled out again."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in chain.nodes:
        origin = plan.origins.get(trace.objects[node.target]) if node.op == "call_module" else None
        if origin and origin.graph:
            inputs = origin.graph.find_nodes(op="placeholder")
            given = {inner: copies[outer] for inner, outer in zip(inputs, node.args, strict=True)}
            copies[node] = graph.graph_copy(origin.graph, given)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def rewrite(plan: Plan, value: Value) -> None:
    if plan.knobs.get("layout") == "blocked":
        raise Unavailable("blocked tensors cannot be cut into strips")
    graph_pass = functools.partial(tile, rows=int(value))
    plan.add_graph_pass("tile", graph_pass, "there is no chain of local operators")


def tile(plan: Plan, trace: Trace, rows: int) -> int:
    chains = 0
    for start in list(trace.graph.nodes):
        window = None if start._erased else _window(trace.target(start))
        if not window or len(start.all_input_nodes) != 1:
            continue
        nodes, reach = _chain(trace, start, rows)
        # One operator alone has no map in between to save.
        if len(nodes) > 1:
            chain = subgraph(nodes, start.all_input_nodes)
            tiled = Tiled(trace.compile(chain), reach, rows, window[1])
            name = plan.origins[trace.target(start)].name
            plan.origins[tiled] = Origin(name, _as_written(plan, trace, chain))
            trace.replace(nodes, tiled, start.all_input_nodes)
            chains += 1
    return chains
