"""Input specifications: `[NAME=]SHAPE[:DTYPE]`, where a dimension may be a range.

A range is `LOW..HIGH`, or `LOW..HIGH/STEP` for a model that takes only every STEP-th size.

`[3x480x640]` is a list that holds one tensor. Each tensor has a specification of its own, so a
longer list is kept as `[3x480x640]` followed by `+[3x600x800]`.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.units import GIB, format_size, plain

Range = tuple[int, int]

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
    "complex64": 8,
    "complex128": 16,
}
_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64"}
_ALIASES |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int": "int32"}
MAX_TENSOR_BYTES = 64 * GIB
MAX_RANK = 32


@dataclass(frozen=True)
class InputSpec:
    """One argument of a model. A fixed dimension is a range with equal ends."""

    dims: tuple[Range, ...]
    name: str | None = None
    dtype: str | None = None
    # The step of each dimension's range. Empty where all of them are 1.
    steps: tuple[int, ...] = ()
    # Where the argument is a list: whether this tensor starts it, or follows the one before.
    in_list: Literal["first", "next"] | None = None

    @property
    def sizes(self) -> tuple[range, ...]:
        """The sizes that each dimension takes."""
        steps = self.steps or (1,) * len(self.dims)
        return tuple(
            range(low, high + 1, step) for (low, high), step in zip(self.dims, steps, strict=True)
        )

    @property
    def varying(self) -> bool:
        return any(low != high for low, high in self.dims)

    @property
    def largest(self) -> tuple[int, ...]:
        return tuple(high for _, high in self.dims)

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.dims) and all(
            int(size) in sizes for size, sizes in zip(shape, self.sizes, strict=True)
        )

    def __str__(self) -> str:
        shape = "x".join(map(_format_sizes, self.sizes)) or "()"
        if self.in_list:
            shape = f"{'+' if self.in_list == 'next' else ''}[{shape}]"
        return (
            f"{f'{self.name}=' if self.name else ''}{shape}{f':{self.dtype}' if self.dtype else ''}"
        )


def _format_sizes(sizes: range) -> str:
    low, high = sizes.start, sizes.stop - 1
    if low == high:
        return str(low)
    return f"{low}..{high}" if sizes.step == 1 else f"{low}..{high}/{sizes.step}"


def as_arguments(
    specs: Sequence[InputSpec], values: Sequence[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments of a call, from one value for each spec."""
    given: list[tuple[str | None, Any]] = []
    for spec, value in zip(specs, values, strict=True):
        if spec.in_list == "next":
            given[-1][1].append(value)
        else:
            given.append((spec.name, [value] if spec.in_list else value))
    args = tuple(value for name, value in given if name is None)
    return args, {name: value for name, value in given if name is not None}


def is_companion(name: str) -> bool:
    """Whether an input of this name describes another input, and so has that one's sizes."""
    return any(word in name.lower() for word in ("mask", "type", "segment", "position"))


def envelope(shapes: Sequence[Sequence[int]]) -> tuple[Range, ...]:
    """The smallest ranges that hold all of `shapes`, which have one rank."""
    return tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True))


def _parse_sizes(part: str) -> range:
    """Read one dimension: `224`, `96..384` or `96..384/32`; else ValueError."""
    match = re.fullmatch(r"(\d{1,18})(?:\.0|\.\.(\d{1,18})(?:/(\d{1,18}))?)?", part, re.ASCII)
    if not match:
        raise ValueError(f"{part!r:.40} is not a size" if part else "a size is missing")
    low, high, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if low < 1:
        raise ValueError("a size must be at least 1")
    if part.startswith("0"):  # Most likely the end of 1,024.
        raise ValueError(f"{part!r} starts with a zero; sizes take no thousands separator")
    if low > high:
        raise ValueError(f"the range {part} has its minimum above its maximum")
    if step < 1:
        raise ValueError(f"the step of {part} must be at least 1")
    if (high - low) % step:
        first, last = math.ceil(low / step) * step, high // step * step
        advice = f"; for multiples of {step}, write {first}..{last}/{step}" if first < last else ""
        raise ValueError(f"steps of {step} from {low} do not reach {high}{advice}")
    return range(low, high + 1, step if low < high else 1)


