"""The workload that a command line names."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.core.replay import pack
from torchmedic.core.shapelog import Request, read_log
from torchmedic.core.shapes import InputSpec, check_size, parse_input
from torchmedic.core.units import GIB
from torchmedic.core.workload import TARGET_FORMS, Workload, target_file
from torchmedic.engine.settings import Settings, check_outputs

# Every worker holds the data, so this limit is the lower one.
MAX_DATA_BYTES = 8 * GIB
MAX_MODEL_BYTES = 256 * GIB

_Shapes = tuple[tuple[int, ...], ...]


def user_workload(target: str | Path, inputs: Sequence[str], settings: Settings) -> Workload:
    """Checked as far as it can be without a worker."""
    target = _checked_target(target)
    specs = [parse_input(text) for text in _texts(inputs)]
    if settings.data and settings.shapes:
        raise TorchmedicError(
            "--data and --shapes both say what the requests are", "give one of them"
        )
    if settings.data:
        existing_file(settings.data, "--data", MAX_DATA_BYTES)
    if settings.weights:
        existing_file(settings.weights, "--weights", MAX_MODEL_BYTES)
    check_outputs(settings.outputs, (str(target_file(target) or ""), *settings.input_files))
    replay = ""
    if settings.shapes:
        replay, specs = _replay(settings.shapes, specs)
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        flag = "--input" if inputs else f"--shapes '{settings.shapes}'"
        raise TorchmedicError(f"{flag} names {repeated[0]!r} twice", "give each argument once")
    return Workload(
        target,
        [str(spec) for spec in specs],
        seed=settings.seed,
        data=str(settings.data or ""),
        weights=str(settings.weights or ""),
        replay=replay,
    )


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
            f"add the model or the function that builds it, such as {file}:build",
        )
    return text


def _replay(path: Path, given: list[InputSpec]) -> tuple[str, list[InputSpec]]:
    """The packed log, and specs whose ranges hold it."""
    requests = read_log(path)
    first = next(requests)
    specs, shapes_of = _match(path, first, given)
    if not any(spec.dims for spec in specs):
        raise TorchmedicError(f"--shapes '{path}' holds no size", "write lines like 1x3x224x224")
    cached = functools.lru_cache(maxsize=2**16)(shapes_of)
    file, ranges = pack(map(cached, itertools.chain([first], requests)))
    return file, [replace(spec, dims=dims) for spec, dims in zip(specs, ranges, strict=True)]


def _match(
    path: Path, first: Request, given: list[InputSpec]
) -> tuple[list[InputSpec], Callable[[Request], _Shapes]]:
    """A line holds each input's whole shape, or one size for each range of `--input`."""
    specs = given or list(first)
    names = [spec.name for spec in first]
    places = [names.index(s.name) if s.name and s.name in names else i for i, s in enumerate(specs)]
    if sorted(places) == list(range(len(first))) and all(
        len(spec.dims) == len(first[place].dims) for spec, place in zip(specs, places, strict=True)
    ):
        logged = [first[place] for place in places]
        merged = [
            replace(spec, name=spec.name or other.name, dtype=spec.dtype or other.dtype)
            for spec, other in zip(specs, logged, strict=True)
        ]
        return merged, lambda request: tuple(request[place].largest for place in places)
    varying = [dim for spec in given for dim in spec.dims if dim[0] != dim[1]]
    ranges = list(dict.fromkeys(varying))
    if len(first) > 1 or len(first[0].dims) != len(ranges):
        raise TorchmedicError(
            f"--shapes '{path}' starts with {' '.join(map(str, first))}, "
            f"which does not fit --input {' --input '.join(map(str, given))}",
            "a line holds the whole shape of each input, or one size for each distinct range",
        )

    def fill(request: Request) -> _Shapes:
        sizes = dict(zip(ranges, request[0].dims, strict=True))
        filled = [replace(spec, dims=tuple(sizes.get(d, d) for d in spec.dims)) for spec in given]
        try:
            return tuple(check_size(spec).largest for spec in filled)
        except ValueError as error:
            raise TorchmedicError(f"--shapes '{path}' holds {request[0]}: {error}") from None

    return given, fill
