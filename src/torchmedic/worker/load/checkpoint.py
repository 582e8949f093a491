"""`--weights`: a state dict, wherever a training script has put it, into the target's model."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchmedic.checkpoints.contents import StateDict, Unbuilt, walk
from torchmedic.checkpoints.pickles import needs_code
from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.tensorfiles import from_numpy, load_tensors

# Where several entries fit, such as the weights and their moving average, these come first.
_USUAL = ("state_dict", "model_state_dict", "model")


def _state_dicts(saved: Any, place: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if isinstance(saved, Mapping) and place.count("[") < 4:
        if any(isinstance(value, Tensor | np.ndarray) for value in saved.values()):
            yield place, saved
        for key in sorted(saved, key=lambda key: key not in _USUAL):
            yield from _state_dicts(saved[key], f"{place}[{key!r}]")


def _bare(key: str) -> str:
    """torch.compile adds this part to a name, at whatever depth it was applied."""
    return key.replace("_orig_mod.", "")


def _renamed(entry: Mapping[Any, Any], own: Collection[str]) -> tuple[str, StateDict]:
    """Under the model's names, without the prefix that a wrapper such as DataParallel added."""
    names = {_bare(name).removeprefix("module."): name for name in own}
    names |= {_bare(name): name for name in own}
    saved = {_bare(key): value for key, value in entry.items() if isinstance(key, str)}
    prefixes = Counter(
        key[:start]
        for key in saved
        for start in [0, *(i + 1 for i, letter in enumerate(key) if letter == ".")]
        if key[start:] in names
    )
    prefix = max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")
    inside = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    renamed = StateDict({names.get(key, key): value for key, value in inside.items()})
    versions = {_bare(f"{key}."): value for key, value in getattr(entry, "_metadata", {}).items()}
    renamed._metadata = {
        key.removeprefix(prefix).rstrip("."): value
        for key, value in versions.items()
        if key.startswith(prefix)
    }
    return prefix, renamed


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _refuse_pickled_model(saved: Any, path: Path) -> None:
    for _, value in walk(saved, into_unbuilt=False):
        if isinstance(value, Unbuilt) and "_parameters" in value.parts:
            error = needs_code(value.name)
            raise TorchmedicError(
                f"--weights '{path}' holds no state dict that fits, and a whole model: "
                f"{error.message}",
                error.hint,
            )


def load_weights(model: nn.Module, path: Path) -> str:
    """Load every weight or raise. Gives a remark that says which entry of the file was used."""
    own = model.state_dict(keep_vars=True)
    saved = load_tensors(path, "--weights")
    found = [(place, *_renamed(entry, own)) for place, entry in _state_dicts(saved)]
    if not any(weights.keys() & own.keys() for _, _, weights in found):
        _refuse_pickled_model(saved, path)
    if not found:
        raise TorchmedicError(
            f"--weights '{path}' holds a {type(saved).__name__} with no state dict in it",
            "save one with torch.save(model.state_dict(), FILE); input tensors go to --data",
        )
    place, prefix, weights = max(found, key=lambda entry: len(entry[2].keys() & own.keys()))

    def misfit(problem: str) -> TorchmedicError:
        return TorchmedicError(
            f"--weights '{path}' does not fit the model: {problem}",
            "the target must build the model as it was trained; name a function that does",
        )

    for name, value in weights.items():
        ours = own.get(name)
        if isinstance(ours, Tensor) and isinstance(value, np.ndarray):
            weights[name] = value = from_numpy(value)
        if name in own and isinstance(value, Unbuilt):
            raise misfit(f"{name} is an object ({value.name}) that needs pickled code")
        shaped = isinstance(ours, Tensor) and isinstance(value, Tensor)
        if shaped and not nn.parameter.is_lazy(own[name]) and own[name].shape != value.shape:
            theirs, wanted = list(value.shape), list(own[name].shape)
            raise misfit(f"{name} has the shape {theirs} in the file and {wanted} in the model")
    try:
        missing, extra = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise misfit(summarise(error)) from None
    # safetensors keeps only one name of tied weights.
    loaded = {id(own[name]) for name in weights if name in own}
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    extra = [name for name in extra if isinstance(weights[name], Tensor)]
    problems = [f"the file lacks {_some(missing)}"] if missing else []
    problems += [f"the model lacks {_some(extra)}"] if extra else []
    if problems:
        raise misfit("; ".join(problems))
    return f"The weights are from {path.name}{place}" + (f", under {prefix!r}." if prefix else ".")
