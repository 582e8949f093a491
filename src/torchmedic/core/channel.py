"""JSON lines over a socket of their own, so that user code is free to print."""

import json
import select
import socket
from collections.abc import Sequence
from typing import Any


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        # File descriptors that came with the messages so far.
        self.descriptors: list[int] = []
        self._buffer = bytearray()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        data = json.dumps(message).encode() + b"\n"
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
        return json.loads(line)
