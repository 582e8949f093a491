"""Input specifications: `[NAME=]SHAPE[:DTYPE]`, where a dimension may be a range."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.units import GIB, format_size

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
}
_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64"}
_ALIASES |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int": "int32"}
MAX_TENSOR_BYTES = 64 * GIB


@dataclass(frozen=True)
class InputSpec:
    """One argument of a model. A fixed dimension is a range with equal ends."""

    dims: tuple[Range, ...]
    name: str | None = None
    dtype: str | None = None

    @property
    def varying(self) -> bool:
        return any(low != high for low, high in self.dims)

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.dims) and all(
            low <= size <= high for size, (low, high) in zip(shape, self.dims, strict=True)
        )

    def __str__(self) -> str:
        shape = "x".join(str(a) if a == b else f"{a}..{b}" for a, b in self.dims) or "()"
        return (
            f"{f'{self.name}=' if self.name else ''}{shape}{f':{self.dtype}' if self.dtype else ''}"
        )


def envelope(shapes: Sequence[Sequence[int]]) -> tuple[Range, ...]:
    """The smallest ranges that hold all of `shapes`, which have one rank."""
    return tuple((min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True))


def parse_dims(text: str) -> tuple[Range, ...]:
    """Read `1x3x224x224`, `1,3,224,224`, `(1, 3)` or `torch.Size([1, 3])`; else ValueError."""
    body = re.sub(r"\s*\.\.\s*", "..", text.strip().lower()).removeprefix("torch.size")
    while body[:1] + body[-1:] in ("()", "[]"):
        body = body[1:-1].strip().removesuffix(",")
        if not body:
            return ()
    dims = []
    for part in re.split(r"\s*[x×*,;]\s*|\s+", body):
        match = re.fullmatch(r"([0-9]{1,18})(?:\.\.([0-9]{1,18}))?", part)
        if not match:
            raise ValueError(f"{part!r} is not a size" if part else "a size is missing")
        low, high = int(match[1]), int(match[2] or match[1])
        if low < 1:
            raise ValueError("a size must be at least 1")
        if low > high:
            raise ValueError(f"the range {part} has its minimum above its maximum")
        dims.append((low, high))
    return tuple(dims)


def parse_input(text: str, flag: str = "--input") -> InputSpec:
    name, _, rest = text.rpartition("=")
    shape, colon, dtype = rest.partition(":")
    name, dtype = name.strip(), dtype.strip().lower().removeprefix("torch.")
    dtype = _ALIASES.get(dtype, dtype)
    try:
        if name and not name.isidentifier():
            raise ValueError(f"{name!r} is not an argument name")
        dims = parse_dims(shape)
    except ValueError as error:
        raise TorchmedicError(
            f"{flag} {text!r}: {error}",
            "write it like 1x3x224x224, 1x3x200..1200x320 or input_ids=1x8..512:int64",
        ) from None
    if colon and dtype not in ITEM_BYTES:
        raise unknown(f"dtype in {flag} {text}:", dtype, ITEM_BYTES)
    size = math.prod(high for _, high in dims) * ITEM_BYTES.get(dtype, 4)
    if size > MAX_TENSOR_BYTES:
        raise TorchmedicError(
            f"{flag} {text!r} is a tensor of {format_size(size)}; "
            f"the limit is {format_size(MAX_TENSOR_BYTES)}"
        )
    return InputSpec(dims, name or None, dtype or None)
