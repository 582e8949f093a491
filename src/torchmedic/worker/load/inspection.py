"""A first look at a workload: whether it runs, and what it is made of."""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from torchmedic.calls import layout
from torchmedic.calls.trees import leaves, tensors
from torchmedic.catalog.knobs import require_in_effect
from torchmedic.core.errors import TorchmedicError
from torchmedic.kernels.native import library
from torchmedic.kernels.onednn import operators
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.load import InspectModel, InspectTorch, TorchBuild
from torchmedic.records.recording import BUILD_IT_INSTEAD, RECORDED
from torchmedic.records.run import Knobs
from torchmedic.runtime.structure import CONVS, dtype_name, float_dtype, structure_hash
from torchmedic.worker import memory
from torchmedic.worker.call import Call, Requests, count_elements
from torchmedic.worker.failures import running_module, summarise
from torchmedic.worker.handlers import handles
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.load import variant
from torchmedic.worker.load.training import time_step
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

# Libraries that are slow to import and start no threads, so forks can share one import.
_PRELOAD = ("torchvision", "timm", "transformers", "sentence_transformers")
_COMPARABLE = (torch.Tensor, np.ndarray, np.number, str, int, float)


class _Inspection:
    """Follows one call of the user's own model."""

    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.largest_input = self.largest_unfolded = 0

    def intercept(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        inputs = [tensor for tensor in tensors(call) if not tensor.is_nested]
        self.kinds[parametrize.type_before_parametrizations(module).__name__] += 1
        sizes = [tensor.numel() * tensor.element_size() for tensor in inputs]
        self.largest_input = max([self.largest_input, *sizes])
        if inputs and isinstance(module, CONVS):
            growth = math.prod(module.kernel_size) / math.prod(module.stride) / module.groups
            self.largest_unfolded = max(self.largest_unfolded, int(inputs[0].numel() * growth))
        return call.to(forward)


def _try(state: State, call: Call) -> Any:
    shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in tensors(call))
    try:
        return call.to(state.original)
    except Exception as error:
        where = running_module(error, state)
        cause = f"{f'{where} raised ' if where else ''}{summarise(error)}"
        given = " ".join(f"--input {text}" for text in state.workload.inputs)
        if state.workload.data:
            raise TorchmedicError(
                f"--data {state.workload.data} does not fit the model at {shapes}: {cause}",
                "add --input SHAPE:DTYPE to cast the tensors, or to cut them into batches",
            ) from error
        if state.workload.target.startswith(RECORDED):
            raise TorchmedicError(
                f"in a worker, which may write no file, a repeated call fails: {cause}",
                BUILD_IT_INSTEAD,
            ) from error
        if not given:
            raise TorchmedicError(
                f"the model fails on its own input ({shapes}): {cause}",
                "mend the target, or give shapes with --input",
            ) from error
        at = f" at {shapes}" if ".." in given or state.workload.replay else ""
        hint = "give each argument with all its dimensions, the batch too, and :int64 for indices"
        if ".." in given:
            hint += "; narrow a range, or give it a step, as in 96..384/32 for 96, 128 and so on"
        if "[" in given:
            hint = "brackets make a list of tensors; leave them out if the model takes one tensor"
        raise TorchmedicError(
            f"{'--shapes' if state.workload.replay else given} does not fit the model{at}: {cause}",
            hint,
        ) from error


def _elements(call: Call) -> int:
    return max(1, count_elements(call))


def _mean_elements(requests: Requests, sample: int = 12) -> float:
    return sum(_elements(requests.get(index)) for index in range(sample)) / sample


@handles(InspectModel)
def describe(state: State, workload: Workload, knobs: Knobs) -> ModelInfo:
    start = time.perf_counter()
    variant.build(state, workload)
    built = time.perf_counter()
    require_in_effect(knobs)
    if workload.target.startswith(RECORDED):
        from torchmedic.worker.load.recorded import reproduce

        reproduce(state)
    model, requests = state.original, state.requests
    inspection, generator = _Inspection(), torch.get_rng_state()
    with torch.inference_mode():
        if requests.varying:
            _try(state, requests.own("small"))
        if requests.varying and not requests.has_data:
            _try(state, requests.own("odd"))  # A model with strides may take only their multiples.
        call = requests.own("typical")
        with intercepted(model.modules(), inspection.intercept):
            returned = _try(state, call.copy())
        begin = time.perf_counter()
        _try(state, call.copy())
        latency = time.perf_counter() - begin
    if workload.tunes_for_training:
        latency = time_step(model, call)
    outputs = tensors(returned)
    if not any(isinstance(leaf, _COMPARABLE) for _, leaf in leaves(returned)):
        raise TorchmedicError("the model returns no tensor, so nothing could be verified")
    channels_last = any(map(layout.is_channels_last, (*tensors(call), *model.parameters())))
    orders = [layout.dimension_order(output) for output in outputs]
    usual_orders = [layout.usual_order(output, channels_last) for output in outputs]
    is_unusual = call.method == "forward" and orders != usual_orders
    info = ModelInfo(
        structure=structure_hash(model),
        structure_without_dtypes=structure_hash(model, dtypes=False),
        torch=str(torch.__version__),
        inputs=[str(spec) for spec in requests.specs],
        methods=sorted(requests.methods),
        varying=requests.varying,
        dtype=dtype_name(float_dtype(model) or torch.float32),
        threads=torch.get_num_threads(),
        callers=workload.callers,
        at_once=workload.at_once,
        train=workload.tunes_for_training,
        latency=latency,
        mean_share=_mean_elements(requests) / _elements(call) if requests.varying else 1,
        build_time=built - start,
        rss=memory.peak(),
        kinds=dict(inspection.kinds),
        largest_input=inspection.largest_input,
        typical_rows=next((t.shape[2] for t in tensors(call)[:1] if t.dim() > 2), 0),
        largest_unfolded=inspection.largest_unfolded,
        random=not torch.equal(generator, torch.get_rng_state()),
        narrow_dtypes=["bfloat16"] if operators.supports(torch.bfloat16) else [],
        layers={"": {"output_order": orders}} if is_unusual else {},
        preload=[name for name in sys.modules if name.partition(".")[0] in _PRELOAD],
        notes=state.remarks,
    )
    if requests.varying:
        # The top of a range may pass a limit of the model's. Where that is quick, find out now.
        large = requests.own("large")
        sizes = [_elements(each) for each in (large, call)]
        if latency * sizes[0] < sizes[1]:
            with torch.inference_mode():
                _try(state, large)
    return info


@handles(InspectTorch)
def torch_build(state: State) -> TorchBuild:
    libraries = re.search(r"MKL-DNN v([\d.]+)", torch.__config__.show())
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return {
        "version": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "onednn": libraries[1] if libraries else None,
        "onednn_dtypes": [dtype_name(dtype) for dtype in dtypes if operators.supports(dtype)],
        "native_kernels": library.status(),
    }
