"""What a part of a tuned model stands for, so that the accuracy check can test it alone."""

from dataclasses import dataclass

from torch import fx, nn


@dataclass(frozen=True)
class Origin:
    """The user's module `name` or, for a fused group that starts there, `graph`.

    The graph names modules and tensors by their paths from the model's root.
    """

    name: str
    graph: fx.Graph | None = None

    def twin(self, model: nn.Module) -> nn.Module:
        """The same part of `model`, which has not been rewritten."""
        if self.graph is not None:
            return fx.GraphModule(model, self.graph)
        # TorchScript has no get_submodule, and is only ever checked whole.
        return model.get_submodule(self.name) if self.name else model
