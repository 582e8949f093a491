"""JSON lines over a socket of their own, so that user code is free to print."""

import importlib
import json
import select
import socket
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

# The key under which a dataclass travels with the name of its class.
_RECORD = "__record__"
# Any other module might import torch.
_HOMES = ("torchmedic.records.", "torchmedic.workloads.", "torchmedic.core.")


def _as_data(record: object) -> dict[str, Any]:
    kind = type(record)
    if not is_dataclass(kind):
        raise TypeError(f"a {kind.__name__} cannot be sent to or from a worker")
    return {_RECORD: f"{kind.__module__}:{kind.__name__}", **vars(record)}


def _as_record(data: dict[str, Any]) -> object:
    if _RECORD not in data:
        return data
    module, name = data.pop(_RECORD).split(":")
    if not module.startswith(_HOMES):
        raise TypeError(f"{name} is not a record")
    return getattr(importlib.import_module(module), name)(**data)


def encode(message: object) -> bytes:
    """JSON, not pickle: the two ends may have different versions of Python and NumPy."""
    return json.dumps(message, default=_as_data).encode()


def decode(line: bytes | bytearray) -> Any:
    return json.loads(line, object_hook=_as_record)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        # File descriptors that came with the messages so far.
        self.descriptors: list[int] = []
        self._buffer = bytearray()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        data = encode(message) + b"\n"
        sent = socket.send_fds(self.connection, [data], descriptors) if descriptors else 0
        if sent < len(data):
            self.connection.sendall(data[sent:])

    def receive(self, timeout: float | None = None) -> Any:
        """The next message; None if none came in time; EOFError if the other side is gone."""
        while (end := self._buffer.find(b"\n")) < 0:
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                return None
            try:
                data, descriptors, _, _ = socket.recv_fds(self.connection, 2**16, 4)
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._buffer += data
            self.descriptors += descriptors
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return decode(line)
