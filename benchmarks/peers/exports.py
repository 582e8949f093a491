"""The files that the peers need. Each is made once, and kept in the work's folder."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from models import Requests
from suite import NCNN, WORKS, Work
from torch import nn

REQUESTS, REFERENCE, ONNX = "requests.pt", "reference.pt", "model.onnx"
ONNX_INT8, OPENVINO_INT8 = "int8.onnx", "int8.xml"
NCNN_FILES = "model.ncnn.param", "model.ncnn.bin"


def build(work: Work) -> nn.Module:
    torch.manual_seed(0)
    return work.model().eval()


def _export_onnx(model: nn.Module, requests: Requests, path: Path) -> None:
    names = [f"input{index}" for index in range(len(requests[0]))]
    sizes = zip(*(request[0].shape for request in requests), strict=True)
    varying = {dim: f"size{dim}" for dim, each in enumerate(sizes) if len(set(each)) > 1}
    axes = dict.fromkeys(names, varying)
    torch.onnx.export(model, requests[0], path, input_names=names, dynamic_axes=axes, dynamo=False)


def _convert_for_ncnn(model: nn.Module, requests: Requests, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        torch.jit.trace(model, requests[0]).save(f"{scratch}/model.pt")
        command = [_pnnx(), "model.pt", "fp16=0"]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        for name in reversed(NCNN_FILES):
            Path(scratch, name).replace(folder / name)


def _pnnx() -> str:
    import pnnx

    return str(pnnx.EXEC_PATH)


def _quantize_for_onnx_runtime(folder: Path, is_transformer: bool) -> None:
    from torchmedic.runtime.runtimes.engines import import_runtime

    import_runtime("onnxruntime")
    from onnxruntime import quantization

    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(folder / ONNX, prepared, skip_symbolic_shape=True)
    # Its dynamic convs take only unsigned weights, with one scale for the tensor.
    quantization.quantize_dynamic(
        prepared,
        folder / ONNX_INT8,
        op_types_to_quantize=["MatMul", "Gemm", "Gather"] if is_transformer else None,
        per_channel=is_transformer,
        weight_type=quantization.QuantType.QInt8
        if is_transformer
        else quantization.QuantType.QUInt8,
    )
    prepared.unlink()


def _quantize_for_openvino(requests: Requests, folder: Path, is_transformer: bool) -> None:
    from torchmedic.runtime.runtimes.engines import import_runtime

    openvino = import_runtime("openvino")
    os.environ["NNCF_CI"] = "1"  # Turns its telemetry off.
    import nncf

    quantized = nncf.quantize(
        openvino.Core().read_model(folder / ONNX),
        nncf.Dataset(requests, lambda request: [each.numpy() for each in request]),
        subset_size=len(requests),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(quantized, folder / OPENVINO_INT8, compress_to_fp16=False)


@torch.no_grad()
def prepare(key: str, root: Path) -> None:
    os.dup2(2, 1)  # The converters print their progress, which is no part of the result.
    work = WORKS[key]
    folder = root / work.name
    folder.mkdir(parents=True, exist_ok=True)

    def ensure(name: str, make: Callable[[], object]) -> None:
        if not (folder / name).exists():
            make()

    model = build(work)
    ensure(REQUESTS, lambda: torch.save(work.requests(), folder / REQUESTS))
    requests = torch.load(folder / REQUESTS)
    judged = requests[:1] if work.once else requests
    ensure(REFERENCE, lambda: torch.save([model(*each) for each in judged], folder / REFERENCE))
    if work.peers:
        ensure(ONNX, lambda: _export_onnx(model, requests, folder / ONNX))
    if NCNN in work.peers:
        ensure(NCNN_FILES[0], lambda: _convert_for_ncnn(model, requests, folder))
    if work.precision == "int8":
        is_transformer = any(isinstance(each, nn.LayerNorm) for each in model.modules())
        ensure(ONNX_INT8, lambda: _quantize_for_onnx_runtime(folder, is_transformer))
        ensure(OPENVINO_INT8, lambda: _quantize_for_openvino(requests, folder, is_transformer))
