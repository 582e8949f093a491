"""The flags that measuring commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:name, package.module:name, torchvision:NAME, timm:NAME, hf:NAME or demo.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    flag("--input", "[NAME=]SHAPE[:DTYPE]", "One per argument: 1x3x224x224 or 1x3x200..1200x320."),
]
Json = Annotated[Path | None, flag("--json", "FILE", "Save the run, raw samples included.")]
Threads = Annotated[int | None, flag("--threads", "N", "Fix the thread count on every side.")]
Seed = Annotated[int, flag("--seed", "N", "Seeds weights, inputs and the order of blocks.")]
Budget = Annotated[str | None, flag("--budget", "TIME", "For the whole command: 90, 90s or 5m.")]
Timeout = Annotated[
    str | None, flag("--timeout", "TIME", "A worker that is silent this long counts as hung.")
]
KillMemory = Annotated[
    str | None,
    flag("--kill-memory", "SIZE", "End a worker that passes this. Default: 80% of what is free."),
]
Requests = Annotated[
    int, flag("--requests", "N", "Measure memory growth over this many requests. Default: 300.")
]
Tolerance = Annotated[
    float, flag("--tolerance", "ERROR", "The error allowed to lossy knobs. Default: 2e-2.")
]
