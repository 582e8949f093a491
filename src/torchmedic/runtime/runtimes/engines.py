"""ONNX Runtime and OpenVINO, each as a function from tensors to tensors."""

import ctypes
import importlib
import os
import queue
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.core.errors import Unavailable

# Each further caller at the same moment costs OpenVINO another copy of the packed weights.
_MAX_OPENVINO_COPIES = 4


def import_runtime(name: str) -> Any:
    """Import a runtime such that it reports nothing to anyone."""
    extra = "onnx" if name == "onnxruntime" else name
    if name == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import, before any switch exists.
    if name == "openvino" and name not in sys.modules:
        # OpenVINO falls back on a stub of its own where this package does not import.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        importlib.import_module("onnx")
        library = importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(str(error), f"install torchmedic with its extra [{extra}]") from None
    if name == "onnxruntime":
        library.disable_telemetry_events()
    return library


class Engine:
    # The largest integer that it computes with exactly. None for all of int64.
    max_integer: int | None = None

    def __init__(self, exported: bytes) -> None:
        _engines.add(self)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _never_free_inherited_engines() -> None:
    """Freeing one waits for its threads, which a forked child does not have, also at exit."""
    for engine in _engines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_never_free_inherited_engines)


class OnnxRuntime(Engine):
    def __init__(self, exported: bytes) -> None:
        super().__init__(exported)
        ort = import_runtime("onnxruntime")
        options = ort.SessionOptions()
        # Its errors are raised, so its log would only repeat them.
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self._session = ort.InferenceSession(exported, options, ["CPUExecutionProvider"])
        names = [given.name for given in self._session.get_inputs()]
        self._used = {name: int(name.removeprefix("input")) for name in names}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: _array(inputs[index]) for name, index in self._used.items()}
        return [torch.from_numpy(array) for array in self._session.run(None, feed)]


class OpenVino(Engine):
    """A compiled model serves one call at a time. So that a small call need not wait behind a
    large one, a caller who finds it busy compiles another.
    """

    # It narrows int64 to 32 bits, and takes some integer operators through float32.
    max_integer = 2**24

    def __init__(self, exported: bytes) -> None:
        super().__init__(exported)
        self._core = import_runtime("openvino").Core()
        self._model = self._core.read_model(exported)
        self._used = [
            next(int(name.removeprefix("input")) for name in port.names if _is_input_name(name))
            for port in self._model.inputs
        ]
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # Its default is bfloat16 on CPUs that have that.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            # Pinned, it would confine the caller's thread, and put all processes on the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._callers = threading.Semaphore(_MAX_OPENVINO_COPIES)
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        self._idle.put(self._compile())
        self._failed_shapes: set[tuple[Any, ...]] = set()

    def _compile(self) -> Any:
        return self._core.compile_model(self._model, "CPU", self._settings).create_infer_request()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = [_array(inputs[index]) for index in self._used]
        shapes = tuple(array.shape for array in feed)
        if shapes in self._failed_shapes:
            raise RuntimeError("OpenVINO has failed on inputs of these shapes before")
        with self._callers:
            try:
                request = self._idle.get_nowait()
            except queue.Empty:
                request = self._compile()
            try:
                # On one core, `infer` loses the error of a shape that does not fit, and runs on.
                request.start_async(feed, share_inputs=True)
                request.wait()
            except RuntimeError:
                # After an error it gives wrong answers to valid calls, so it is not used again.
                self._failed_shapes.add(shapes)
                raise
            # These are copies, since the next call reuses the buffers.
            outputs = request.results.to_tuple()
            self._idle.put(request)
        return [torch.from_numpy(array) for array in outputs]


def _is_input_name(name: str) -> bool:
    return name.startswith("input") and name.removeprefix("input").isdigit()


def _array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


ENGINES: dict[str, type[Engine]] = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
