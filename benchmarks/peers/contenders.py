"""Each contender as a target, set up as its own documentation advises.

Only the ONNX export is shared with torchmedic. No peer runs behind its drop-in module.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch
from torch import nn

import torchmedic
from torchmedic.core.workload import Workload
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.runtimes.engines import import_runtime
from torchmedic.rewrite.runtimes.export import export_onnx
from torchmedic.rewrite.runtimes.flat import Flat
from torchmedic.worker.load.requests import Call, make_requests
from torchmedic.worker.load.targets import load_target


class Bare(nn.Module):
    """The engine times modules. This one only passes the call on."""

    def __init__(self, function) -> None:
        super().__init__()
        vars(self)["forward"] = function


def _arrays(args, kwargs) -> list:
    return [tensor.numpy() for tensor in (*args, *kwargs.values())]


def _exported(model: nn.Module, specs) -> bytes:
    flat = Flat(model, specs)
    return export_onnx(flat, specs, flat.example_inputs())


def _compiled(model: nn.Module, specs) -> nn.Module:
    torch._inductor.config.freezing = True
    return Bare(torch.compile(model, dynamic=any(spec.varying for spec in specs)))


def _onnxruntime(model: nn.Module, specs) -> nn.Module:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    exported = _exported(model, specs)
    session = ort.InferenceSession(exported, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return Bare(lambda *a, **k: session.run(None, dict(zip(names, _arrays(a, k), strict=True))))


def _openvino(model: nn.Module, specs) -> nn.Module:
    core = import_runtime("openvino").Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    exported = core.read_model(_exported(model, specs))
    request = core.compile_model(exported, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return Bare(lambda *a, **k: request.infer(_arrays(a, k), **shared).to_tuple())


def _ncnn(model: nn.Module, specs) -> nn.Module:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        example = Flat(model, specs).example_inputs()
        torch.jit.trace(Flat(model, specs), example).save(f"{folder}/model.pt")
        converter = Path(sys.executable).with_name("pnnx")
        subprocess.run(
            [converter, "model.pt", "fp16=0"], cwd=folder, check=True, capture_output=True
        )
        if net.load_param(f"{folder}/model.ncnn.param") or net.load_model(
            f"{folder}/model.ncnn.bin"
        ):
            raise RuntimeError("ncnn cannot load the converted model")

    inputs, outputs = net.input_names(), net.output_names()

    def run(*args, **kwargs):
        # ncnn has no batch dimension. The clone aligns each channel, as its layers expect.
        arrays = [array[0] for array in _arrays(args, kwargs)]
        with net.create_extractor() as extractor:
            for name, array in zip(inputs, arrays, strict=True):
                extractor.input(name, ncnn.Mat(array).clone())
            return [numpy.array(extractor.extract(name)[1])[None] for name in outputs]

    return Bare(run)


PEERS = {
    "eager": lambda model, specs: model,
    "torch.compile": _compiled,
    "ONNX Runtime": _onnxruntime,
    "OpenVINO": _openvino,
    "ncnn": _ncnn,
}


def load(target: str, inputs: list[str]) -> tuple[nn.Module, list, Call]:
    """The model, its input ranges, and one request to judge the error on."""
    loaded = load_target(workload := Workload(target, inputs))
    requests = make_requests(workload, loaded)
    return loaded.model.eval(), requests.specs, requests.probe("random", "typical")


def build(target: str, inputs: list[str], contender: str, report: str) -> nn.Module:
    """`contender` is a peer's name or a recipe's path. Set-up ends with the first answer."""
    model, specs, call = load(target, inputs)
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
