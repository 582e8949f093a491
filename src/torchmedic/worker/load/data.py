"""`--data`: a file of real tensors as requests."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.checkpoints.contents import Unbuilt, walk
from torchmedic.core.errors import TorchmedicError
from torchmedic.runtime.structure import dtype_name, float_dtype
from torchmedic.worker.call import Call
from torchmedic.worker.load.requests import as_calls, parameters
from torchmedic.worker.load.tensorfiles import from_numpy, load_tensors
from torchmedic.workloads.shapes import InputSpec, as_arguments


def load_data(
    path: Path, model: nn.Module, specs: Sequence[InputSpec], method: str = "forward"
) -> tuple[list[Call], str]:
    """The requests, and a remark that says how the file was read."""
    saved = _without_arrays(load_tensors(path, "--data"))
    remarks: list[str] = []
    try:
        if not tensors(saved):
            raise ValueError("it holds no tensor")
        examples = [
            example
            for item in (saved if isinstance(saved, list) else [saved])
            for example in _examples(item, _arguments(model, method), specs, remarks)
        ]
        calls = as_calls(examples, f"--data '{path}'")
        for _, value in walk(calls, into_unbuilt=False):
            if isinstance(value, Unbuilt):
                raise ValueError(
                    f"a request holds an object ({value.name}) that needs pickled code"
                )
        # NumPy's default is float64, which no float32 layer takes.
        wanted = float_dtype(model) or torch.float32
        if wanted != torch.float64 and any(t.dtype == torch.float64 for t in tensors(calls)):
            calls = map_tensors(lambda t: t.to(wanted) if t.dtype == torch.float64 else t, calls)
            remarks.append(f"float64 cast to {dtype_name(wanted)}")
        if specs:
            calls = [part for call in calls for part in _fitted(call, specs)]
    except ValueError as error:
        raise TorchmedicError(
            f"--data '{path}' cannot be used: {error}",
            "save a tensor, tensors under the names of forward's arguments, or with torch.save "
            "a list that has one tensor, tuple or dict for each request",
        ) from None
    count = "one request" if len(calls) == 1 else f"{len(calls)} requests"
    return calls, "; ".join([f"{path.name} gave {count}", *dict.fromkeys(remarks)]) + "."


def _without_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return from_numpy(value)
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_arrays, value))
    return value


def _natural(name: object) -> list[Any]:
    return [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", str(name))]


def _arguments(model: nn.Module, method: str) -> Collection[inspect.Parameter]:
    """A method such as `generate` hands the keywords that it does not name on to `forward`."""
    own = parameters(model, method)
    if method == "forward" or not any(p.kind is p.VAR_KEYWORD for p in own.values()):
        return own.values()
    named = [p for p in parameters(model).values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return [*own.values(), *(p.replace(default=None) for p in named if p.name not in own)]


def _examples(
    saved: Any, takes: Collection[inspect.Parameter], specs: Sequence[InputSpec], remarks: list[str]
) -> list[Any]:
    """Named tensors are keyword arguments if the model has such names; else a request each."""
    if not isinstance(saved, Mapping):
        return [saved]
    named = [p for p in takes if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    known = {spec.name for spec in specs if spec.name} or {p.name for p in named}
    if used := {name: value for name, value in saved.items() if name in known}:
        if any(p.kind is p.VAR_KEYWORD for p in takes) and not specs:
            return [saved]
        if unused := [str(name) for name in saved if name not in used]:
            remarks.append(f"not used: {', '.join(unused)}")
        return [used]
    names = sorted(saved, key=_natural)
    values = [saved[name] for name in names]
    required = len(specs) or sum(p.default is inspect.Parameter.empty for p in named)
    # Numbered names have an order. With others, it would be a guess which tensor is which.
    numbered = len({re.sub(r"\d+", "", str(name)) for name in names}) == 1
    if all(isinstance(value, Tensor) for value in values):
        if numbered and len(values) == required:
            return [tuple(values)]
        if required <= 1 and len({(value.dim(), value.dtype) for value in values}) == 1:
            return values
    if not named:
        return [saved]
    raise ValueError(
        f"it holds {', '.join(map(str, names)):.100}, "
        f"and the model takes {', '.join(p.name for p in named):.100}"
    )


def _fitted(call: Call, specs: Sequence[InputSpec]) -> list[Call]:
    """With the names and dtypes of `--input`, and cut into its batches."""
    held = [*((None, value) for value in call.args), *call.kwargs.items()]
    if any(spec.in_list for spec in specs):
        held = [(name, tensor) for name, value in held for tensor in tensors(value)]
    if len(held) != len(specs):
        raise ValueError(f"its number of arguments is {len(held)}, and --input gives {len(specs)}")
    asked = {spec.name for spec in specs if spec.name}
    named: list[InputSpec] = []
    columns: list[Sequence[Tensor]] = []
    for spec in specs:
        own = [n for n, (name, _) in enumerate(held) if spec.name and name == spec.name]
        others = [n for n, (name, _) in enumerate(held) if name not in asked]
        keyword, value = held.pop((own or others or [0])[0])
        if not isinstance(value, Tensor):
            raise ValueError(f"it has a {type(value).__name__} for --input {spec}")
        value = value.to(getattr(torch, spec.dtype)) if spec.dtype else value
        named.append(replace(spec, name=keyword or spec.name))
        columns.append(_batches(value, spec))
    if len(set(map(len, columns))) > 1:
        raise ValueError("its tensors hold different numbers of samples")
    return [Call(*as_arguments(named, row)) for row in zip(*columns, strict=True)]


def _batches(value: Tensor, spec: InputSpec) -> Sequence[Tensor]:
    if spec.admits(value.shape):
        return [value]
    if spec.admits((1, *value.shape)):
        return [value[None]]
    if value.dim() and len(value) and spec.admits(value.shape[1:]):
        return value.unbind()
    if value.dim() and spec.dims:
        batch = spec.dims[0][1]
        if len(value) >= batch and spec.admits((batch, *value.shape[1:])):
            return value[: len(value) // batch * batch].split(batch)  # type: ignore[no-any-return]
    shape = "x".join(map(str, value.shape))
    raise ValueError(f"it holds a tensor of {shape}, which does not fit --input {spec}")
