"""A model on its way through the knobs' passes, and the record of what they did to it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchmedic.core.errors import unknown
from torchmedic.kernels.kernel import Kernel
from torchmedic.records.run import Variant
from torchmedic.runtime.entry import ModelEntry, Run
from torchmedic.runtime.origin import Origin
from torchmedic.runtime.overrides import Override
from torchmedic.runtime.packed import PackedLayer
from torchmedic.runtime.structure import ancestors, is_builtin
from torchmedic.runtime.tracing.graph import Trace
from torchmedic.runtime.undo import Undo
from torchmedic.runtime.verified import VerifiedInputs

# Rewrites a trace, and returns the number of places that it changed.
GraphPass = Callable[["Plan", Trace], int]


class Plan:
    """Passes say here what they want. Kernels are built, and graphs traced, after the last pass.

    The modules of `root` keep their classes and their places. Only their `forward` changes.
    """

    def __init__(
        self, root: nn.Module, variant: Variant, verified: VerifiedInputs, inplace: bool
    ) -> None:
        self.root, self.knobs, self.hints = root, variant.knobs, variant.layers
        self.inplace = inplace
        self.entry = ModelEntry(verified)
        self.names = {module: name for name, module in root.named_modules()}
        for name in self.hints.keys() - set(self.names.values()):
            raise unknown("layer in the recipe:", name, self.names.values())
        owners = Counter(id(weight) for m in self.names for weight in m.parameters(recurse=False))
        # The modules that share a parameter with another.
        self.tied = {m for m in self.names if any(owners[id(p)] > 1 for p in m.parameters(False))}
        # Layers on a kernel whose float weight is still read on some calls.
        self.keeps_weight: set[nn.Module] = set()
        self.inside_builtin = {
            inner for m in self.names if is_builtin(m) for inner in m.modules() if inner is not m
        }

        # The families of kernels that layers may use besides torch's, the best first.
        self.families = [] if self.knobs.get("onednn") == "off" else ["onednn"]
        self.prepack = False
        # Whether code that could notice the channels-last layout must get contiguous tensors.
        self.hides_layout = False
        # The conv and linear layers that run on a kernel even where they are not fused.
        self.swapped: set[nn.Module] = set()
        # Kernels that a pass brings along for some layers, in place of the registry's choice.
        self.kinds: dict[nn.Module, type[Kernel]] = {}
        # Under `quantize`, what each layer that it can take computes in.
        self.precisions: dict[nn.Module, str] = {}
        self.graph_passes: dict[str, GraphPass] = {}
        self.idle_messages: dict[str, str] = {}
        # Methods of the root that count as a way into the model, as each `forward` does.
        self.entry_methods: list[str] = []
        # Each takes a module's forward and gives a new one. The innermost comes first.
        self.wrappers: dict[nn.Module, list[Callable[[Run], Run]]] = {}
        # The wrapper that must see each call of the root before any other.
        self.outermost: Callable[[Run], Run] | None = None
        # Set by a pass that changes parameters or buffers, which must then never be saved.
        self.rewrote_weights = False
        self.undo: Undo | None = None

        # Why a knob had no effect, by the knob's name.
        self.skipped: dict[str, str] = {}
        # Why a conv or linear layer is on no kernel, and why a block is not fused, by module name.
        self.reasons: dict[str, str] = {}
        self.unfused: dict[str, str] = {}
        self.origins = {module: Origin(name) for module, name in self.names.items()}
        self.packed: dict[nn.Module, list[PackedLayer]] = {}

    def hint(self, name: str, key: str, default: Any = None) -> Any:
        return self.hints.get(name, {}).get(key, default)

    def left_alone(self, name: str) -> bool:
        """Whether the recipe says `rewrite = false` of this module or of one above it."""
        return any(not self.hint(above, "rewrite", True) for above in (*ancestors(name), name))

    def is_exempt(self, name: str) -> bool:
        """Whether the recipe forbids fusing across the edge of this module."""
        hints = self.hints.get(name, {})
        return "output" in hints or not hints.get("trace", True) or self.left_alone(name)

    def wrap(self, module: nn.Module, wrapper: Callable[[Run], Run]) -> None:
        self.wrappers.setdefault(module, []).append(wrapper)

    def override(self, module: nn.Module, function: Callable[[Tensor], Tensor | None]) -> None:
        """Try `function` before the forward of a layer that takes one tensor. None declines."""
        self.wrap(module, lambda run: Override(module, function, run, self.entry.calls))

    def add_graph_pass(self, knob: str, graph_pass: GraphPass, idle: str | None = None) -> None:
        """It is also run later, on graphs for other arguments, so it must be picklable.

        `idle` is for a knob that does nothing else: why it is skipped if no graph changes.
        """
        self.graph_passes[knob] = graph_pass
        if idle:
            self.idle_messages[knob] = idle

    def replace(self, name: str, layer: nn.Module) -> None:
        """Turn the module `name` into `layer`, which has other weights.

        The object stays the same, so all that refers to the module sees the new one.
        """
        module = self.root.get_submodule(name)
        before = set(module.modules())
        module.__class__ = type(layer)
        vars(module).clear()
        vars(module).update(vars(layer))
        for gone in before - set(self.root.modules()):
            del self.names[gone], self.origins[gone]
        self.tied.discard(module)
        self.rewrote_weights = True

    def packed_layers(self) -> list[PackedLayer]:
        """The conv and linear layers that are on a kernel by now."""
        return [layer for layers in self.packed.values() for layer in layers if layer.is_built]

    def __getstate__(self) -> dict[str, Any]:
        # Kernels fit only the CPU that built them. A copy builds its own, on first use.
        origins = {module: Origin(name) for module, name in self.names.items()}
        return vars(self) | {"packed": {}, "origins": origins, "undo": None}
