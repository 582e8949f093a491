"""The knob that hands the model to another runtime."""

from importlib.util import find_spec

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Runtime(Knob):
    """Run the model in torch.compile (frozen), ONNX Runtime or OpenVINO, in place of a graph.

    It is built for the verified shapes as the recipe is applied, in seconds to minutes. Other calls
    run in eager torch, so the model's own weights are kept too. It is tried only for `forward`.
    """

    name = "runtime"
    choices = ("eager", "inductor", "onnxruntime", "openvino")
    order = 70
    allow = "runtime"
    promise = 9
    group = "runtime"

    def propose(self, info: ModelInfo) -> list[Value]:
        if info.methods != ["forward"]:
            return []
        exported = ("openvino", "onnxruntime") if find_spec("onnx") else ()
        return [*filter(find_spec, exported), "inductor"]

    def setup_time(self, value: Value) -> float:
        return {"eager": 0, "inductor": 60}.get(str(value), 4)

    def conflicts(self, value: Value) -> tuple[str, ...]:
        # A runtime manages its own memory, and OpenVINO aborts under tcmalloc.
        return ("layers", "onednn", "allocator")