def _parse_shape(text: str) -> list[range]:
    """Read `1x3x224x224`, `1,3,224,224`, `(1, 3)` or `torch.Size([1, 3])`; else ValueError."""
    body = " ".join(plain(text).lower().split())
    body = re.sub(r" ?(\.\.|/) ?", r"\1", body).removeprefix("torch.size")
    while body[:1] + body[-1:] in ("()", "[]"):
        body = body[1:-1].strip().removesuffix(",")
        if not body:
            return []
    pieces = re.split(r"( ?[x*,;|] ?| )", body.strip())
    dims = [_parse_sizes(part) for part in pieces[::2]]
    if len({separator.strip() for separator in pieces[1::2]}) > 1:
        raise ValueError("it mixes separators, so it is unclear which numbers are one shape")
    if len(dims) > MAX_RANK:
        raise ValueError(f"it has {len(dims)} dimensions; the limit is {MAX_RANK}")
    return dims


def check_size(spec: InputSpec) -> InputSpec:
    size = math.prod(spec.largest) * ITEM_BYTES[spec.dtype or "float32"]
    if size > MAX_TENSOR_BYTES:
        amount = format_size(size) if size < 2**60 else "over an EiB"
        raise ValueError(
            f"that is a tensor of {amount}; the limit is {format_size(MAX_TENSOR_BYTES)}"
        )
    return spec


def parse_spec(text: str) -> InputSpec:
    """Read `[NAME=]SHAPE[:DTYPE]`; else ValueError."""
    name, _, rest = plain(text).rpartition("=")
    shape, colon, dtype = rest.partition(":")
    name, dtype = name.strip(), dtype.strip().lower().removeprefix("torch.")
    dtype = _ALIASES.get(dtype, dtype)
    if name and not name.isidentifier():
        raise ValueError(f"{name!r:.40} is not an argument name")
    sizes = _parse_shape(shape)
    if colon and dtype not in ITEM_BYTES:
        error = unknown("dtype", dtype, ITEM_BYTES)
        raise ValueError(f"{error.message} ({error.hint})")
    dims = tuple((each[0], each[-1]) for each in sizes)
    steps = tuple(each.step for each in sizes) if any(each.step > 1 for each in sizes) else ()
    return check_size(InputSpec(dims, name or None, dtype or None, steps))


def _parse_argument(text: str) -> list[InputSpec]:
    """Brackets make a list where the sizes in them are joined by x. `[1, 3]` is one shape."""
    match = re.fullmatch(r"([^=]*=)?\s*(\+?)\[(.*[x*].*)\]\s*(:.*)?", plain(text).strip(), re.I)
    if not match:
        return [parse_spec(text)]
    name, continued, shapes, dtype = match.groups("")
    specs = [parse_spec(f"{name}{shape}{dtype}") for shape in shapes.strip(" ,").split(",")]
    return [
        replace(spec, in_list="next" if index or continued else "first")
        for index, spec in enumerate(specs)
    ]


def parse_inputs(texts: Sequence[str]) -> list[InputSpec]:
    """One spec for each tensor of these `--input` flags."""
    specs: list[InputSpec] = []
    for text in texts:
        for spec in _parse_flag(text, "--input"):
            follows = bool(specs and specs[-1].in_list and specs[-1].name == spec.name)
            if spec.in_list == "next" and not follows:
                raise TorchmedicError(
                    f"--input {text!r:.200} continues a list, and none comes before it",
                    "write a list like [3x480x640,3x600x800]",
                )
            specs.append(spec)
    return specs


def parse_input(text: str, flag: str = "--input") -> InputSpec:
    """The spec of one tensor."""
    spec, *others = _parse_flag(text, flag)
    if others:
        raise TorchmedicError(f"{flag} {text!r:.200} names several tensors", "give one shape")
    return spec


def _parse_flag(text: str, flag: str) -> list[InputSpec]:
    try:
        return _parse_argument(text)
    except ValueError as error:
        hint = "write it like 1x3x224x224, 1x3x200..1200x320 or input_ids=1x8..512:int64"
        if "[" in text:
            hint = "write a list of tensors like [3x480x640] or [3x480x640,3x600x800]"
        if "/" in text:
            hint = "write a range with a step like 1x3x96..384/32x320"
        if re.search(r"\.(np[yz]|pth?|safetensors|txt|[ct]sv|jsonl?|log)$", text):
            hint = "a file of tensors goes to --data, and a log of shapes to --shapes"
        raise TorchmedicError(f"{flag} {text!r:.200}: {error}", hint) from None
