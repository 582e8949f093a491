"""The options that every measuring command takes, parsed and checked."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from torchmedic.catalog.knobs import get_knob
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import check_writable
from torchmedic.core.machine import available_memory
from torchmedic.core.units import parse_size, parse_time
from torchmedic.records.run import Knobs
from torchmedic.workloads.workload import SAVED_MODELS

PathLike = str | os.PathLike[str]
MAX_REQUESTS = 1_000_000
MAX_CALLERS = 256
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


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(os.path.expanduser(path))  # noqa: PTH111


def parse_settings(
    default_budget: float | None = None,
    *,
    json: PathLike | None = None,
    html: PathLike | None = None,
    threads: int | None = None,
    seed: int = 0,
    budget: str | float | None = None,
    timeout: str | float | None = None,
    kill_memory: str | int | None = None,
    requests: int = 300,
    data: PathLike | None = None,
    shapes: PathLike | None = None,
    weights: PathLike | None = None,
    cluster: str | None = None,
    call: str | None = None,
    record_for: str | float | None = None,
    callers: int | None = None,
) -> Settings:
    if not 0 <= seed < 2**32:
        raise TorchmedicError(f"--seed {seed} is out of range", "give 0 to 4294967295")
    if not 1 <= requests <= MAX_REQUESTS:
        raise TorchmedicError(f"--requests {requests} is out of range", f"give 1 to {MAX_REQUESTS}")
    if cluster is not None and not re.fullmatch(r"local|(\w+://)?[^/\s]+:\d+", str(cluster)):
        raise TorchmedicError(
            f"--cluster {cluster!r} is not the address of a Dask scheduler",
            "give local, or an address such as tcp://HOST:8786",
        )
    if call is not None and not (isinstance(call, str) and call.isidentifier()):
        raise TorchmedicError(
            f"--call {call!r} is not the name of a method", "give a name, such as --call generate"
        )
    if callers is not None and (type(callers) is not int or not 1 <= callers <= MAX_CALLERS):
        raise TorchmedicError(f"--callers {callers!r} is out of range", f"give 1 to {MAX_CALLERS}")
    seconds = default_budget if budget is None else parse_time(budget, "--budget")
    most = int(0.8 * available_memory())
    settings = Settings(
        json=_path(json),
        html=_path(html),
        threads=None if threads is None else int(get_knob("threads").parse(threads)),
        seed=seed,
        timeout=_TIMEOUT_WITHOUT_BUDGET if timeout is None else parse_time(timeout, "--timeout"),
        timeout_given=timeout is not None,
        kill_memory=most if kill_memory is None else parse_size(kill_memory, "--kill-memory"),
        requests=requests,
        data=_path(data),
        shapes=_path(shapes),
        weights=_path(weights),
        cluster=cluster,
        call=call,
        record_for=None if record_for is None else parse_time(record_for, "--record-for"),
        callers=callers,
    )
    check_outputs(settings.outputs, settings.input_files)
    return settings if seconds is None else settings.with_budget(seconds)
