"""Each contender as a target, set up as its own documentation advises.

Only the ONNX export is shared with torchmedic. No peer runs behind its drop-in module.
"""

import time
from pathlib import Path

import torch
from torch import nn

import torchmedic
from torchmedic.core.workload import Workload
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.passes.runtime import Flat, export_onnx, import_runtime
from torchmedic.worker.load.requests import Call, make_requests
from torchmedic.worker.load.targets import load_target


class Bare(nn.Module):
    """The engine times modules. This one only passes the call on."""

    def __init__(self, function) -> None:
        super().__init__()
        vars(self)["forward"] = function


def _arrays(args, kwargs) -> list:
    return [tensor.numpy() for tensor in (*args, *kwargs.values())]


def _compiled(model: nn.Module, specs) -> nn.Module:
    torch._inductor.config.freezing = True
    return Bare(torch.compile(model, dynamic=any(spec.varying for spec in specs)))


def _onnxruntime(model: nn.Module, specs) -> nn.Module:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    exported = export_onnx(Flat(model, specs), specs)
    session = ort.InferenceSession(exported, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return Bare(lambda *a, **k: session.run(None, dict(zip(names, _arrays(a, k), strict=True))))


def _openvino(model: nn.Module, specs) -> nn.Module:
    core = import_runtime("openvino").Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    exported = core.read_model(export_onnx(Flat(model, specs), specs))
    request = core.compile_model(exported, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return Bare(lambda *a, **k: request.infer(_arrays(a, k), **shared).to_tuple())


PEERS = {
    "eager": lambda model, specs: model,
    "torch.compile": _compiled,
    "ONNX Runtime": _onnxruntime,
    "OpenVINO": _openvino,
}


def load(target: str) -> tuple[nn.Module, list, Call]:
    """The model, its input ranges, and one request to judge the error on."""
    loaded = load_target(workload := Workload(target))
    requests = make_requests(workload, loaded)
    return loaded.model.eval(), requests.specs, requests.probe("random", "typical")


def build(target: str, contender: str, report: str) -> nn.Module:
    """`contender` is a peer's name or a recipe's path. Set-up ends with the first answer."""
    model, specs, call = load(target)
    start = time.perf_counter()
    with torch.no_grad():
        ready = (
            PEERS[contender](model, specs)
            if contender in PEERS
            else torchmedic.apply(model, contender)
        )
    with torch.inference_mode(False):
        call = call.copy()
    with torch.inference_mode():
        output = call.to(ready)
    seconds = time.perf_counter() - start
    outputs = tensors(output) or [torch.from_numpy(array.copy()) for array in output]
    torch.save({"seconds": seconds, "outputs": outputs}, Path(report))
    return ready
