"""oneDNN's blocked tensors: kept from conv to conv, and made dense for any other operator."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchmedic.core.errors import Unavailable
from torchmedic.rewrite import private
from torchmedic.rewrite.layers import Conv, lower
from torchmedic.rewrite.passes.fuse import ADDS, plain_target
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.trace import Trace


class BlockedConv(Conv):
    """Gives blocked output for blocked input, and dense for dense."""

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = self.kernel_input_shape(shape)
        packed: Tensor = private.pack_blocked_conv(weight, self.geometry, sizes)
        return packed

    def plain(self, x: Tensor) -> Tensor:
        return super().plain(x.to_dense()).to_mkldnn() if x.is_mkldnn else super().plain(x)

    def fast(self, x: Tensor, residual: Any) -> Tensor:
        blocked = x if x.is_mkldnn else x.to_mkldnn()
        output = torch.mkldnn_convolution(blocked, self.stored, self.bias, *self.geometry)
        return output if x.is_mkldnn else output.to_dense()


def convert(plan: Plan) -> None:
    private.require_onednn(plan.knobs.get("onednn"))
    traces, converted = plan.traces, 0
    for name, module in list(plan.root.named_modules()):
        layer = module if isinstance(module, Conv) else lower(plan, name)
        if not isinstance(layer, Conv) or layer.kernel == "torch":
            continue
        # Blocked tensors cannot be padded, and have no kernels for other ranks.
        if layer.rank == 4 and not layer.outer_padding:
            if layer is not module:
                plan.replace(name, layer)
            layer.__class__ = BlockedConv
            layer.prepack()
            converted += 1
    if not converted:
        raise Unavailable("the model has no 2-D conv with zero padding, which blocked tensors need")
    for trace in traces:
        _keep_blocked(plan, trace)


def _works_on_blocked(target: Any, node: fx.Node) -> bool:
    if target in ADDS:
        return len(node.all_input_nodes) == 2 and not node.kwargs
    if type(target) is nn.MaxPool2d:
        return target.dilation in (1, (1, 1)) and not target.return_indices
    if type(target) is nn.BatchNorm2d:
        return target.affine and target.track_running_stats
    return type(target) in (nn.ReLU, nn.Identity) or target in (F.relu, torch.relu)


def _keep_blocked(plan: Plan, trace: Trace) -> None:
    blocked: set[fx.Node] = set()
    for node in list(trace.graph.nodes):
        target, sources = plain_target(plan, trace, node), node.all_input_nodes
        if isinstance(target, BlockedConv) or (
            set(sources) <= blocked and _works_on_blocked(target, node)
        ):
            blocked.add(node)
        for source in sources:
            if (source in blocked) != (node in blocked):
                with trace.graph.inserting_before(node):
                    method = "to_mkldnn" if node in blocked else "to_dense"
                    node.replace_input_with(source, trace.graph.call_method(method, (source,)))
    trace.changed |= bool(blocked)
