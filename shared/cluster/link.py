"""JSON messages between a job's processes. A link also tells each side when the other has died."""

import json
import socket
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
_MAX_BYTES = 2**26
# A machine that loses power closes no connection. These notice it within about a minute and a half.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        """Never fails: that the other side has gone shows on receiving."""
        body = json.dumps(message).encode()
        with suppress(OSError):
            self.socket.sendall(len(body).to_bytes(4) + body)

    def receive(self, seconds: float | None = None) -> Message:
        """Empty once the other side has gone, or if it is not one of ours."""
        with suppress(OSError, EOFError, ValueError, RecursionError):
            self.socket.settimeout(seconds)
            if (size := int.from_bytes(self._read(4))) <= _MAX_BYTES:
                message = json.loads(self._read(size))
                return message if isinstance(message, dict) else {}
        return {}

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def close(self) -> None:
        self.socket.close()


def listen(address: str, port: int = 0) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
