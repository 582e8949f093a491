"""What `torchmedic run` was asked for, as the user's program gets it."""

import base64
import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from torchmedic.records.recipe import Recipe

Verbosity = Literal["quiet", "normal", "verbose"]


@dataclass(frozen=True)
class RunOptions:
    """All of it was checked before the program started, and its paths are absolute."""

    recipe: Recipe | None = None
    recipe_path: Path | None = None
    # One of the values of the knob `quantize`, other than "off".
    quantize: str | None = None
    # Both or neither, and only with `quantize`.
    metric: str | None = None
    min_score: float | None = None
    verbosity: Verbosity = "normal"

    def encode(self) -> str:
        """For an environment variable, which Linux limits to 128 KiB."""
        return base64.b64encode(zlib.compress(pickle.dumps(self))).decode()

    @staticmethod
    def decode(text: str) -> "RunOptions":
        """Also takes a bare verbosity, so that a plain `run` need not import this file."""
        if text in ("quiet", "normal", "verbose"):
            return RunOptions(verbosity=cast(Verbosity, text))
        return cast(RunOptions, pickle.loads(zlib.decompress(base64.b64decode(text))))
