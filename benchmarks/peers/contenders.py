"""Each contender, set up as its own documentation advises. Each runs in a process of its own."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import exports
import numpy
import psutil
import suite
import torch
from models import Requests
from suite import Work
from torch import Tensor, nn

Serve = Callable[..., Any]
# After these, torchmedic has its graph and has made its first checks.
_WARM_UP_CALLS = 3


def _arrays(tensors: tuple[Tensor, ...]) -> list[Any]:
    return [tensor.numpy() for tensor in tensors]


def _eager(work: Work, folder: Path) -> Serve:
    return exports.build(work)


def _ours(work: Work, folder: Path) -> Serve:
    import torchmedic

    quantize = None if work.precision == "float32" else work.precision
    return torchmedic.optimize(exports.build(work), quantize=quantize)


def _other_checkout(work: Work, folder: Path) -> Serve:
    """Under a recipe, which every release takes. Like the doctor's, it has each conv's input."""
    import tomli_w

    import torchmedic

    model, layers = exports.build(work), {}
    names = {each: name for name, each in model.named_modules() if type(each) is nn.Conv2d}

    def note(conv: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layers[names[conv]] = {"shape": list(inputs[0].shape)}

    hooks = [conv.register_forward_pre_hook(note) for conv in names]
    model(*torch.load(folder / exports.REQUESTS, mmap=True)[0])
    for hook in hooks:
        hook.remove()
    knobs = {"fuse": "on", "prepack": "on", "kernels": "native"}
    knobs |= {"layout": "channels_last"} if layers else {}
    knobs |= {} if work.precision == "float32" else {"quantize": work.precision}
    with tempfile.NamedTemporaryFile(suffix=".toml") as recipe:
        tomli_w.dump({"format": 2, "knobs": knobs, "layers": layers}, recipe)
        recipe.flush()
        return torchmedic.apply(model, recipe.name)


def _compiled(work: Work, folder: Path) -> Serve:
    torch._inductor.config.freezing = True
    return torch.compile(exports.build(work), dynamic=work.once or None)


def _onnx_runtime(work: Work, folder: Path) -> Serve:
    from torchmedic.runtime.runtimes.engines import import_runtime

    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    file = exports.ONNX if work.precision == "float32" else exports.ONNX_INT8
    session = ort.InferenceSession(folder / file, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, _arrays(inputs), strict=True)))[0]


def _openvino(work: Work, folder: Path) -> Serve:
    from torchmedic.runtime.runtimes.engines import import_runtime

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    # Beside int8 it would take bfloat16 where the CPU has that, which fails under a cap.
    if work.precision == "float32" or "ONEDNN_MAX_CPU_ISA" in os.environ:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    file = exports.ONNX if work.precision == "float32" else exports.OPENVINO_INT8
    compiled = import_runtime("openvino").Core().compile_model(folder / file, "CPU", settings)
    request = compiled.create_infer_request()
    return lambda *inputs: request.infer(_arrays(inputs), share_inputs=True, share_outputs=True)[0]


def _ncnn(work: Work, folder: Path) -> Serve:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    graph, weights = (str(folder / name) for name in exports.NCNN_FILES)
    if net.load_param(graph) or net.load_model(weights):
        raise RuntimeError("ncnn cannot load the converted model")

    def run(images: Tensor) -> Any:
        # ncnn has no batch dimension. The clone aligns each channel, as its layers expect.
        image = images.numpy()[0]
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(image).clone())
            return numpy.array(extractor.extract(net.output_names()[0])[1])[None]

    return run


_LOADERS = {
    suite.EAGER: _eager,
    suite.OURS: _ours,
    suite.OTHER_CHECKOUT: _other_checkout,
    suite.COMPILE: _compiled,
    suite.ONNX_RUNTIME: _onnx_runtime,
    suite.OPENVINO: _openvino,
    suite.NCNN: _ncnn,
}


class Contender:
    """The state of this process."""

    serve: Serve
    requests: Requests
    resident: int


def _scores(outputs: list[Tensor], references: list[Tensor]) -> dict[str, float]:
    """The worst element against the largest, and the mean cosine of embeddings or logits."""
    pairs = list(zip(outputs, references, strict=True))
    error = max(float((got - right).abs().max() / right.abs().max()) for got, right in pairs)
    pooled = [[each.mean(1) if each.dim() == 3 else each.flatten(1) for each in p] for p in pairs]
    cosines = torch.cat([torch.cosine_similarity(*pair) for pair in pooled])
    return {"error": error, "cosine": float(cosines.mean())}


def load(key: str, name: str, threads: int, root: Path, source: Path | None) -> dict[str, float]:
    """Readies this process, and gives its scores against eager PyTorch."""
    if source:
        sys.path.insert(0, str(source))
    work = suite.WORKS[key]
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    Contender.requests = requests = torch.load(root / work.name / exports.REQUESTS)
    Contender.serve = serve = _LOADERS[name](work, root / work.name)
    for _ in range(_WARM_UP_CALLS):
        serve(*requests[0])
    references = torch.load(root / work.name / exports.REFERENCE)[
        : 1 if name == suite.EAGER else None
    ]
    outputs = [torch.tensor(numpy.array(serve(*each))) for each in requests[: len(references)]]
    Contender.resident = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    return _scores(outputs, references)


def serve(indices: list[int], warm_up: bool) -> float:
    """The mean seconds of these requests."""
    requests = [Contender.requests[index % len(Contender.requests)] for index in indices]
    if warm_up:
        Contender.serve(*requests[-1])
    start = time.perf_counter()
    for request in requests:
        Contender.serve(*request)
    return (time.perf_counter() - start) / len(requests)


def growth() -> int:
    """How far the peak of resident memory has risen since the warm-up, in bytes."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 - Contender.resident
