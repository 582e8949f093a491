"""The workload that a command line names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchmedic.checkpoints.shards import WEIGHT_SUFFIXES, find_checkpoint
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.core.machine import usable_cores
from torchmedic.core.units import GIB
from torchmedic.engine.settings import Settings, check_outputs
from torchmedic.workloads.replay import pack
from torchmedic.workloads.samples import find_samples, has_preprocessing
from torchmedic.workloads.shapelog import read_log
from torchmedic.workloads.shapes import InputSpec, check_size, parse_inputs
from torchmedic.workloads.workload import TARGET_FORMS, Workload, target_file

# Every worker holds the data, so this limit is the lower one.
MAX_DATA_BYTES = 8 * GIB
MAX_MODEL_BYTES = 256 * GIB

# For each input and each of its dimensions, an array of its size in every request.
_Columns = list[list[Any]]


def user_workload(target: str | Path, inputs: Sequence[str], settings: Settings) -> Workload:
    """Checked as far as it can be without a worker."""
    target = _checked_target(target)
    if settings.record_for:
        raise TorchmedicError(
            "--record-for is for a command, and this target is a model",
            "write it like: --record-for 60s -- python server.py",
        )
    specs = parse_inputs(_texts(inputs))
    if settings.data and settings.shapes:
        raise TorchmedicError(
            "--data and --shapes both say what the requests are", "give one of them"
        )
    files = [target_file(target), *settings.input_files]
    if settings.data:
        files += data_files(target, settings.data)
    if settings.weights:
        files += find_checkpoint(settings.weights, "--weights", MAX_MODEL_BYTES).files
    check_outputs(settings.outputs, tuple(str(file) for file in files if file))
    replay = ""
    if settings.shapes:
        replay, specs = _replay(settings.shapes, specs)
    names = [spec.name for spec in specs if spec.name and spec.in_list != "next"]
    if repeated := [name for name in names if names.count(name) > 1]:
        flag = "--input" if inputs else f"--shapes '{settings.shapes}'"
        raise TorchmedicError(f"{flag} names {repeated[0]!r} twice", "give each argument once")
    workload = Workload(
        target,
        [str(spec) for spec in specs],
        seed=settings.seed,
        data=str(settings.data or ""),
        weights=str(settings.weights or ""),
        replay=replay,
        call=settings.call or "forward",
    )
    return with_callers(workload, settings.callers or 1)


def with_callers(workload: Workload, callers: int) -> Workload:
    """More calls at once than there are cores would only wait for each other."""
    return replace(workload, callers=callers, at_once=min(callers, usable_cores()))


def data_files(target: str, path: Path) -> list[Path]:
    """The files that `--data` names: samples for the target to preprocess, or else tensors."""
    samples = find_samples(path)
    if samples and has_preprocessing(target):
        return samples.all
    if samples and not (path.is_dir() and _holds_checkpoint(path)):
        raise TorchmedicError(
            f"--data '{path}' holds images, audio or text, and only hf:, timm: and torchvision: "
            "targets come with the preprocessing that makes tensors of them",
            "name the program that prepares them (torchmedic doctor -- python script.py), "
            "or save the tensors with torch.save",
        )
    if path.is_dir() and not _holds_checkpoint(path):
        raise TorchmedicError(
            f"--data '{path}' is a folder with no images, audio files or tensors",
            "for text, name one .txt file that has a sample a line",
        )
    return find_checkpoint(path, "--data", MAX_DATA_BYTES).files


def _holds_checkpoint(folder: Path) -> bool:
    return any(file.name.endswith(WEIGHT_SUFFIXES) for file in folder.glob("*"))


def _texts(inputs: Sequence[str]) -> Sequence[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TorchmedicError(
            f"inputs are shapes as text, not {inputs!r:.60}",
            'write inputs=["1x3x224x224"], or save real tensors and give data="FILE"',
        )
    return texts


def _checked_target(target: object) -> str:
    if not isinstance(target, str | Path):
        raise TorchmedicError(
            f"the target is a {type(target).__name__}, and workers need a name to import",
            f"give {TARGET_FORMS}",
        )
    text = str(target)
    if file := target_file(text):
        existing_file(file, "target file", MAX_MODEL_BYTES)
    if file and text.endswith((".py", ".py:")):
        raise TorchmedicError(
            f"the target {text!r} names no model in the file",
            f"add the model or the function that builds it, such as {file}:build; "
            f"or, to measure it as a program, write: -- python {file}",
        )
    return text


def _replay(path: Path, given: list[InputSpec]) -> tuple[str, list[InputSpec]]:
    """The packed log, and specs whose ranges hold it."""
    import numpy as np

    first, sizes = read_log(path)
    table = np.asarray(sizes).reshape(-1, sum(len(spec.dims) for spec in first))
    dims = iter(table.T)
    logged = [[next(dims) for _ in spec.dims] for spec in first]
    specs, columns = _whole_shapes(first, logged, given) or _ranges(path, first, logged, given)
    specs = [
        replace(
            spec, steps=(), dims=tuple((int(column.min()), int(column.max())) for column in own)
        )
        for spec, own in zip(specs, columns, strict=True)
    ]
    for spec in specs:
        try:
            check_size(spec)
        except ValueError as error:
            raise TorchmedicError(f"--shapes '{path}' spans {spec}: {error}") from None
    return pack(columns), specs


def _whole_shapes(
    first: list[InputSpec], logged: _Columns, given: list[InputSpec]
) -> tuple[list[InputSpec], _Columns] | None:
    """Where a line holds each input's whole shape, `--input` adds only names and dtypes."""
    specs, names = given or first, [spec.name for spec in first]
    places = [names.index(s.name) if s.name and s.name in names else i for i, s in enumerate(specs)]
    if sorted(places) != list(range(len(first))):
        return None
    pairs = [(spec, first[place]) for spec, place in zip(specs, places, strict=True)]
    if any(len(a.dims) != len(b.dims) for a, b in pairs):
        return None
    merged = [replace(a, name=a.name or b.name, dtype=a.dtype or b.dtype) for a, b in pairs]
    return merged, [logged[place] for place in places]


def _ranges(
    path: Path, first: list[InputSpec], logged: _Columns, given: list[InputSpec]
) -> tuple[list[InputSpec], _Columns]:
    """A line may hold just one size for each range of `--input`, or for each distinct one."""
    import numpy as np

    ranges = [dim for spec in given for dim in spec.dims if dim[0] != dim[1]]
    distinct, sizes = list(dict.fromkeys(ranges)), logged[0]
    if len(logged) > 1 or len(sizes) not in (len(ranges), len(distinct)):
        raise TorchmedicError(
            f"--shapes '{path}' starts with {' '.join(map(str, first))}, "
            f"which does not fit --input {' --input '.join(map(str, given))}",
            "a line holds the whole shape of each input, or one size for each range",
        )
    varying = iter(
        sizes if len(sizes) == len(ranges) else [sizes[distinct.index(r)] for r in ranges]
    )
    return given, [
        [np.full_like(sizes[0], low) if low == high else next(varying) for low, high in spec.dims]
        for spec in given
    ]
