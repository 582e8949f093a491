"""The options that every measuring command takes, parsed and checked."""

import os
import re
import sys
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict, Unpack

from torchmedic.catalog.knobs import get_knob
from torchmedic.catalog.studies import flag_of
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import check_writable
from torchmedic.core.machine import available_memory
from torchmedic.core.units import parse_size, parse_time
from torchmedic.records.run import Knobs
from torchmedic.workloads.workload import SAVED_MODELS

PathLike = str | os.PathLike[str]
MAX_REQUESTS = 1_000_000
MAX_CALLERS = 256
_RANGES = {"seed": (0, 2**32 - 1), "requests": (1, MAX_REQUESTS), "callers": (1, MAX_CALLERS)}
# A target may import or load any such file, which only a worker would find out.
_NEVER_REPORTS = (".py", ".npy", ".npz", *SAVED_MODELS)
_REPORTS = ("--json", "--html")
_TIMEOUT_WITHOUT_BUDGET = 600.0
_LEAST_TIMEOUT = 15.0


class Options(TypedDict, total=False):
    """The keyword arguments of every measuring function, named as the flags are."""

    json: PathLike | None
    html: PathLike | None
    threads: int | None
    seed: int
    budget: str | float | None
    timeout: str | float | None
    kill_memory: str | int | None
    requests: int
    data: PathLike | None
    shapes: PathLike | None
    weights: PathLike | None
    cluster: str | None
    call: str | None
    record_for: str | float | None
    callers: int | None


@dataclass(frozen=True)
class Settings:
    json: Path | None = None
    html: Path | None = None
    threads: int | None = None
    seed: int = 0
    budget: float | None = None
    timeout: float = _TIMEOUT_WITHOUT_BUDGET
    timeout_given: bool = False
    kill_memory: int = sys.maxsize
    requests: int = 300
    data: Path | None = None
    shapes: Path | None = None
    weights: Path | None = None
    cluster: str | None = None
    call: str | None = None
    record_for: float | None = None
    callers: int | None = None

    def with_budget(self, seconds: float) -> "Settings":
        # One hang must leave most of a budget to the other trials.
        timeout = self.timeout if self.timeout_given else max(_LEAST_TIMEOUT, seconds / 3)
        return replace(self, budget=seconds, timeout=timeout)

    @property
    def input_files(self) -> tuple[str, ...]:
        return tuple(str(path) for path in (self.data, self.shapes, self.weights) if path)

    @property
    def outputs(self) -> dict[str, Path | None]:
        """For `check_outputs`, beside a command's own."""
        return {"--json": self.json, "--html": self.html}

    @property
    def fixed_knobs(self) -> Knobs:
        """The knob values that every variant has, the baseline too."""
        return {} if self.threads is None else {"threads": self.threads}


def check_outputs(outputs: dict[str, Path | None], inputs: tuple[str, ...] = ()) -> None:
    """Each output can be written, and would replace neither another one nor an input."""
    taken = {Path(path).resolve(): "an input" for path in inputs}
    for flag, path in outputs.items():
        if path is not None:
            check_writable(path, flag)
            if path.resolve() in taken:
                raise TorchmedicError(
                    f"{flag} '{path}' would overwrite {taken[path.resolve()]}", "give another name"
                )
            if flag in _REPORTS and path.exists() and path.resolve().suffix in _NEVER_REPORTS:
                raise TorchmedicError(
                    f"{flag} '{path}' would overwrite what may be a model or its code",
                    "give another name",
                )
            taken[path.resolve()] = f"the file of {flag}"


def require_in_range(flag: str, value: object, least: int, most: int) -> None:
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        raise TorchmedicError(f"{flag} {value!r} is out of range", f"give {least} to {most}")


def _parse_option(name: str, value: Any) -> Any:
    flag = flag_of(name)
    if name in ("json", "html", "data", "shapes", "weights"):
        return Path(os.path.expanduser(value))  # noqa: PTH111
    if name in ("budget", "timeout", "record_for"):
        return parse_time(value, flag)
    if name == "kill_memory":
        return parse_size(value, flag)
    if name == "threads":
        return get_knob(name).parse(value)
    if name in _RANGES:
        require_in_range(flag, value, *_RANGES[name])
    if name == "cluster" and not re.fullmatch(r"local|(\w+://)?[^/\s]+:\d+", str(value)):
        raise TorchmedicError(
            f"--cluster {value!r} is not the address of a Dask scheduler",
            "give local, or an address such as tcp://HOST:8786",
        )
    if name == "call" and not (isinstance(value, str) and value.isidentifier()):
        raise TorchmedicError(
            f"--call {value!r} is not the name of a method", "give a name, such as --call generate"
        )
    return value


def parse_settings(default_budget: float | None = None, **options: Unpack[Options]) -> Settings:
    given = {name: _parse_option(name, v) for name, v in options.items() if v is not None}
    given.setdefault("kill_memory", int(0.8 * available_memory()))
    settings = Settings(**given, timeout_given="timeout" in given)
    check_outputs(settings.outputs, settings.input_files)
    seconds = settings.budget or default_budget
    return settings.with_budget(seconds) if seconds else settings
