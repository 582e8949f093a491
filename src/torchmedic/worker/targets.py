"""From a target's name to its model and its own inputs."""

import importlib
import importlib.util
import inspect
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.workload import TARGET_FORMS, Workload
from torchmedic.worker import hubs, models
from torchmedic.worker.failures import summarise
from torchmedic.worker.hubs import Target


def load_target(workload: Workload) -> Target:
    # Every worker must build the same weights, also where the user's code sets no seed.
    random.seed(workload.seed)
    np.random.seed(workload.seed)
    torch.manual_seed(workload.seed)
    text = workload.target
    prefix, _, rest = text.partition(":")
    if text in models.BUILT_IN:
        return models.BUILT_IN[text]()
    if rest and prefix in hubs.LOADERS:
        return hubs.LOADERS[prefix](rest)
    source, _, name = text.rpartition(":")
    if not (source and name):
        raise TorchmedicError(f"{text!r} is not a target", f"give {TARGET_FORMS}")
    return _build(text, _find(_import(source), source, name), workload.params)


def _import(source: str) -> ModuleType:
    try:
        if not source.endswith(".py"):
            sys.path.insert(0, str(Path.cwd()))
            return importlib.import_module(source)
        path = Path(source).resolve()
        sys.path.insert(0, str(path.parent))  # As under `python file.py`: it may import neighbours.
        name = f"_{path.stem}_target" if path.stem in sys.modules else path.stem
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(
            f"{error.name}."
        )
        raise TorchmedicError(
            f"importing {source!r} failed: {summarise(error)}",
            f"give {TARGET_FORMS}" if absent else f"it must import under {sys.executable}",
        ) from error


def _find(module: ModuleType, source: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [
                key
                for key, value in vars(found).items()
                if isinstance(value, nn.Module)
                or getattr(value, "__module__", "") == module.__name__
            ]
            raise unknown(f"name in {source}:", part, own)
        found = getattr(found, part)
    return found


def _build(text: str, found: Any, params: dict[str, Any]) -> Target:
    wanted = "give an nn.Module, or a function that returns one or (module, inputs)"
    if callable(found) and not isinstance(found, nn.Module):
        try:
            inspect.signature(found).bind(**params)
        except (TypeError, ValueError) as error:
            raise TorchmedicError(
                f"the target {text!r} cannot be called without arguments: {error}", wanted
            ) from None
        try:
            found = found(**params)
        except TorchmedicError:
            raise
        except (Exception, SystemExit) as error:
            raise TorchmedicError(f"building {text!r} failed: {summarise(error)}") from error
    model, inputs = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"the target {text!r} gave a {type(model).__name__}", wanted)
    return Target(model, examples=inputs)
