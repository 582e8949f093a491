"""Turns a flattened model into a function that a runtime computes."""

import hashlib
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.runtime.runtimes.conditions import INTEGER, REASONS, WithConditions
from torchmedic.runtime.runtimes.engines import ENGINES, Engine, import_runtime
from torchmedic.runtime.runtimes.flat import Flat, varying_dims
from torchmedic.workloads.shapes import InputSpec

# From the input tensors to the model's output. It may raise `Declined`.
Runner = Callable[[Sequence[Tensor]], Any]


class Declined(Exception):
    """The runtime cannot give this call's exact answer. The argument says why."""


class OnnxBuilder:
    """Holds one engine. A later export, for other keywords or attributes, must be the same."""

    def __init__(self, runtime: str) -> None:
        import_runtime(runtime)
        self._runtime, self._kind = runtime, ENGINES[runtime]
        self._engine: Engine | None = None
        self._digest = b""

    def build(self, flat: Flat, template: Any) -> Runner:
        limit, example = self._kind.max_integer, flat.example_inputs()
        held = [*flat.parameters(), *flat.buffers(), *example]
        if limit and any(t.dtype == torch.float64 or _exceeds(t, limit) for t in held):
            raise Unavailable(f"{self._runtime} would narrow the model's 64-bit values")
        exported = export_onnx(WithConditions(flat, limit), flat.specs, example)
        digest = hashlib.sha256(exported).digest()
        if self._engine is None:
            self._engine, self._digest = self._kind(exported), digest
        elif digest != self._digest:
            raise Unavailable("the model then computes something else than what was verified")
        engine = self._engine
        if len(engine(example)) != len(tensors(template)) + len(REASONS):
            raise Unavailable("the model returns sizes, which an export turns into tensors")

        def run(inputs: Sequence[Tensor]) -> Any:
            if limit and any(_exceeds(x, limit) for x in inputs):
                raise Declined(INTEGER)
            try:
                outputs = engine(inputs)
            except Exception as error:  # Eager torch then gives the answer, or its own error.
                raise Declined(f"{self._runtime} raised an error") from error
            for reason, count in zip(REASONS, outputs[-len(REASONS) :], strict=True):
                if count:
                    raise Declined(reason)
            remaining = iter(outputs)
            return map_tensors(lambda like: next(remaining).to(like.dtype), template)

        return run


def _exceeds(tensor: Tensor, limit: int) -> bool:
    if tensor.dtype not in (torch.int64, torch.int32) or tensor.numel() == 0:
        return False
    low, high = torch.aminmax(tensor)
    return int(low) < -limit or int(high) > limit


class InductorBuilder:
    """TorchDynamo guards its own branches, and runs in Python whatever it cannot compile."""

    def __init__(self) -> None:
        self._thread = threading.local()

    def _backend(self, graph: Any, example: Any) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        compiled: Any = compile_fx(graph, example, config_patches={"freezing": True})

        def run(*args: Any) -> Any:
            self._thread.ran_compiled = True
            return compiled(*args)

        return run

    def build(self, flat: Flat, template: Any) -> Runner:
        from torch._inductor import config

        compiled = torch.compile(flat.nested, backend=self._backend)

        def run(inputs: Sequence[Tensor]) -> Any:
            self._thread.ran_compiled = False
            # Code is compiled for one mode and one layout, and any other would compile again.
            with torch.inference_mode(False), torch.no_grad():
                output = compiled(
                    *(x.clone() if x.is_inference() else x.contiguous() for x in inputs)
                )
            if not self._thread.ran_compiled:
                raise Declined("torch.compile did not compile it")
            return output

        example = flat.example_inputs()
        for tensor, spec in zip(example, flat.specs, strict=True):
            for dim in varying_dims(spec):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        with config.patch(freezing=True):
            run(example)
        return run


def export_onnx(model: nn.Module, specs: Sequence[InputSpec], example: tuple[Tensor, ...]) -> bytes:
    names = [f"input{index}" for index in range(len(specs))]
    # Each size has a name of its own, since a runtime takes sizes of one name to be equal.
    axes = {
        name: {dim: f"{name}_{dim}" for dim in varying_dims(spec)}
        for name, spec in zip(names, specs, strict=True)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # The older exporter takes a tenth of the time, which every launch has to pay.
            file: Any = io.BytesIO()
            torch.onnx.export(
                model, example, file, input_names=names, dynamic_axes=axes, dynamo=False
            )
            return bytes(file.getvalue())
        except Exception:
            # The newer one drops what it assumed about sizes, so it is right only if none varies.
            if any(axes.values()):
                raise
            program: Any = torch.onnx.export(
                model, example, input_names=names, dynamo=True, verbose=False
            )
            return bytes(program.model_proto.SerializeToString())
