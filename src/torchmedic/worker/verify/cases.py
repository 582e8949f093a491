"""Finds the one operator behind a fault, and tries cases by running their own scripts."""

import platform
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from torchmedic.calls.generators import Generators, seed_all
from torchmedic.calls.layout import FORMATS, dimension_order, is_dense
from torchmedic.records.case import Case, script
from torchmedic.records.protocol.verify import AttemptCase, CaptureCase, ProbeInput
from torchmedic.runtime.structure import dtype_name
from torchmedic.worker.call import Call, Enough
from torchmedic.worker.handlers import handles
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.settling import switches_of
from torchmedic.worker.state import State
from torchmedic.worker.verify.gradients import differentiate
from torchmedic.worker.verify.probes import make_call


@handles(AttemptCase)
def attempt(state: State, case: Case, data: str) -> float:
    """The error over the allowed error; 0 for an invalid case.

    It must show on two draws of three, since one may cancel to nothing by chance. The note
    `testing` tells a crash of the kernel from one of the reference.
    """
    names: dict[str, Any] = {"__name__": "case", "__file__": data}
    exec(compile(script(case), "<case>", "exec"), names)
    ratios: list[float] = []
    try:
        names["reference"](names["make_inputs"](), torch.float32)
        state.note(testing=True)
        for seed in range(3):
            found, allowed = names["trial"](seed)
            ratios.append(min(found / allowed, 1e9))
            if seed == 1 and (ratios[0] > 1) == (ratios[1] > 1):
                break
    except Exception:
        return 0.0
    return sorted(ratios)[-2]


def _layout(tensor: Tensor) -> str | list[int]:
    if tensor.is_mkldnn:
        return "blocked"

    def strides(form: torch.memory_format) -> tuple[int, ...]:
        return torch.empty(tensor.shape, device="meta", memory_format=form).stride()

    # With a size of 1, both layouts hold the same bytes, but torch picks kernels by the strides.
    usual = strides(torch.contiguous_format)
    if tensor.dim() in FORMATS and usual != tensor.stride() == strides(FORMATS[tensor.dim()]):
        return "channels_last"
    order = dimension_order(tensor)
    return "contiguous" if order == sorted(order) else order


def _encode(value: Any, found: list[Tensor], backward: bool) -> Any:
    """`value` as a case holds it. Only the kind of a tensor's values is kept."""
    if isinstance(value, Tensor):
        plain = value.detach().to_dense() if value.is_mkldnn else value.detach()
        if not is_dense(plain) or plain.is_complex():
            raise TypeError(value.layout)
        found.append(plain)
        values: Any = [0, 1]
        if not plain.is_floating_point():
            values = [0, int(plain.max())]
        elif len(found) > 1 and plain.dim() == 1 and bool((plain > 0).all()):
            values = "positive"  # Such as a variance.
        spec = {"shape": list(value.shape), "dtype": dtype_name(value.dtype), "values": values}
        return spec | {"layout": _layout(value), "grad": backward and value.requires_grad}
    if isinstance(value, list | tuple):
        return [_encode(item, found, backward) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format):
        return {"code": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value))


def _constructor(module: nn.Module) -> dict[str, Any] | None:
    """For the layers whose fast path is hidden from a function mode, which turns it off."""
    if type(module) is nn.MultiheadAttention:
        sizes = {"embed_dim": module.embed_dim, "num_heads": module.num_heads}
        return sizes | {"batch_first": module.batch_first}
    if type(module) is nn.TransformerEncoderLayer:
        attention = module.self_attn
        return {
            "d_model": attention.embed_dim,
            "nhead": attention.num_heads,
            "dim_feedforward": module.linear1.out_features,
            "activation": "gelu" if module.activation_relu_or_gelu == 2 else "relu",
            "batch_first": attention.batch_first,
            "norm_first": module.norm_first,
        }
    return None


class _Search(TorchFunctionMode):
    """Tries each torch function that is called, alone and on the tensors that it really got."""

    def __init__(self, state: State, backward: bool, data: str) -> None:
        super().__init__()
        self.state, self.backward, self.data = state, backward, data

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, call = resolve_name(func) or "", Call(tuple(args), kwargs or {})
        if name and not name.endswith("__get__"):
            self.examine({"function": name if "torch." in name else f"torch.ops.{name}"}, call)
        return call.to(func)

    def examine(self, case: Case, call: Call) -> None:
        found: list[Tensor] = []
        try:
            case["args"] = _encode(call.args, found, self.backward)
            case["kwargs"] = {k: _encode(v, found, self.backward) for k, v in call.kwargs.items()}
        except (TypeError, RuntimeError):  # A script could not spell this call.
            return
        if not found:
            return
        case |= {"backward": self.backward, "data": True, "threads": torch.get_num_threads()}
        case["onednn"] = bool(torch.backends.mkldnn.enabled)
        case["versions"] = f"torch {torch.__version__}, Python {platform.python_version()}"
        torch.save(found, Path(self.data).with_suffix(".pt"))
        self.state.note(case=case, testing=False)
        generators = Generators()
        if attempt(self.state, case, self.data) > 1:
            raise Enough(case)
        generators.restore()


@handles(CaptureCase)
def capture(state: State, probe: ProbeInput, module: str, backward: bool, data: str) -> Case | None:
    """The first operator within `module` that fails alone. After a crash, see the note `case`."""
    search = _Search(state, backward, data)

    def intercept(layer: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        if not backward and (init := _constructor(layer)):
            search.examine({"function": f"torch.nn.{type(layer).__name__}", "init": init}, call)
        with search:
            return call.to(forward)

    seed_all()
    call = state.prepare(make_call(state.requests, state.original, probe))
    layers = [layer for layer, origin in state.origins.items() if origin == module]
    try:
        with ExitStack() as stack:
            for context in (torch.no_grad, *switches_of(state.model)):
                stack.enter_context(context())
            stack.enter_context(intercepted(layers, intercept))
            if backward:
                differentiate(state.model, call, [], hooks=True)
            else:
                call.to(state.model)
    except Enough as found:
        case: Case = found.args[0]
        return case
    return None
