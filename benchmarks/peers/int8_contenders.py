"""Each int8 contender, set up as its own documentation advises, and with no telemetry."""

import io
import os
from pathlib import Path

import torch
from contenders import Bare, onnx_file
from int8_suite import TASKS, Task
from torch import nn
from torchmedic.runtime.precision import weight_bytes

import torchmedic
from torchmedic.runtime.runtimes.engines import import_runtime
from torchmedic.runtime.tuning import plan_of
from torchmedic.worker.load.requests import Given, as_calls

EAGER, OURS, OURS_IN_FLOAT = "eager", "torchmedic", "torchmedic, float32"
TORCH, ONNX_RUNTIME, OPENVINO = "quantize_dynamic", "ONNX Runtime", "OpenVINO with NNCF"
# The files of a task's folder.
TUNING, HELD_OUT, TIMED = "tuning.pt", "held-out.pt", "timed.pt"
RECIPES = {OURS: "lossy.toml", OURS_IN_FLOAT: "float.toml"}
CALIBRATION_REQUESTS = 200
_ONNX_INT8, _OPENVINO_INT8 = "int8.onnx", "int8.xml"


def contenders_of(task: Task) -> list[str]:
    # A loop of decoding steps cannot be exported.
    runtimes = [ONNX_RUNTIME, OPENVINO] if task.call == "forward" else []
    return [EAGER, OURS_IN_FLOAT, OURS, TORCH, *runtimes]


def _arrays(request: dict) -> list:
    return [tensor.numpy() for tensor in request.values()]


def quantize_for_runtimes(task: Task, folder: Path) -> None:
    """NNCF calibrates on some of the requests that the doctor gets."""
    if (folder / _OPENVINO_INT8).exists():
        return
    requests = torch.load(folder / TUNING, mmap=True)
    with torch.no_grad():
        exported = onnx_file(task.model(), Given(as_calls(requests), 0).specs, folder)
    is_transformer = "input_ids" in requests[0]

    import_runtime("onnxruntime")
    from onnxruntime import quantization

    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(exported, prepared, skip_symbolic_shape=True)
    # Its dynamic convs take only unsigned weights, with one scale for the tensor.
    weights = quantization.QuantType.QInt8 if is_transformer else quantization.QuantType.QUInt8
    quantization.quantize_dynamic(
        prepared, folder / _ONNX_INT8, per_channel=is_transformer, weight_type=weights
    )
    prepared.unlink()

    openvino = import_runtime("openvino")
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    import nncf

    quantized = nncf.quantize(
        openvino.Core().read_model(exported),
        nncf.Dataset(requests, _arrays),
        subset_size=CALIBRATION_REQUESTS,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(quantized, folder / _OPENVINO_INT8, compress_to_fp16=False)


def _onnxruntime(folder: Path) -> nn.Module:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(folder / _ONNX_INT8, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return Bare(lambda **k: session.run(None, dict(zip(names, _arrays(k), strict=True)))[0])


def _openvino(folder: Path) -> nn.Module:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = (
        import_runtime("openvino").Core().compile_model(folder / _OPENVINO_INT8, "CPU", settings)
    )
    request = compiled.create_infer_request()
    return Bare(lambda **k: request.infer(_arrays(k), share_inputs=True, share_outputs=True)[0])


def load(task: Task, contender: str, folder: Path) -> nn.Module:
    if contender == ONNX_RUNTIME:
        return _onnxruntime(folder)
    if contender == OPENVINO:
        return _openvino(folder)
    if contender == TORCH:
        return torch.ao.quantization.quantize_dynamic(task.model(), {nn.Linear}, inplace=True)
    if contender in RECIPES:
        return torchmedic.apply(task.model(), folder / RECIPES[contender])
    return task.model()


def size_of_weights(model: nn.Module, contender: str, folder: Path) -> int:
    """For torchmedic, what it holds in memory. For the others, what they save."""
    if contender in RECIPES:
        return weight_bytes(plan_of(model))
    if contender == ONNX_RUNTIME:
        return (folder / _ONNX_INT8).stat().st_size
    if contender == OPENVINO:
        return (folder / _OPENVINO_INT8).with_suffix(".bin").stat().st_size
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    return saved.tell()


def build(task: str, contender: str, folder: str) -> tuple[nn.Module, list]:
    """As a target for the engine, with the requests that are timed."""
    [chosen] = [each for each in TASKS if each.name == task]
    return load(chosen, contender, Path(folder)), torch.load(Path(folder, TIMED))
