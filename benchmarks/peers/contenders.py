"""Each contender as a target, set up as its own documentation advises.

Only the ONNX export is shared with torchmedic. No peer runs behind its drop-in module. A peer's
function takes the model, its input ranges, and the folder that keeps the model's exports.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from torch import nn

import torchmedic
from torchmedic.calls.trees import tensors
from torchmedic.runtime.runtimes.engines import import_runtime
from torchmedic.runtime.runtimes.export import export_onnx
from torchmedic.runtime.runtimes.flat import Flat
from torchmedic.worker.load.requests import Call, make_requests
from torchmedic.worker.load.targets import load_target
from torchmedic.workloads.workload import Workload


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


def onnx_file(model: nn.Module, specs, folder: Path) -> Path:
    path = folder / "model.onnx"
    if not path.exists():
        unfinished = path.with_suffix(".tmp")
        unfinished.write_bytes(_exported(model, specs))
        unfinished.replace(path)
    return path


def ncnn_files(model: nn.Module, specs, folder: Path) -> list[Path]:
    """The graph and the weights."""
    paths = [folder / "model.ncnn.param", folder / "model.ncnn.bin"]
    if not all(path.exists() for path in paths):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            flat = Flat(model, specs)
            torch.jit.trace(flat, flat.example_inputs()).save(f"{scratch}/model.pt")
            command = [Path(sys.executable).with_name("pnnx"), "model.pt", "fp16=0"]
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            for path in paths:
                Path(scratch, path.name).replace(path)
    return paths


def _compiled(model: nn.Module, specs, folder: Path) -> nn.Module:
    torch._inductor.config.freezing = True
    return Bare(torch.compile(model, dynamic=any(spec.varying for spec in specs)))


def _onnxruntime(model: nn.Module, specs, folder: Path) -> nn.Module:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    exported = onnx_file(model, specs, folder)
    session = ort.InferenceSession(exported, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return Bare(lambda *a, **k: session.run(None, dict(zip(names, _arrays(a, k), strict=True))))


def _openvino(model: nn.Module, specs, folder: Path) -> nn.Module:
    core = import_runtime("openvino").Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    exported = core.read_model(onnx_file(model, specs, folder))
    request = core.compile_model(exported, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return Bare(lambda *a, **k: request.infer(_arrays(a, k), **shared).to_tuple())


def _ncnn(model: nn.Module, specs, folder: Path) -> nn.Module:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    graph, weights = ncnn_files(model, specs, folder)
    if net.load_param(str(graph)) or net.load_model(str(weights)):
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
    "eager": lambda model, specs, folder: model,
    "torch.compile": _compiled,
    "ONNX Runtime": _onnxruntime,
    "OpenVINO": _openvino,
    "ncnn": _ncnn,
}


def load(target: str, inputs: list[str], method: str = "forward") -> tuple[nn.Module, list, Call]:
    """The model, its input ranges, and one request to judge the error on."""
    loaded = load_target(workload := Workload(target, inputs, call=method))
    requests = make_requests(workload, loaded)
    return loaded.model.eval(), requests.specs, requests.probe("random", "typical")


def build(
    target: str, inputs: list[str], method: str, contender: str, folder: str, report: str
) -> nn.Module:
    """`contender` is a peer's name or a recipe's path. Its first answer is saved as `report`."""
    model, specs, call = load(target, inputs, method)
    with torch.no_grad():
        if contender in PEERS:
            ready = PEERS[contender](model, specs, Path(folder))
        else:
            ready = torchmedic.apply(model, contender)
    with torch.inference_mode(False):
        call = call.copy()
    with torch.inference_mode():
        output = call.to(ready)
    torch.save(tensors(output) or [torch.from_numpy(array.copy()) for array in output], report)
    return ready
