"""Makes a traced graph compute in another float type, as if the model had been converted."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.ir import KEEP, Graph, Meta, Node, substitute

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


def retype(
    graph: Graph, old: Collection[torch.dtype], new: torch.dtype, keeps_outputs: bool
) -> None:
    """Each input and weight is converted where it is read, so no more than one is held twice."""

    def cast(node: Node, dtype: torch.dtype) -> Node:
        meta = node.meta._replace(dtype=dtype)
        return graph.add("torch", node, dtype, target=Tensor.to, name="to", meta=meta)

    def converted(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return new if value in old else value
        return substitute(
            value, lambda n: cast(n, new) if n.is_tensor and n.meta.dtype in old else n
        )

    def change(node: Node) -> Any:
        if node.op not in ("torch", "result"):
            return KEEP
        node.args = tuple(map(converted, node.args))
        node.kwargs = {key: converted(value) for key, value in node.kwargs.items()}
        if not (isinstance(node.meta, Meta) and node.meta.dtype in old):
            return KEEP
        if node.writes:
            node.meta = node.meta._replace(dtype=new)
            return KEEP
        # What still gives the old type, such as `torch.ones(n)`, is converted when it is read.
        if node.name in _CASTS and node.op == "torch":
            return cast(node.args[0], new)
        source = node.args[0] if node.op == "result" else node
        has_new = any(each.is_tensor and each.meta.dtype == new for each in source.inputs)
        if has_new or new in (*source.args, *source.kwargs.values()):
            node.meta = node.meta._replace(dtype=new)
        return KEEP

    types: list[Any] = [
        each.meta.dtype if type(each) is Node and each.is_tensor else None for each in graph.outputs
    ]
    graph.rewrite(change)
    if keeps_outputs:
        graph.outputs = [
            cast(output, dtype) if dtype in old else output
            for output, dtype in zip(graph.outputs, types, strict=True)
        ]
