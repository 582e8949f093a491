"""Sends a model's calls of `scaled_dot_product_attention` to the native kernel.

In a traced graph the function is replaced. In Python that runs as written, a torch function mode
catches the call, so neither the user's code nor torch is patched.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from torchmedic.kernels.native.attention import scaled_dot_product_attention
from torchmedic.runtime.calls import Calls
from torchmedic.runtime.entry import Run
from torchmedic.runtime.overrides import torch_intervenes
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import is_builtin
from torchmedic.runtime.tracing.graph import Trace

# A forward that has one of these names in it probably attends. The second is transformers' table.
_SIGNS = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}


def replace_in_graph(trace: Trace) -> int:
    nodes = trace.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    for node in nodes:
        node.target = scaled_dot_product_attention
    return len(nodes)


def catch_in_python(plan: Plan) -> None:
    for module, name in plan.names.items():
        if _is_encoder_attention(module) and not plan.left_alone(name):
            plan.wrap(module, lambda run: _Catching(run, plan.entry.calls))
            for child in module.children():
                if type(child) is nn.Linear:
                    plan.wrap(child, _NotCatching)


def _is_encoder_attention(module: nn.Module) -> bool:
    """A decoder's attention would pay for the mode in each step, and gain nothing."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or is_builtin(module) or vars(module).get("is_causal"):
        return False
    return not _SIGNS.isdisjoint(code.co_names)


class _AttentionMode(TorchFunctionMode):
    def __init__(self, calls: Calls) -> None:
        self.calls = calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention and not torch_intervenes(self.calls):
            func = scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


class _Catching:
    def __init__(self, run: Run, calls: Calls) -> None:
        self.run, self.calls = run, calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _AttentionMode(self.calls):
            return self.run(*args, **kwargs)


class _NotCatching:
    """Leaves the mode for a layer's call, in which it would slow down each look at a tensor."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = _get_current_function_mode()
        if type(mode) is not _AttentionMode:
            return self.run(*args, **kwargs)
        _pop_mode()
        try:
            return self.run(*args, **kwargs)
        finally:
            _push_mode(mode)
