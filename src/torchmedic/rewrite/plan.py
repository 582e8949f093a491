"""A model on its way through the knobs' rewrites."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from torchmedic.core.errors import unknown
from torchmedic.core.records import Variant
from torchmedic.core.shapes import parse_input
from torchmedic.rewrite.structure import clone, set_eval
from torchmedic.rewrite.trace import Trace, has_hooks, is_builtin, trace_largest


@dataclass(frozen=True)
class Origin:
    """What a module of the rewritten model stands for, so that the gate can check it alone.

    It is the user's module `name` or, for a fused group, `graph` over the module `scope`.
    """

    name: str
    scope: str = ""
    graph: fx.Graph | None = None

    def twin(self, model: nn.Module) -> nn.Module:
        if self.graph is None:
            # TorchScript has no get_submodule, and is only ever checked whole.
            return model.get_submodule(self.name) if self.name else model
        return fx.GraphModule(model.get_submodule(self.scope), self.graph)


class Plan:
    """Rewrites change `root`, a copy of the user's model, and the traces of its parts.

    `wrappers` go around the finished model, innermost first, and `contexts` are entered around
    each call. `inputs` are the shapes that were, or are being, verified.
    """

    def __init__(self, model: nn.Module, variant: Variant, inputs: Sequence[str] = ()) -> None:
        self.root = set_eval(clone(model))
        self.knobs = variant.knobs
        self.layers = variant.layers
        self.inputs = [parse_input(text) for text in inputs]
        self.wrappers: list[Callable[[nn.Module], nn.Module]] = []
        # The wrapper that must see each call before any other.
        self.outermost: Callable[[nn.Module], nn.Module] | None = None
        self.contexts: list[Callable[[], AbstractContextManager[Any]]] = []
        self.origins = {module: Origin(name) for name, module in self.root.named_modules()}
        self._traces: list[Trace] | None = None
        self._fixed = self._fixed_names()
        names = [origin.name for origin in self.origins.values()]
        for name in self.layers.keys() - set(names):
            raise unknown("layer in the recipe:", name, names)

    def hint(self, name: str, key: str, default: Any = None) -> Any:
        return self.layers.get(name, {}).get(key, default)

    def left_alone(self, name: str) -> bool:
        """Whether the recipe says `rewrite = false` of this module or of one above it."""
        return any(not self.hint(above, "rewrite", True) for above in (*ancestors(name), name))

    def replaceable(self, name: str) -> bool:
        hooked = has_hooks(self.root.get_submodule(name))
        return not (hooked or name in self._fixed or self.left_alone(name))

    def replace(self, name: str, module: nn.Module) -> None:
        self.origins[module] = self.origins.pop(self.root.get_submodule(name))
        module.training = False
        if name:
            parent, _, child = name.rpartition(".")
            setattr(self.root.get_submodule(parent), child, module)
        else:
            self.root = module

    @property
    def traces(self) -> list[Trace]:
        """The largest parts of the model that can be traced."""
        if self._traces is None:
            whole = {name for name, layer in self.layers.items() if "output" in layer}
            whole |= {name for name in self.layers if not self.hint(name, "trace", True)}
            alone = {name for name in self.layers if self.left_alone(name)}
            self._traces = trace_largest(self.root, whole, alone)
        return self._traces

    def finish(self) -> nn.Module:
        for trace in self._traces or []:
            trace.install()
        model = self.root
        for wrap in self.wrappers:
            model = wrap(model)
        return self.outermost(model) if self.outermost else model

    def _fixed_names(self) -> set[str]:
        """Modules that something else depends on: tied, shared, or inside a torch layer."""
        modules = dict(self.root.named_modules(remove_duplicate=False))
        owners = Counter(id(p) for m in modules.values() for p in m.parameters(recurse=False))
        return {
            name
            for name, module in modules.items()
            if any(owners[id(p)] > 1 for p in module.parameters(recurse=False))
            or any(is_builtin(modules[above]) for above in ancestors(name))
        }


def ancestors(name: str) -> Iterator[str]:
    """The names of the modules that hold `name`, nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name
