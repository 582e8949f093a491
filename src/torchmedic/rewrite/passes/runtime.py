"""Other runtimes behind the model's own interface. Calls that one was not built for stay eager."""

import importlib
import inspect
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.core.shapes import InputSpec
from torchmedic.rewrite.copying import clone
from torchmedic.rewrite.nested import map_tensors, tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.structure import dtype_name

Runner = Callable[..., Sequence[Tensor]]


class Flat(nn.Module):
    """`model` with one positional tensor for each of `specs`, and a flat tuple as its output."""

    def __init__(self, model: nn.Module, specs: Sequence[InputSpec]) -> None:
        super().__init__()
        self.model, self.names = model, [spec.name for spec in specs]
        self.training = False

    def nested(self, *inputs: Tensor) -> Any:
        given = list(zip(self.names, inputs, strict=True))
        return self.model(*(x for name, x in given if not name), **{n: x for n, x in given if n})

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors(self.nested(*inputs)))


def example_inputs(specs: Sequence[InputSpec]) -> tuple[Tensor, ...]:
    """Small, but never of size 1 where the size varies: an export would take that as fixed."""
    shapes = [[min(max(low, 2), high) for low, high in spec.dims] for spec in specs]
    dtypes = [getattr(torch, spec.dtype or "float32") for spec in specs]
    return tuple(torch.ones(shape, dtype=d) for shape, d in zip(shapes, dtypes, strict=True))


def _varying(spec: InputSpec) -> dict[int, str]:
    return {dim: f"n{low}_{high}_{dim}" for dim, (low, high) in enumerate(spec.dims) if low < high}


def export_onnx(flat: Flat, specs: Sequence[InputSpec]) -> bytes:
    example, names = example_inputs(specs), [f"input{i}" for i in range(len(specs))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # The older exporter takes a tenth of the time, which every launch has to pay.
            axes = {name: _varying(spec) for name, spec in zip(names, specs, strict=True)}
            file: Any = io.BytesIO()
            torch.onnx.export(
                flat, example, file, input_names=names, dynamic_axes=axes, dynamo=False
            )
            return bytes(file.getvalue())
        except Exception:
            dims = tuple(dict.fromkeys(_varying(spec), torch.export.Dim.AUTO) for spec in specs)
            program: Any = torch.onnx.export(
                flat, example, input_names=names, dynamic_shapes=(dims,), dynamo=True, verbose=False
            )
            return bytes(program.model_proto.SerializeToString())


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


def _onnxruntime(flat: Flat, specs: Sequence[InputSpec]) -> Runner:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = ort.InferenceSession(export_onnx(flat, specs), options, ["CPUExecutionProvider"])
    used = {given.name: int(given.name.removeprefix("input")) for given in session.get_inputs()}

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: inputs[index].contiguous().numpy() for name, index in used.items()}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def _openvino(flat: Flat, specs: Sequence[InputSpec]) -> Runner:
    core = import_runtime("openvino").Core()
    # Its default precision is bfloat16 on CPUs that have it.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    # Pinned, it would also confine the caller's thread, and put every process on the same cores.
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    model = core.read_model(export_onnx(flat, specs))
    used = [
        next(i for i in range(len(specs)) if f"input{i}" in port.names) for port in model.inputs
    ]
    compiled, local = core.compile_model(model, "CPU", settings | threads), threading.local()

    def run(*inputs: Tensor) -> list[Tensor]:
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        feed = [inputs[index].contiguous().numpy() for index in used]
        # Outputs are copied, since the next call reuses their buffers.
        outputs = local.request.infer(feed, share_inputs=True).to_tuple()
        return [torch.from_numpy(array) for array in outputs]

    return run


def _inductor(flat: Flat, specs: Sequence[InputSpec]) -> Runner:
    from torch._inductor import config

    compiled: Runner = torch.compile(flat, dynamic=None, options={"freezing": True})
    example = example_inputs(specs)
    for tensor, spec in zip(example, specs, strict=True):
        for dim in _varying(spec):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        # Code is compiled for one mode and one layout, and any other would compile again.
        with torch.inference_mode(False), torch.no_grad():
            return compiled(*(x.clone() if x.is_inference() else x.contiguous() for x in inputs))

    with config.patch(freezing=True):
        run(*example)
    return run


_BUILDERS = {"inductor": _inductor, "onnxruntime": _onnxruntime, "openvino": _openvino}


class Exported(nn.Module):
    """`positions` are the names of the model's arguments, which may come either way."""

    def __init__(
        self, model: nn.Module, runtime: str, specs: Sequence[InputSpec], positions: list[str]
    ) -> None:
        super().__init__()
        self.flat, self.runtime, self.specs = Flat(model, specs), runtime, specs
        self.positions = [*positions, *map(str, range(len(specs)))]
        parameters = iter(self.positions)
        self.keys = [spec.name or next(parameters) for spec in specs]
        self._build()

    def _build(self) -> None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                output = self.flat.nested(*example_inputs(self.specs))
                self.template = map_tensors(lambda tensor: tensor.new_empty(0), output)
                self.runner = _BUILDERS[self.runtime](self.flat, self.specs)
        except Unavailable:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise Unavailable(f"{self.runtime} cannot take this model: {cause}") from error

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.positions, args, strict=False)) | kwargs
        inputs = [given.get(key) for key in self.keys]
        if len(args) + len(kwargs) != len(inputs) or not all(map(_fits, inputs, self.specs)):
            return self.flat.model(*args, **kwargs)
        outputs = iter(self.runner(*inputs))
        return map_tensors(lambda _: next(outputs), self.template)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build()


def _fits(value: Any, spec: InputSpec) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return (
        dense and dtype_name(value.dtype) == (spec.dtype or "float32") and spec.admits(value.shape)
    )


def rewrite(plan: Plan, value: Value) -> None:
    runtime = str(value)
    if not plan.entry.verified.specs:
        raise Unavailable("a runtime needs the shapes in the recipe's [verified] inputs")
    if clash := [name for name in ("prepack", "fuse", "winograd") if plan.knobs.get(name) == "on"]:
        raise Unavailable(f"a runtime brings its own kernels, and cannot be used with {clash[0]}")
    # Its layers are out of reach, so the gate can judge only the whole.
    plan.origins = {plan.root: plan.origins[plan.root]}
    scripted = isinstance(plan.root, torch.jit.ScriptModule)
    positions = [] if scripted else list(inspect.signature(plan.root.forward).parameters)
    exported = Exported(clone(plan.root), runtime, plan.entry.verified.specs, positions)
    plan.wrap(plan.root, lambda run: exported)
