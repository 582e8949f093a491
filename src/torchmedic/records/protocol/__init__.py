"""What the engine may ask of a worker. Each file beside this one holds the requests of one job.

A request is a frozen dataclass that names the type of its reply. The worker function that is
marked `@handles(TheRequest)` takes the request's fields as arguments, so the type checker sees
both ends. Requests and replies hold JSON data and dataclasses that need no torch.
"""

from typing import ClassVar, Generic, TypeVar

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    # The module under `torchmedic.worker` that has the handler. It is imported on first use,
    # so a worker needs only the libraries of the requests that it gets.
    handled_in: ClassVar[str]
