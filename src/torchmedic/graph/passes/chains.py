"""Runs neighbouring layers as one, so that the images between them stay in the cache.

These are the layers of an inverted residual block, and a network's first conv with its pool.
"""

from typing import Any

from torchmedic.graph.ir import KEEP, Graph, Node
from torchmedic.kernels.native.library import MAX_CHAIN, CKernel, CLayer, CWindow
from torchmedic.kernels.operation import NO_ACTIVATION

# Each of these pairs hands over an image that is large for the arithmetic done on it.
_PAIRS = {
    (CKernel.STEM, CKernel.MAX_POOL),
    (CKernel.STEM, CKernel.DEPTHWISE),
    (CKernel.CONV, CKernel.DEPTHWISE),
    (CKernel.DEPTHWISE, CKernel.CONV),
}
# Every band of rows reads all the weights, so they must stay in the cache too.
_MAX_WEIGHTS = 64 * 1024


def _describe(node: Node) -> CLayer:
    if node.op == "conv":
        layer: CLayer = node.kwargs["layers"][0].kernel.describe(node.activation or NO_ACTIVATION)
        return layer
    channels, *settings = node.target
    y, x = (CWindow(*axis, 1) for axis in zip(*settings, strict=True))
    return CLayer(CKernel.MAX_POOL, None, None, channels, channels, channels, y, x)


def _can_chain(layers: list[CLayer]) -> bool:
    weights = sum(
        each.y.size * each.x.size * each.in_channels // each.groups * each.out_channels
        for each in layers
        if each.kernel != CKernel.MAX_POOL
    )
    return (
        len(layers) <= MAX_CHAIN
        and weights <= _MAX_WEIGHTS
        and (layers[-2].kernel, layers[-1].kernel) in _PAIRS
        and all(each.y.padding < each.y.size for each in layers)
    )


def chain_layers(graph: Graph, joins: bool) -> None:
    """Each native conv and pool becomes a `layers` node, whose target lists them for the C code."""

    def chain(node: Node) -> Any:
        if node.op not in ("conv", "max_pool"):
            return KEEP
        x, residual = node.args[0], node.args[1] if node.op == "conv" else None
        described, layers, place = [_describe(node)], node.kwargs.get("layers", []), node.place
        is_open = joins and x.op == "layers" and x.args[1] is None and graph.uses[x] == 1
        if is_open and _can_chain(x.target + described):
            described, layers, place = x.target + described, x.kwargs["layers"] + layers, x.place
            x = x.args[0]
        return graph.add(
            "layers", x, residual, target=described, kwargs={"layers": layers}, place=place
        )

    graph.rewrite(chain)
