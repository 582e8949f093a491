"""From a target's name to its model and its own inputs."""

import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torchmedic.calls.generators import seed_all
from torchmedic.checkpoints.reading import format_of, read_contents
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.records.recording import RECORDED
from torchmedic.worker.call import Call
from torchmedic.worker.failures import summarise
from torchmedic.worker.load import hubs, models
from torchmedic.worker.load.checkpoint import load_weights
from torchmedic.worker.load.data import load_data
from torchmedic.worker.load.hubs import Target
from torchmedic.worker.load.requests import require_method
from torchmedic.worker.load.samples import load_samples
from torchmedic.workloads.samples import find_samples, has_preprocessing
from torchmedic.workloads.shapes import parse_input
from torchmedic.workloads.workload import TARGET_FORMS, Workload, packages_above, target_file

_POINT_TO_GENERATE = (
    "This model generates, and only one pass of its forward was measured. "
    "--call generate measures and checks generation, token by token."
)


_NO_LAYERS = "shows no layers to profile or to check; the model's Python source may gain more."


def load_target(workload: Workload) -> Target:
    # Every worker must build the same weights, also where the user's code sets no seed.
    seed_all(workload.seed)
    target = _named(workload)
    require_method(target.model, workload.call)
    if (
        workload.call == "forward"
        and workload.target.startswith("hf:")
        and hasattr(target.model, "generate")
    ):
        target.add_remark(_POINT_TO_GENERATE)
    if workload.weights:
        if target.remark and "random weights" in target.remark:
            target.remark = None
        target.add_remark(load_weights(target.model, Path(workload.weights)))
    samples = None
    if workload.data and has_preprocessing(workload.target):
        samples = find_samples(Path(workload.data))
    if samples:
        target.examples, remark = load_samples(workload, samples, target.preprocessor)
        target.add_remark(remark)
    elif workload.data:
        specs = [parse_input(text) for text in workload.inputs]
        target.examples, remark = load_data(Path(workload.data), target.model, specs, workload.call)
        target.add_remark(remark)
    return target


def _named(workload: Workload) -> Target:
    text, file = workload.target, target_file(workload.target)
    prefix, _, rest = text.partition(":")
    if text.startswith(RECORDED):
        from torchmedic.worker.load.recorded import load_recorded

        return load_recorded(workload)
    if text in models.BUILT_IN:
        return models.BUILT_IN[text]()
    if rest and prefix in hubs.LOADERS:
        return hubs.LOADERS[prefix](rest, not workload.weights)
    if file and file.suffix != ".py":
        return _load_saved(file)
    source, _, name = text.rpartition(":")
    if not (source and name):
        raise TorchmedicError(f"{text!r} is not a target", f"give {TARGET_FORMS}")
    return _build(text, import_name(text), workload.params)


def import_name(text: str) -> Any:
    """What `file.py:name` or `package.module:name` names."""
    source, _, name = text.rpartition(":")
    return _find(_import(source), source, name)


def _import_file(path: Path) -> ModuleType:
    """It may import its neighbours, as under `python file.py`, and its package, as under -m."""
    packages = packages_above(path)
    root = packages[-1].parent if packages else path.parent
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root), str(Path.cwd())])
    parts = [*(folder.name for folder in reversed(packages)), path.stem]
    if packages and all(map(str.isidentifier, parts)) and parts[0] not in sys.modules:
        sys.path.insert(0, str(root))  # Ahead of a neighbour that is named like the package.
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    name = f"_{name}_target" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(source: str) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _import_file(Path(source).resolve())
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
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
                for key, value in getattr(found, "__dict__", {}).items()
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
            raise TorchmedicError(
                f"building {text!r} failed: {summarise(error)}",
                f"it must run with no arguments from {Path.cwd()}",
            ) from error
    model, inputs = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if isinstance(model, Mapping):
        wanted += "; a state dict goes to --weights"
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"the target {text!r} gave a {type(model).__name__}", wanted)
    return Target(model, examples=inputs)


def _load_saved(path: Path) -> Target:
    try:
        kind = format_of(path)
        # Given a name, torch.export.load would insist on the suffix .pt2.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if kind == "TorchScript":
                model = torch.jit.load(file, map_location="cpu")
                return Target(model, remark=f"TorchScript {_NO_LAYERS}")
            if kind == "exported":
                program = torch.export.load(file)
                example = program.example_inputs and Call(*program.example_inputs)
                return Target(program.module(), example, remark=f"An exported program {_NO_LAYERS}")
    except Exception as error:
        cause = error.message if isinstance(error, TorchmedicError) else summarise(error)
        raise TorchmedicError(
            f"cannot load the target '{path}': {cause}",
            "give a file from torch.export.save or torch.jit.save, or the source as net.py:build",
        ) from None
    try:
        read_contents(path)
    except TorchmedicError as error:
        raise TorchmedicError(
            error.message,
            "name a function that builds or loads the model, as net.py:build",
        ) from None
    raise TorchmedicError(
        f"the target '{path}' holds tensors, such as a state dict, but no code to run them",
        f"name what builds the model, and add the file: net.py:build --weights {path}, "
        f"or torchvision:resnet50 --weights {path}",
    )
