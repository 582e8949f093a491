"""What the engine may ask of a worker. Each file beside this one holds the requests of one job.

A request is a frozen dataclass that names the type of its reply. The worker function that is
marked `@handles(TheRequest)` takes the request's fields as arguments, so the type checker sees
both ends. Requests and replies hold JSON data and dataclasses that need no torch.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar, dataclass_transform

Reply = TypeVar("Reply")


@dataclass_transform(frozen_default=True)
class Request(Generic[Reply]):
    """A new module of handlers is listed in worker/routes.py."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)
