"""Finding the layers whose weights torch computes anew on every call."""

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

WeightHook = WeightNorm | SpectralNorm | prune.BasePruningMethod

# By the name of the class, which is private for those of torch.nn.utils.parametrizations.
_METHODS = {"WeightNorm": "weight norm", "SpectralNorm": "spectral norm"}


def weight_hooks(module: nn.Module) -> dict[int, WeightHook]:
    """The older way: a hook that sets the weight before each call. They are keyed by handle."""
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, WeightHook)}


def steps(module: nn.Module) -> list[nn.Module]:
    """The newer way: modules that a property runs whenever the weight is read."""
    if not parametrize.is_parametrized(module):
        return []
    lists = module.get_submodule("parametrizations").children()
    return [step for each in lists for step in each.children()]


def describe(module: nn.Module) -> str:
    """What recomputes the module's weights, such as `weight norm`. Empty if nothing does."""
    for method in (*weight_hooks(module).values(), *steps(module)):
        if isinstance(method, prune.BasePruningMethod):
            return "a pruning mask"
        name = type(method).__name__.lstrip("_")
        return _METHODS.get(name, f"the parametrization {name}")
    return ""
